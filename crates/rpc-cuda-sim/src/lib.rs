//! Runs tests on a stand-in for the CUDA driver, on Linux.
//!
//! The stand-in is a `libcuda.so` that simulates GPUs on the CPU, so that the code that ships runs
//! unchanged, across real processes. It is for tests only. It says nothing about speed, and it is
//! only as right as our reading of CUDA: [`conformance`] checks that reading on a real GPU.
//!
//! # Running on it
//!
//! Depend on this crate, and cargo builds the library too. A process must *start* with the
//! stand-in on its library path, so a test executes itself again:
//!
//! ```no_run
//! use cudarc::driver::CudaContext;
//! use rpc_cuda_sim::{Setup, probe, with_stand_in};
//!
//! // The body of a `#[test]`. It fails if the closure does, or if any process had a violation.
//! with_stand_in(Setup { devices: 2, ..Setup::default() }, || {
//!     let stream = CudaContext::new(1).unwrap().default_stream();
//!     let numbers = stream.clone_htod(&[1u32, 2]).unwrap();
//!     assert_eq!(stream.clone_dtoh(&numbers).unwrap(), [1, 2]);
//!     assert_eq!(probe::report().contexts, [1].into());
//! });
//! ```
//!
//! To start processes yourself, make one [`Sim`] for the simulated host and give each process
//! [`Sim::env`] with a [`Setup`], which lists all that can be simulated. Children inherit it, and
//! [`Sim::from_env`] lets them vary it. End with [`Sim::assert_clean`]. Inside a process, [`probe`]
//! tells which driver is loaded, counts calls and copies, and injects errors. [`Gates`] hold
//! streams, on a real GPU too.
//!
//! Without cargo, put [`library`]'s file beside the executable, or name it in
//! `RPC_CUDA_SIM_LIBRARY`.
//!
//! # How it behaves
//!
//! - Work runs only when a query or a wait on the host depends on it, and the first query of
//!   unfinished work answers `CUDA_ERROR_NOT_READY`.
//! - New memory reads as [`POISON`]. A freed address is soon used again.
//! - Pinned memory is read and written when the copy runs. A copy to pageable memory blocks, and
//!   so does one from more than 64 KiB of it.
//! - Calls on streams, events and memory need a current context, except `cuEventQuery` and the
//!   pointer attributes.
//! - Kernels are interpreted from PTX: arithmetic, branches, parameters and global memory. Shared
//!   and local memory, barriers, atomics and calls fail the module's load.
//! - There are no IPC events, virtual memory management, graphs, or contexts but the primary ones.
//!
//! # Violations
//!
//! These are printed, and recorded for [`Sim::assert_clean`], whichever process they happen in:
//!
//! - Two accesses to one byte, not both reads, that no wait or host observation orders. Volatile
//!   ones are exempt. The host's own use of pinned memory, and races between processes, are not
//!   seen: they show as poison or stale data.
//! - A free, unregistration or IPC close of memory with a use that the host has not seen finish.
//!   These calls also block for the device, as CUDA's may, but CUDA does not promise it.
//! - Freeing exported memory while a live process has it open.
//! - A stale handle or pointer; an access out of bounds, misaligned, or to another context's
//!   memory without peer access; overlapping copies; a driver call from a host function.
//! - Asking for something that is not simulated, such as an unknown PTX instruction.
//!
//! # Showing that a wait matters
//!
//! Run the tests with [`Setup::log_sites`], and read [`Sim::wait_sites`]. Then run them once for
//! each site with [`Skip::wait`] in [`Setup::skip`], and expect a failure. Name the files of thin
//! wrappers in [`Setup::site_wrappers`], or every wait will seem to come from there.
#![cfg(target_os = "linux")]

mod child;
pub mod conformance;
mod gate;
mod library;
pub mod probe;
mod rerun;
pub mod rig;
mod sim;

pub use gate::{Gate, Gates};
pub use library::library;
pub use rerun::with_stand_in;
pub use rpc_cuda_sim_control::{Copies, CopyKind, Fault, POISON, Peers, Report, Setup, Skip};
pub use sim::Sim;
