//! Tests of the stand-in driver, each in a process that has loaded it.
#![cfg(target_os = "linux")]
#![allow(unsafe_code, reason = "the tests call the driver")]

mod conformance;
mod kernels;
mod machines;
mod misuse;
mod processes;
mod safe_api;
mod sites;

use rpc_cuda_sim::rig::Gpu;
use rpc_cuda_sim::{Setup, Sim, with_stand_in};

fn devices(devices: usize) -> Setup {
    Setup {
        devices,
        ..Setup::default()
    }
}

/// Runs `body` on the first of two simulated GPUs.
fn on_gpu(body: impl FnOnce(&Gpu)) {
    with_stand_in(devices(2), || body(&Gpu::new(0)));
}

/// Asserts that there has been one violation since the last look, and that it says `words`.
#[track_caller]
fn expect_violation(words: &str) {
    let violations = Sim::from_env().unwrap().take_violations();
    let as_expected = matches!(&violations[..], [only] if only.contains(words));
    assert!(as_expected, "expected \"{words}\" in {violations:#?}");
}
