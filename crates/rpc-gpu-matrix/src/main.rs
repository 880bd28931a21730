//! Runs the GPU scenarios and the GPU benchmark, on Linux. `cargo xtask gpu-matrix` is the way in.
#![cfg_attr(not(target_os = "linux"), no_main)]
#![cfg(target_os = "linux")]

mod backend;
mod bench;
mod markdown;
mod matrix;
mod scenarios;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

/// Tests and times tensor-rpc with GPU tensors.
#[derive(Parser)]
#[command(name = "gpu-matrix")]
enum Command {
    /// Run the scenarios over device counts, device maps, links and peer access
    Run(matrix::Options),
    /// Describe this host's GPUs, or fail if there is none
    Host,
    /// Time calls with GPU tensors, or the bare GPU, and add the results to a file
    Bench(bench::Options),
    /// Compare the results in a file, and fail unless they meet the targets
    Report {
        /// What `bench` and torch_rpc.py wrote
        results: PathBuf,
    },
}

fn main() -> ExitCode {
    if let Some(name) = rpc_testkit::entered() {
        // This is a driver or a worker that the program itself has started.
        rpc_testkit::scenario(async {
            match bench::Options::from_scenario(&name) {
                Some(options) => bench::drive(&options).await,
                None => matrix::drive(&name).await,
            }
        });
    }
    let outcome = match Command::parse() {
        Command::Run(options) => matrix::run(&options),
        Command::Host => backend::Gpus::find().map(|gpus| print!("{gpus}")),
        Command::Bench(options) => bench::run(&options),
        Command::Report { results } => bench::report(&results),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
