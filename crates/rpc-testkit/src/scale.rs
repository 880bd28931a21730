//! Tests that run small every time, and at full scale on request.

use std::env;

/// `full` if `RPC_TESTKIT_FULL_SCALE` is set, and otherwise `quick`.
pub fn scale<T>(quick: T, full: T) -> T {
    match env::var_os("RPC_TESTKIT_FULL_SCALE") {
        Some(_) => full,
        None => quick,
    }
}
