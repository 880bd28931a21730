//! A process that takes its cues and reports by lines.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use super::Part;

/// Dropping it kills the process.
pub(super) struct Child {
    process: std::process::Child,
    output: BufReader<ChildStdout>,
}

pub(super) fn ours(part: Part) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    let name = part.to_possible_value().expect("no part is hidden");
    command.args(["--part", name.get_name()]);
    Ok(command)
}

pub(super) fn pytorch(python: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(python);
    command.args(["-W", "ignore", "-c", include_str!("pytorch.py")]);
    command.args(arguments);
    command
}

impl Child {
    pub(super) fn start(command: &mut Command) -> Result<Self> {
        let started = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let program = command.get_program();
        let mut process = started.with_context(|| format!("cannot start {program:?}"))?;
        let output = BufReader::new(process.stdout.take().expect("a pipe"));
        Ok(Self { process, output })
    }

    pub(super) fn cue(&mut self) -> Result<()> {
        Ok(writeln!(self.process.stdin.as_ref().expect("a pipe"))?)
    }

    pub(super) fn report(&mut self) -> Result<String> {
        let mut line = String::new();
        let read = self.output.read_line(&mut line)?;
        ensure!(read > 0, "a process ended early; its error is above");
        Ok(line.trim().to_owned())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// In the child: blocks until the next cue, and says whether the benchmark is still there.
pub(super) fn await_cue() -> bool {
    matches!(std::io::stdin().read_line(&mut String::new()), Ok(1..))
}
