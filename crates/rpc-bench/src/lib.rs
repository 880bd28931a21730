//! Times tensor-rpc against tonic, tarpc and the bare machine, between real processes.
//!
//! The process that the user starts measures nothing itself. For every round of every contender it
//! starts a fresh `group` of `worker` processes, each of which runs one `contender`, and sleeps
//! while they work. A `case` turns their figures into a table and holds them against a `target`.
#![cfg(target_os = "linux")]

mod case;
mod contender;
mod group;
mod lineup;
mod machine;
mod options;
mod payload;
mod protocol;
mod scoreboard;
mod startup;
mod stats;
mod table;
mod target;
mod worker;

use anyhow::Result;
use clap::Parser;

use crate::options::Options;
use crate::scoreboard::Scoreboard;

/// Runs what the command line asks for, and prints the results as Markdown.
pub fn run() -> Result<()> {
    let options = Options::parse();
    if let Some(seat) = &options.worker {
        return worker::run(serde_json::from_str(seat)?);
    }
    if let Some(part) = options.part {
        return startup::play(part);
    }
    if cfg!(debug_assertions) {
        eprintln!("This build is not optimised. For real figures, run `cargo xtask bench`.");
    }
    println!("{}\n", machine::describe()?);
    let mut scoreboard = Scoreboard::default();
    case::run(&options, &mut scoreboard)?;
    println!("{scoreboard}");
    if options.check {
        scoreboard.check()?;
    }
    Ok(())
}
