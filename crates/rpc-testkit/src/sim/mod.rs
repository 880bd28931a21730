//! A simulated kind of device, `sim`, that registers itself as any plug-in does.
//!
//! Its streams run work only when the host waits for something that depends on it, so a missing
//! wait reads poison. Two unordered uses of one byte are a race, which fails the scenario whichever
//! process it is in. It offers no route: its tensors travel through the host.
//!
//! ```
//! use rpc_core::{Device, Tensor};
//! use rpc_testkit::sim::{Stream, sim};
//!
//! let mut x = Tensor::from_vec(vec![0u8; 2], &[2])?.to_device(sim(1))?;
//! let stream = Stream::new();
//! let gate = stream.gate();
//! stream.fill(&mut x, 7);
//! gate.open();
//! assert_eq!(x.to_device(Device::CPU)?.as_bytes()?, [7, 7]);
//! # Ok::<(), rpc_core::TensorError>(())
//! ```

mod converter;
mod kernels;
mod memory;
mod progress;
mod stream;

use std::sync::LazyLock;

pub use memory::{bytes_in_use, foreign};
use rpc_core::Device;
use rpc_sim_streams::Engine;
pub use rpc_sim_streams::Gate;
pub use stream::Stream;

/// How many devices every process sees.
pub const DEVICES: u32 = 4;
/// What every byte of new memory reads as.
pub const POISON: u8 = 0xDB;
/// Starts the line that reports a race.
pub(crate) const RACE: &str = "race on the simulated device";
const KIND: &str = "sim";

static ENGINE: LazyLock<Engine> = LazyLock::new(|| Engine::new(|race| eprintln!("{RACE}: {race}")));

/// The simulated device with this index.
pub const fn sim(index: u32) -> Device {
    Device::new(KIND, index)
}

/// Breaks this process's devices for good: queued work is dropped, and all later work fails.
pub fn break_devices() {
    progress::break_devices();
}
