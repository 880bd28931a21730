//! The crate's tests through its public API, in one binary.

mod basic_store;
mod behaviour;
mod elastic;
mod encryption;
mod file;
mod fixture;
mod fork;
mod groups;
mod model;
mod reminders;
mod rendezvous;
mod roster;
mod roster_faults;
mod roster_schedules;
mod secret;
mod server;
mod stores;
mod tcp;
