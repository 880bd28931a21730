//! The `tensor-rpc` command.

mod run;
mod signals;
mod store;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

/// Starts tensor-rpc workers on this host, and serves stores.
#[derive(Parser)]
#[command(name = "tensor-rpc", version)]
enum Command {
    /// Start a group of workers on this host, and wait for it to end
    Run(run::Options),
    /// Serve a store until interrupted
    Store(store::Options),
    /// Ends the workers of `run` if that dies
    #[command(hide = true)]
    Keeper,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let command = Command::parse();
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::WARN.into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter.from_env_lossy());
    let colours = std::io::IsTerminal::is_terminal(&std::io::stderr());
    logs.with_writer(std::io::stderr).with_ansi(colours).init();
    let outcome: Result<ExitCode> = match command {
        Command::Run(options) => run::run(options).await,
        Command::Store(options) => store::serve(options).await,
        Command::Keeper => run::keep(),
    };
    outcome.unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

/// Unlike `eprintln`, it does not panic when nobody reads.
fn say(message: std::fmt::Arguments<'_>) {
    let line = format!("tensor-rpc: {message}\n");
    let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
}
