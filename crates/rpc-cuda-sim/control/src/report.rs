//! What a process can ask of the stand-in that it has loaded.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{c_char, c_void};

use serde::{Deserialize, Serialize};

use crate::Fault;

/// The export of type [`ControlFn`]. No real driver has it, so it also marks the stand-in.
pub const CONTROL_SYMBOL: &str = "rpc_cuda_sim_control";

/// Takes a [`Request`], and calls `reply` once with `target` and a [`Report`]. Both are JSON.
pub type ControlFn = unsafe extern "C" fn(
    request: *const c_char,
    reply: unsafe extern "C" fn(target: *mut c_void, report: *const c_char),
    target: *mut c_void,
);

/// Something to do before reporting.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Nothing.
    Report,
    /// Adds a fault.
    Inject(Fault),
    /// Removes the faults that have not yet broken the devices.
    ClearFaults,
    /// Breaks the process's devices now, with this `CUresult`.
    Break(u32),
}

/// What one process has done with the driver so far.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// Calls by the exact name of the entry point, failed ones included.
    pub calls: BTreeMap<String, u64>,
    /// Copies submitted, by where the memory really is.
    pub copies: BTreeMap<CopyKind, Copies>,
    /// The ordinals whose context is retained now.
    pub contexts: BTreeSet<usize>,
    /// The ordinals that have ever had a context.
    pub contexts_ever: BTreeSet<usize>,
    /// Device memory allocated now, over all devices.
    pub device_bytes: u64,
    /// Pinned host memory allocated or registered now.
    pub pinned_bytes: u64,
    /// Allocations of other processes that are mapped now.
    pub imports: u64,
    /// Streams that exist now.
    pub streams: u64,
    /// Events that exist now.
    pub events: u64,
    /// Calls that were ignored because of [`Setup::skip`](crate::Setup::skip).
    pub skipped: u64,
}

impl Report {
    /// How often `entry_point` was called.
    pub fn calls(&self, entry_point: &str) -> u64 {
        self.calls.get(entry_point).copied().unwrap_or(0)
    }

    /// The copies of one kind.
    pub fn copies(&self, kind: CopyKind) -> Copies {
        self.copies.get(&kind).copied().unwrap_or_default()
    }
}

/// The two ends of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CopyKind {
    /// Host to host.
    HostToHost,
    /// Host to device.
    HostToDevice,
    /// Device to host.
    DeviceToHost,
    /// Within one GPU, whichever processes own the memory.
    WithinDevice,
    /// From one GPU to another.
    BetweenDevices,
}

/// A tally of copies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Copies {
    /// How many.
    pub count: u64,
    /// Their total size.
    pub bytes: u64,
}
