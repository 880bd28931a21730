//! Runs the `tensor-rpc` command as a user would.
#![cfg(target_os = "linux")]

mod doctor;
mod launch;
mod logs;
mod run;
mod status;
mod store;
mod trace;
mod work;
