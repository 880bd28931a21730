//! The stand-in CUDA driver's shared library. rpc-cuda-sim says how to use it.
//!
//! `exports` lists the entry points, `api` implements them over `state`, `memory` and `ptx`, and
//! rpc-sim-streams runs their work. Nothing starts at load time, since callers load the library
//! and unload it again to see whether it exists.
#![cfg(target_os = "linux")]
#![allow(unsafe_code, reason = "this crate implements a C interface")]

mod api;
mod call;
mod control;
mod driver;
mod error;
mod exports;
mod faults;
mod folder;
mod memory;
mod ptx;
mod sites;
mod state;
