//! Tests of the stand-in driver, each in a process that has loaded it.
#![cfg(target_os = "linux")]
#![allow(unsafe_code, reason = "the tests call the driver")]

mod safe_api;
