//! Both ends of a link's handshake.
#![no_main]

use rpc_fuzz::{MIB, target};

target!(rpc_core::fuzz::handshake, |len| MIB + 64 * len);
