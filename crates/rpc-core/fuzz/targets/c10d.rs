//! Requests and replies of PyTorch's store protocol.
#![no_main]

use rpc_fuzz::{MIB, target};

// Each request can read back all that the others have written.
target!(rpc_store::fuzz, |len| MIB + len * len);
