//! Runs the `tensor-rpc` command as a user would.
#![cfg(target_os = "linux")]

mod launch;
mod run;
mod store;
