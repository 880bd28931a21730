//! Runs workers under random faults and under heavy load, on Linux with glibc.
//! `cargo xtask chaos` and `cargo xtask load` are the ways in.
#![cfg_attr(not(all(target_os = "linux", target_env = "gnu")), no_main)]
#![cfg(all(target_os = "linux", target_env = "gnu"))]

mod audit;
mod chaos;
mod footprint;
mod journal;
mod load;
mod member;
mod site;
mod traffic;
mod verdict;
mod witnesses;

use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use serde::{Deserialize, Serialize};

/// Runs tensor-rpc's workers under random faults and under heavy load.
#[derive(Parser, Serialize, Deserialize)]
#[command(name = "stress")]
enum Command {
    /// Kill, freeze and cut off busy workers at random, and check every call and what is left behind
    Chaos(chaos::Options),
    /// Compare the cost of ten times the workers, calls and bytes, and watch memory in a long run
    Load(load::Options),
}

impl Command {
    /// Only a backstop: each wait has a limit of its own.
    fn time_limit(&self) -> Duration {
        Duration::from_mins(30)
            + match self {
                Self::Chaos(options) => Duration::from_secs(5) * options.faults,
                Self::Load(options) => options.soak_time(),
            }
    }
}

fn main() -> ExitCode {
    if let Some(command) = rpc_testkit::entered() {
        // This is the driver or a worker, which the program itself has started.
        rpc_testkit::scenario(async {
            match serde_json::from_str(&command).expect("the supervisor's command") {
                Command::Chaos(options) => chaos::run(&options).await,
                Command::Load(options) => load::run(&options).await,
            }
        });
    }
    let command = Command::parse();
    let limit = command.time_limit();
    let name = serde_json::to_string(&command).expect("plain data");
    let ending = rpc_testkit::supervise_aloud(&name, limit);
    let problem = match verdict::first_in(&ending.output) {
        Some(line) => line.to_owned(),
        None if !ending.in_time => format!("it was still running after {limit:?}"),
        None if !ending.passed() => format!("its driver ended with {}", ending.status),
        None => {
            println!("passed");
            return ExitCode::SUCCESS;
        }
    };
    eprintln!("the run failed: {problem}");
    ExitCode::FAILURE
}
