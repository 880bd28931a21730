//! What tests and the stand-in CUDA driver tell each other. Tests get these through rpc-cuda-sim.

mod fault;
mod report;
mod setup;

pub use fault::Fault;
pub use report::{CONTROL_SYMBOL, ControlFn, Copies, CopyKind, Report, Request};
pub use setup::{Peers, Setup, Skip};

/// The variable that names the folder which the processes of one simulated host share.
pub const FOLDER_VARIABLE: &str = "RPC_CUDA_SIM_FOLDER";
/// The file in that folder with a line for each violation.
pub const VIOLATIONS_FILE: &str = "violations";
/// The file in that folder with a line for each call site: the entry point, a space, `file:line`.
pub const SITES_FILE: &str = "sites";
/// What every byte of new or freed memory reads as.
pub const POISON: u8 = 0xDB;
