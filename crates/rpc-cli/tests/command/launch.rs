//! A running `tensor-rpc` command, and what it printed.

use std::{
    io::{BufRead, BufReader, Read},
    os::unix::process::CommandExt,
    process::{Child, ChildStdout, Command, Stdio},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use rpc_testkit::until_blocking;

#[allow(unsafe_code)]
pub(crate) fn tensor_rpc(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tensor-rpc"));
    command.args(args).env("TENSOR_RPC_SECRET", "the tests'");
    // The tests may themselves run under nohup, which the command would respect.
    let heed_hangups = || {
        // SAFETY: the default action runs no code of ours.
        unsafe { libc::signal(libc::SIGHUP, libc::SIG_DFL) };
        Ok(())
    };
    // SAFETY: `signal` is safe to call between fork and exec.
    unsafe { command.pre_exec(heed_hangups) };
    command
}

/// Dropping it kills the command.
pub(crate) struct Launch {
    child: Child,
    stdout: BufReader<ChildStdout>,
}

pub(crate) struct Ended {
    pub(crate) code: Option<i32>,
    /// The lines that had not been read, sorted.
    pub(crate) lines: Vec<String>,
    pub(crate) stderr: String,
}

impl Launch {
    pub(crate) fn of(command: &mut Command) -> Self {
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        Self { child, stdout }
    }

    pub(crate) fn line(&mut self) -> String {
        let line = self.stdout.by_ref().lines().next();
        line.expect("the command should print more").unwrap()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    pub(crate) fn end(mut self) -> Ended {
        let lines = self.stdout.by_ref().lines().map(Result::unwrap);
        let mut lines: Vec<_> = lines.collect();
        lines.sort();
        until_blocking("its end", || self.child.try_wait().unwrap().is_some());
        Ended {
            code: self.child.wait().unwrap().code(),
            lines,
            stderr: std::io::read_to_string(self.child.stderr.take().unwrap()).unwrap(),
        }
    }
}

impl Drop for Launch {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// Checks that the command fails, and that its message has all the `words`.
#[track_caller]
pub(crate) fn assert_refused(args: &[&str], words: &[&str]) {
    let Ended { code, stderr, .. } = Launch::of(&mut tensor_rpc(args)).end();
    assert!(matches!(code, Some(1 | 2)), "{code:?}: {stderr}");
    for word in words {
        assert!(stderr.contains(word), "{word:?} is not in: {stderr}");
    }
}

/// The command with the secret of the scenario that it is run in.
pub(crate) fn beside(args: &[&str]) -> Command {
    let mut command = tensor_rpc(args);
    command.env(
        "TENSOR_RPC_SECRET",
        std::env::var_os("TENSOR_RPC_SECRET").unwrap(),
    );
    command
}

/// Its exit code, and what it printed on both streams.
pub(crate) fn printed(command: &mut Command) -> (Option<i32>, String) {
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat());
    (output.status.code(), text.unwrap())
}

/// Checks that one line has all the `words`, in this order.
#[track_caller]
pub(crate) fn assert_has(text: &str, words: &[&str]) {
    let has_all =
        |line| (words.iter()).try_fold(line, |rest: &str, word| Some(rest.split_once(word)?.1));
    assert!(
        text.lines().filter_map(has_all).next().is_some(),
        "no line has {words:?}:\n{text}"
    );
}
