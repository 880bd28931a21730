//! The crate's tests through its public API, in one binary.

mod basic_store;
mod behaviour;
mod encryption;
mod fixture;
mod fork;
mod model;
mod rendezvous;
mod roster;
mod roster_faults;
mod roster_schedules;
mod secret;
mod server;
