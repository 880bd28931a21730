//! Bodies and the tensors that they describe.
#![no_main]

use rpc_fuzz::{MIB, target};

// serde sets aside up to 1 MiB for a sequence.
target!(rpc_core::fuzz::descriptors, |len| 3 * MIB + 64 * len);
