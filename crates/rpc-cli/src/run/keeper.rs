//! The process that leads the workers' process group, so that none of them is left behind.
//!
//! It kills the group when its input ends, which it does however the launcher dies. The workers'
//! own children are in the group too, unless they leave it.

use std::{
    env,
    io::{self, Write},
    process::{ExitCode, Stdio},
};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::signal::{Signal, killpg},
    unistd::{Pid, getpgrp, getpid},
};
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
};

/// The launcher's handle on the group. Dropping it kills the group.
pub(super) struct Keeper {
    group: Pid,
    /// Not waited for before the last signal, so that the group's id cannot pass to another.
    _process: Child,
}

impl Keeper {
    pub(super) async fn start() -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.arg("keeper").process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command
            .spawn()
            .context("cannot start the workers' keeper")?;
        let mut word = process.stdout.take().expect("a pipe");
        word.read_u8().await.context("the workers' keeper died")?;
        Ok(Self {
            group: Pid::from_raw(process.id().expect("it has not been waited for") as i32),
            _process: process,
        })
    }

    pub(super) fn group(&self) -> i32 {
        self.group.as_raw()
    }

    /// Sends `signal` to every worker, and to their children.
    pub(super) fn signal(&self, signal: Signal) {
        // It fails only if nobody is left.
        let _ = killpg(self.group, signal);
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
    }
}

/// The keeper's own life.
pub(crate) fn keep() -> Result<ExitCode> {
    ensure!(
        getpgrp() == getpid(),
        "only `tensor-rpc run` starts a keeper"
    );
    let _survived = super::catch_signals()?;
    io::stdout().write_all(b"\n")?;
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    killpg(getpid(), Signal::SIGKILL)?;
    Ok(ExitCode::FAILURE)
}
