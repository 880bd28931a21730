//! Runs this executable again, under a time limit.

use std::io::{self, Read, Seek};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{Signal, set_parent_process_death_signal};

/// The exit code on success. Zero would not do: a test filter that matches nothing gives it too.
pub(crate) const PASSED: i32 = 43;

pub(crate) struct Ending {
    /// The exit code, or how else the process ended.
    pub(crate) code: Result<i32, String>,
    /// Its standard output and error.
    pub(crate) output: String,
}

pub(crate) fn this_executable() -> Command {
    Command::new(env::current_exe().expect("this executable's path"))
}

/// The command that started this process.
pub(crate) fn this_command() -> Command {
    let mut command = this_executable();
    command.args(env::args_os().skip(1));
    command
}

pub(crate) fn die_with_parent() {
    set_parent_process_death_signal(Some(Signal::KILL)).expect("a parent-death signal");
}

pub(crate) fn supervise(command: &mut Command, limit: Duration) -> io::Result<Ending> {
    // A pipe would stay open for as long as any grandchild lives.
    let mut log = tempfile::tempfile()?;
    command.stdout(log.try_clone()?).stderr(log.try_clone()?);
    let mut child = command.stdin(Stdio::null()).spawn()?;
    let deadline = Instant::now() + limit;
    let code = loop {
        if let Some(status) = child.try_wait()? {
            break status.code().ok_or_else(|| status.to_string());
        }
        if Instant::now() > deadline {
            child.kill()?;
            child.wait()?;
            break Err(format!("still running after {limit:?}"));
        }
        thread::sleep(Duration::from_millis(5));
    };
    let mut output = Vec::new();
    log.rewind()?;
    log.read_to_end(&mut output)?;
    let output = String::from_utf8_lossy(&output).into_owned();
    Ok(Ending { code, output })
}
