//! Records and frames, as they come over TCP.
#![no_main]

use rpc_fuzz::{MIB, target};

// Up to 2 MiB may follow a record, and serde sets aside up to 1 MiB for a sequence.
target!(rpc_core::fuzz::frames, |len| 6 * MIB + 256 * len);
