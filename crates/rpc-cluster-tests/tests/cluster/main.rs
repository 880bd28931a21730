//! Tests that need root or an outside program, run by `cargo xtask cluster`.
//!
//! A test whose program is missing fails, and says what to install.
#![cfg(target_os = "linux")]

mod clocks;
mod etcd;
mod launchers;
mod networks;
mod nginx;
mod programs;
mod python;
mod pytorch;

// The one behaviour suite of all stores.
#[allow(dead_code, reason = "rpc-store's own tests use the rest")]
#[path = "../../../rpc-store/tests/suite/behaviour.rs"]
mod behaviour;
#[allow(dead_code, reason = "rpc-store's own tests use the rest")]
#[path = "../../../rpc-store/tests/suite/fixture.rs"]
mod fixture;
#[path = "../../../rpc-store/tests/suite/groups.rs"]
mod groups;
#[path = "../../../rpc-store/tests/suite/model.rs"]
mod model;
