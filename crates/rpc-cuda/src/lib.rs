//! CUDA tensors for tensor-rpc.
//!
//! Link this crate and give a device map, and GPU tensors travel like any others:
//!
//! ```no_run
//! use rpc_core::{Agent, Device, Tensor, function};
//! use rpc_cuda::cuda;
//!
//! #[function]
//! async fn echo(x: Tensor) -> Tensor {
//!     x
//! }
//!
//! # async fn run() -> anyhow::Result<()> {
//! let builder = Agent::builder("trainer").device_map("server", [(cuda(0), cuda(1))]);
//! let agent = builder.join().await?;
//! let x = Tensor::from_vec(vec![1.0f32, 2.0], &[2])?.to_device(cuda(0))?;
//! let y = agent.call("server", echo(x)).await?;
//! assert_eq!(y.to_device(Device::CPU)?.to_vec::<f32>()?, [1.0, 2.0]);
//! # Ok(()) }
//! ```
//!
//! A program that names nothing of this crate links it with `use rpc_cuda as _;`. The driver is loaded
//! when a CUDA device is first used, and the build needs no toolkit.
//!
//! A tensor knows when it is ready and which streams have used it. To run a kernel on one, take its
//! address with [`CudaTensor::read_on`] or [`CudaTensor::write_on`], and launch on that [`Stream`].

// Each group uses only those above it, except that a full device asks the routes for memory.
mod driver;
mod settings;

mod lane;
mod progress;

mod gpu;
mod memory;
mod stream;

mod copy;

mod route;

mod converter;
mod slice;
mod stats;
mod tensor;

pub use cudarc;
use rpc_core::Device;
use rpc_core::device::DeviceError;
pub use stats::{MemoryStats, empty_cache, memory_stats};
pub use stream::{Stream, StreamGuard};
pub use tensor::{CudaTensor, Reading, Writing, storage_from_raw};

type Result<T, E = DeviceError> = std::result::Result<T, E>;

const KIND: &str = "cuda";

/// The GPU with this ordinal in this process.
pub const fn cuda(index: u32) -> Device {
    Device::new(KIND, index)
}

/// How many GPUs this process sees. It loads the driver, and makes no context.
///
/// # Errors
/// [`DeviceError::Unavailable`], with the reason, if there is no usable driver or no GPU.
pub fn device_count() -> Result<u32> {
    Ok(driver::Driver::get()?.device_count())
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/gpu.md")]
struct Manual;

/// Property tests draw the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(0xc0da),
        failure_persistence: None,
        ..Default::default()
    }
}
