//! The `tensor-rpc` command.

mod doctor;
mod run;
mod signals;
mod status;
mod store;
mod text;
mod trace;

use std::{io, process::ExitCode, time::Duration};

use anyhow::Result;
use clap::Parser;

/// Starts tensor-rpc workers on this host, serves stores, and shows what a group is doing.
#[derive(Parser)]
#[command(name = "tensor-rpc", version)]
enum Command {
    /// Start a group of workers on this host, and wait for it to end
    Run(run::Options),
    /// Serve a store until interrupted
    Store(store::Options),
    /// Show a running group: its workers, links, device maps and oldest calls
    Status(status::Options),
    /// Merge the records of TENSOR_RPC_TRACE into one timeline
    Trace(trace::Options),
    /// Check this host and its variables, and say what to fix
    Doctor,
    /// Ends the workers of `run` if that dies
    #[command(hide = true)]
    Keeper,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let is_unread = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    obey(Command::parse()).await.unwrap_or_else(|error| {
        if !error.downcast_ref().is_some_and(is_unread) {
            say(format_args!("{error:#}"));
        }
        ExitCode::FAILURE
    })
}

async fn obey(command: Command) -> Result<ExitCode> {
    // The doctor reports a bad level among the rest, and has its own words for what would be logged.
    if !matches!(command, Command::Doctor) {
        rpc_core::log_to_stderr()?;
    }
    match command {
        Command::Run(options) => run::run(options).await,
        Command::Store(options) => store::serve(options).await,
        Command::Status(options) => status::show(options).await,
        Command::Trace(options) => trace::merge(options),
        Command::Doctor => doctor::examine().await,
        Command::Keeper => run::keep(),
    }
}

fn parse_time(text: &str) -> Result<Duration, String> {
    rpc_core::inspect::parse_time(text.trim())
}

/// Unlike `eprintln`, it does not panic when nobody reads.
fn say(message: std::fmt::Arguments<'_>) {
    let line = format!("tensor-rpc: {message}\n");
    let _ = io::Write::write_all(&mut io::stderr(), line.as_bytes());
}
