//! The outside programs that the store and launcher tests run.

use std::{
    env,
    path::PathBuf,
    process::{Child, Command, Stdio},
    time::Duration,
};

use rpc_testkit::within;

/// A program of the virtual environment that has PyTorch.
pub(crate) fn from_pytorch(program: &str) -> Command {
    let programs = env::var_os("PYTORCH_BIN").expect("`cargo xtask cluster` sets PYTORCH_BIN");
    Command::new(PathBuf::from(programs).join(program))
}

/// A process that is killed when dropped.
pub(crate) struct Running(pub(crate) Child);

impl Running {
    pub(crate) fn start(command: &mut Command, package: &str) -> Self {
        match command.spawn() {
            Ok(child) => Self(child),
            Err(error) => panic!("cannot run {command:?}: {error}. Install {package}"),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// The standard output of a command that must succeed.
pub(crate) async fn output_of(command: Command, package: &str) -> String {
    let line = format!("{command:?}");
    let mut command = tokio::process::Command::from(command);
    let running = command.stdin(Stdio::null()).kill_on_drop(true).output();
    let ended = within(Duration::from_secs(180), &line, running).await;
    let output =
        ended.unwrap_or_else(|error| panic!("cannot run {line}: {error}. Install {package}"));
    let [stdout, stderr] = [output.stdout, output.stderr].map(|b| String::from_utf8(b).unwrap());
    assert!(output.status.success(), "{line}:\n{stdout}\n{stderr}");
    stdout
}
