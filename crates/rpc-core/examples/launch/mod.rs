//! Does for the examples what torchrun would: starts their workers, and tells them where to meet.

use std::net::TcpListener;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::Result;
use rpc_core::{Agent, AgentBuilder};

/// Set for the processes that an example starts.
const WORKER: &str = "EXAMPLE_WORKER";

/// Runs `work` in one new process for each of `workers`, and fails if any of them does.
pub(crate) fn run(workers: &[&str], work: fn(&str) -> Result<()>) -> Result<ExitCode> {
    if let Ok(name) = std::env::var(WORKER) {
        return work(&name).map(|()| ExitCode::SUCCESS);
    }
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let mut children = Vec::new();
    for (rank, name) in workers.iter().enumerate() {
        let child = Command::new(std::env::current_exe()?)
            .args(std::env::args_os().skip(1))
            .env(WORKER, name)
            .env("RANK", rank.to_string())
            .env("WORLD_SIZE", workers.len().to_string())
            .env("MASTER_ADDR", "127.0.0.1")
            .env("MASTER_PORT", port.to_string())
            .spawn();
        children.push(child?);
    }
    let mut all_well = true;
    for mut child in children {
        all_well &= child.wait()?.success();
    }
    Ok(if all_well {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

/// All workers start at once, so a long wait means that one has failed.
pub(crate) fn builder(name: &str) -> AgentBuilder {
    Agent::builder(name).join_timeout(Duration::from_secs(30))
}
