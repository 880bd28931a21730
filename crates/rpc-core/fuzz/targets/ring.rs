//! The contents of a ring in shared memory.
#![no_main]

use rpc_fuzz::{MIB, target};

// A step of three bytes can queue a frame of 32 KiB.
target!(rpc_core::fuzz::ring, |_| 4 * MIB);
