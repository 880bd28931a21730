//! What a device plug-in implements.

use std::ops::Range;
use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::{Channel, Device, Extent, Route, Step, Storage};
use crate::memory::OutOfMemory;

/// Work that a device has yet to finish. Dropping it must free nothing that the device still uses.
pub type Pending<T> = BoxFuture<'static, Result<T, DeviceError>>;

/// Serves one kind of device.
///
/// A device may work through *streams*: queues that run later than the host. A plug-in for such a
/// device keeps, with each storage, when its contents are *ready* and which streams have used it.
/// Every method here orders its work after the readiness of the storages that it is given, records
/// its use of them, and never waits for the device. The *current stream* is the calling thread's.
///
/// The extents that one method is given are all on one device. They may be empty.
pub trait Converter: Sync + 'static {
    /// The name of the kind, in lower case: `"cuda"` for `cuda:0`.
    fn kind(&self) -> &'static str;

    /// How many such devices this process sees. It is asked only once a device of this kind is named,
    /// so a plug-in can load its driver here and say why it cannot.
    fn device_count(&self) -> Result<u32, DeviceError>;

    /// Readies a device that exists, before an agent serves on it. This one may block.
    fn open(&self, _device: Device) -> Result<(), DeviceError> {
        Ok(())
    }

    /// A new storage of `len` bytes on the device of `source`: zeros, but for what `steps` copy there.
    /// It follows the current stream. If `source` is foreign, that stream then follows the copy.
    fn gather(&self, source: &Storage, steps: &[Step], len: usize) -> Result<Storage, DeviceError>;

    /// A copy of `source` on another device of this kind, if there is a way that avoids the host.
    fn copy(&self, _source: &Extent, _device: Device) -> Option<Result<Storage, DeviceError>> {
        None
    }

    /// The bytes of `extents`, one after another, in host memory. They are 4 MiB at most. The result
    /// is handed to a link as it is, and dropped on any thread.
    fn read(&self, extents: &[Extent]) -> Pending<Storage>;

    /// New storages of these sizes on `device`, to be filled from the host. This one may block briefly.
    fn land(&self, device: Device, lens: &[usize]) -> Result<Box<dyn Landing>, DeviceError>;

    /// Called as a message is sent, on the sender's thread. It replaces the storages by handles to the
    /// same memory that are ready only once the current stream has come this far too.
    fn capture(&self, _extents: &mut [Extent]) -> Result<(), DeviceError> {
        Ok(())
    }

    /// Ends when `extents` are ready.
    fn ready(&self, _extents: &[Extent]) -> Pending<()> {
        Box::pin(async { Ok(()) })
    }

    /// Called as a reply is given to its caller. The current stream of each storage's device is to
    /// follow that storage's readiness, and counts as having used it.
    fn acquire(&self, _storages: &[Storage]) -> Result<(), DeviceError> {
        Ok(())
    }

    /// The streams of one handler: one on each of `devices`, which follow all of `inputs`. Called for
    /// every call that an agent with such devices serves, so it should be cheap.
    fn streams(&self, _devices: &Arc<[Device]>, _inputs: Vec<Storage>) -> Option<Box<dyn Streams>> {
        None
    }

    /// A shorter way to the peer at the other end of `channel`. It is made when either side first has
    /// a use for it, perhaps while a link is being read, and so must do no work yet.
    fn route(&self, _channel: Channel) -> Option<Arc<dyn Route>> {
        None
    }
}

/// Storages that are being filled from the host.
pub trait Landing: Send {
    /// Spreads `bytes`, which are 4 MiB at most, over `places`: each is the index of a storage and a
    /// range of it. The result ends once the plug-in has done with any buffer that it took for them.
    fn write(&mut self, bytes: &[u8], places: &[(usize, Range<usize>)]) -> Pending<()>;

    /// The storages, after all their bytes have been written and those writes have ended.
    fn finish(self: Box<Self>) -> Result<Vec<Storage>, DeviceError>;
}

/// The streams that belong to one call.
pub trait Streams: Send + Sync {
    /// Calls `work` once, with these as the thread's current streams. The earlier ones are current
    /// again afterwards, even if it panics.
    fn enter(&self, work: &mut dyn FnMut());
}

/// Why a device cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// No converter of that kind is linked into this program.
    #[error(
        "no plug-in for {0:?} devices is linked into this program; for \"cuda\", add `use rpc_cuda as _;`"
    )]
    UnknownKind(String),
    /// The plug-in cannot work on this machine, as when there is no driver.
    #[error("{0}")]
    Unavailable(String),
    /// The index is too high.
    #[error("there is no {device}: this process sees {count} of its kind")]
    NoSuchDevice {
        /// The device asked for.
        device: Device,
        /// How many devices of its kind there are.
        count: u32,
    },
    /// The device has no room.
    #[error("cannot allocate {bytes} bytes on {device}")]
    OutOfMemory {
        /// The device that is full.
        device: Device,
        /// The size asked for.
        bytes: usize,
    },
    /// The plug-in failed, for this reason.
    #[error("{0}")]
    Failed(String),
}

impl From<OutOfMemory> for DeviceError {
    fn from(OutOfMemory(bytes): OutOfMemory) -> Self {
        let device = Device::CPU;
        Self::OutOfMemory { device, bytes }
    }
}
