//! Named workers call each other's functions, with tensors as arguments, on one host or many.
//!
//! Mark a function with [`#[function]`](function), join a group as an [`Agent`], and call:
//!
//! ```
//! use rpc_core::{Agent, Tensor, function};
//! # use rpc_core::store::{MemoryStore, Secret};
//!
//! #[function]
//! async fn total(x: Tensor) -> anyhow::Result<f32> {
//!     Ok(x.as_slice::<f32>()?.iter().sum())
//! }
//!
//! # #[tokio::main] async fn main() -> anyhow::Result<()> {
//! # let (store, secret) = (std::sync::Arc::new(MemoryStore::new()), Secret::new("example")?);
//! # let builder = |name| Agent::builder(name).world_size(2).store(store.clone()).secret(secret.clone());
//! let (trainer, server) = tokio::try_join!(builder("trainer").join(), builder("server").join())?;
//! let x = Tensor::from_vec(vec![1.0f32, 2.0], &[2])?;
//! assert_eq!(trainer.call("server", total(x)).await?, 3.0);
//! tokio::try_join!(trainer.shutdown(), server.shutdown())?;
//! # Ok(()) }
//! ```

// For the macros, in the functions that this crate serves itself.
extern crate self as rpc_core;

// Each module uses only those above it.
mod clock;
mod id;

mod error;
mod settings;

mod memory;

pub mod device;

mod tensor;

pub mod convert;

mod wire;

mod link;

mod peer;

mod observe;
mod status;

mod call;

mod rref;

mod agent;

pub mod binding;
pub mod inspect;

#[cfg(all(memfd, any(test, fuzzing)))]
pub mod fuzz;

#[cfg(test)]
mod simulation;

pub use agent::{Agent, AgentBuilder};
pub use call::{Call, CallContext, DevicePath, LinkStatus, Reply, WorkerEvent, WorkerEvents};
pub use device::{Device, DeviceMap, Storage};
pub use error::{CallError, CallErrorKind, GroupError, JoinError, MissingState, ShutdownError};
pub use float8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};
pub use id::{Address, ToWorker, Transport, Transports, WorkerId, WorkerInfo, WorkerKey};
pub use link::{ByteStream, Carrier, Listening};
pub use num_complex::Complex;
pub use observe::log_to_stderr;
pub use rpc_macros::{function, object};
pub use rpc_store as store;
pub use rpc_store::Encryption;
pub use rref::{Gathering, Group, Keeping, Local, LocalMut, Proxy, RRef, RemoteStream, Replies};
pub use tensor::{DType, Element, Tensor, TensorError};

/// What the macros expand to.
#[doc(hidden)]
pub mod __private {
    pub use inventory;

    pub use crate::call::{
        Encodable, Encoder, Finished, Function, Invocation, Mode, Opaque, Probe, Returned, Scope,
        Value, failed,
    };
    pub use crate::error::Failure;
    pub use crate::id::Seat;
    pub use crate::rref::{Receiver, serve_fallible_stream, serve_stream};
    pub use crate::wire::{Given, Message};
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/guide.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/references.md")]
struct References;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/elastic.md")]
struct Elastic;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/devices.md")]
struct Devices;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/networks.md")]
struct Networks;

#[cfg(all(
    doctest,
    feature = "candle",
    feature = "dlpack",
    feature = "ndarray",
    feature = "safetensors"
))]
#[doc = include_str!("../../../docs/ecosystem.md")]
struct Ecosystem;

/// Property tests draw the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0x7e50);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
