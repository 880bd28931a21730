//! Builds and runs the program in `src`, which is the example itself. Arguments are passed on.
//!
//! Cargo cannot turn a feature on for one example. If this one used rpc-core's `candle` feature directly,
//! every other example in the workspace would wait for candle to build.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

fn main() -> ExitCode {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["run", "--release", "--features", "hub", "--manifest-path"]);
    cargo.arg(env!("CARGO_MANIFEST_PATH"));
    cargo.arg("--").args(env::args_os().skip(1));
    // `cargo run` has described this package in variables that ring's build script watches.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    eprintln!("cannot run cargo: {}", cargo.exec());
    ExitCode::FAILURE
}
