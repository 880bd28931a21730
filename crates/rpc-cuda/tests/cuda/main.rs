//! This crate on the stand-in driver, which also fails a test for any unordered use of memory.
#![cfg(target_os = "linux")]
#![allow(unsafe_code, reason = "tests put work of their own on streams")]

mod allocator;
mod arenas;
mod driver;
mod foreign;
mod gather;
mod paths;
mod rig;
mod slices;
mod streams;
