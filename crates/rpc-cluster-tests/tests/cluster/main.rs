//! Tests that need root or an outside program, run by `cargo xtask cluster`.
//!
//! A test whose program is missing fails, and says what to install.
#![cfg(target_os = "linux")]
