//! What scenarios do with a device, whichever plug-in and driver serve it.

mod cuda;
mod gpus;
mod host;
mod testkit;

use std::any::Any;
use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

pub(crate) use gpus::{Gpus, host_has_driver};
use rpc_core::{Device, Storage, Tensor};
use serde::{Deserialize, Serialize};

use crate::matrix::Cell;

/// What the scenarios run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
pub(crate) enum Driver {
    /// The simulated device type of rpc-testkit
    Testkit,
    /// rpc-cuda on the stand-in for the CUDA driver
    Sim,
    /// rpc-cuda on this host's GPUs
    Real,
}

impl Driver {
    pub(crate) fn backend(self) -> &'static dyn Backend {
        match self {
            Self::Testkit => &testkit::Testkit,
            Self::Sim | Self::Real => &cuda::Cuda,
        }
    }
}

impl fmt::Display for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Testkit => "the simulated device type (no GPU)",
            Self::Sim => "rpc-cuda on the stand-in driver (no GPU)",
            Self::Real => "rpc-cuda on a real driver",
        })
    }
}

/// One kind of device.
pub(crate) trait Backend: Sync {
    fn device(&self, index: u32) -> Device;

    fn device_count(&self) -> u32;

    /// Does now whatever could wait for the device later, when a gate may be shut.
    fn prepare(&self, _device: Device) {}

    fn current_stream(&self, device: Device) -> Stream;

    fn new_stream(&self, device: Device) -> Stream;

    /// Memory that another library owns, and releases by dropping `owner`.
    fn foreign(&self, device: Device, len: usize, owner: Arc<()>) -> Storage;

    /// The bytes that this process holds for tensors of `device`: there, in peers and on their way.
    fn bytes_in_use(&self, device: Device) -> usize;

    /// Gives this process's devices a permanent error.
    fn break_devices(&self);
}

/// The backend of the cell that this process runs in.
pub(crate) fn backend() -> &'static dyn Backend {
    Cell::own().driver.backend()
}

/// Holds a stream until it is dropped.
pub(crate) type Gate = Box<dyn Send>;

/// How much a kernel's launch tells the plug-in about the tensor that it reads.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Tracking {
    /// The stream waits for the tensor, and the use is recorded.
    Full,
    UseOnly,
    None,
}

/// Work on one stream. Tensors are contiguous bytes on its device.
///
/// *Untracked* work goes through a raw pointer: it waits for no tensor, and no tensor's readiness
/// includes it. So only the stream's own order makes it right. It does keep its memory from reuse.
pub(crate) trait Queue: Any + Send + Sync {
    fn is(&self, other: &Stream) -> bool;

    /// Calls `work` once, with this as the thread's current stream.
    fn as_current(&self, work: &mut dyn FnMut());

    fn gate(&self) -> Gate;

    fn wait_for(&self, other: &Stream);

    fn fill(&self, x: &mut Tensor, byte: u8);

    fn fill_untracked(&self, x: &Tensor, byte: u8);

    /// A new tensor, with `addend` added to each byte.
    fn add_with(&self, x: &Tensor, addend: u8, tracking: Tracking) -> Tensor;
}

pub(crate) type Stream = Box<dyn Queue>;

impl dyn Queue {
    pub(crate) fn add(&self, x: &Tensor, addend: u8) -> Tensor {
        self.add_with(x, addend, Tracking::Full)
    }

    /// The result is tracked, and `x` is not.
    pub(crate) fn add_untracked(&self, x: &Tensor, addend: u8) -> Tensor {
        self.add_with(x, addend, Tracking::UseOnly)
    }

    pub(crate) fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        let (mut work, mut result) = (Some(work), None);
        self.as_current(&mut || result = work.take().map(|work| work()));
        result.expect("the work runs")
    }

    /// Awaits `future` with this as the current stream.
    pub(crate) async fn awaiting<T>(&self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        poll_fn(|cx| self.enter(|| future.as_mut().poll(cx))).await
    }

    fn as_kind<Q: Queue>(&self) -> &Q {
        (self as &dyn Any).downcast_ref().expect("of the same kind")
    }
}

/// This thread's stream for `device`, which may be the CPU.
pub(crate) fn current(device: Device) -> Stream {
    match device {
        Device::CPU => Box::new(host::Host),
        _ => backend().current_stream(device),
    }
}

/// A new stream for `device`, which may be the CPU.
pub(crate) fn side(device: Device) -> Stream {
    match device {
        Device::CPU => Box::new(host::Host),
        _ => backend().new_stream(device),
    }
}
