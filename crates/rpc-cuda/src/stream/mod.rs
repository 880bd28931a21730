//! Streams as users see them.

mod current;
mod pool;

use std::fmt;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstream;
use rpc_core::Device;
use rpc_core::device::DeviceError;

pub use self::current::StreamGuard;
pub(crate) use self::current::{CallStreams, current_work};
pub(crate) use self::pool::Pool;
use crate::driver::Queue;
use crate::gpu::Gpu;
use crate::{Result, cuda, progress};

/// A CUDA stream in a device's primary context. Clones are the same stream.
///
/// Each thread has a *current* stream on each device. A call sends its tensors as they are once the
/// current stream's earlier work has run, and awaiting a reply makes the current stream follow the
/// result. In a handler the current streams are the call's own, on whichever thread it runs. Elsewhere
/// they are the legacy default streams. [`enter`](Self::enter) changes either.
#[derive(Clone)]
pub struct Stream {
    pub(crate) queue: Arc<Queue>,
    /// While it has clones, the pool gives this stream to nobody else, if it can help it.
    _lease: Option<Arc<()>>,
}

impl Stream {
    fn over(queue: Arc<Queue>) -> Self {
        let _lease = None;
        Self { queue, _lease }
    }

    /// This thread's current stream on `device`.
    pub fn current(device: Device) -> Result<Self> {
        current::stream(Gpu::get(device)?)
    }

    /// A new stream, which is not ordered with the legacy default stream.
    pub fn new(device: Device) -> Result<Self> {
        let queue = Queue::new(Gpu::get(device)?.context)?;
        Ok(Self::over(Arc::new(queue)))
    }

    /// The same stream as cudarc's, which it keeps alive.
    ///
    /// # Errors
    /// If that is a per-thread default stream, or its context is not a primary one.
    #[allow(unsafe_code)]
    pub fn from_cudarc(stream: Arc<CudaStream>) -> Result<Self> {
        let (context, raw) = (stream.context(), stream.cu_stream());
        let device = cuda(context.ordinal() as u32);
        if !context.is_primary() {
            let why =
                format!("only the primary context of {device} can be used: see CudaContext::new");
            return Err(DeviceError::Failed(why));
        }
        // SAFETY: cudarc's stream lives until its last handle is dropped.
        unsafe { Self::borrow(device, raw, Box::new(stream)) }
    }

    /// Another library's stream. Null stands for the legacy default stream.
    ///
    /// # Errors
    /// As for [`from_cudarc`](Self::from_cudarc), or if the stream is on another device.
    ///
    /// # Safety
    /// `raw` must stay a live stream until the result and its clones have been dropped, and so have all
    /// tensors that came in replies awaited while it was current.
    #[allow(unsafe_code)]
    pub unsafe fn from_raw(device: Device, raw: CUstream) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::borrow(device, raw, Box::new(())) }
    }

    /// # Safety
    /// As for [`Queue::borrow`].
    #[allow(unsafe_code)]
    unsafe fn borrow(device: Device, raw: CUstream, owner: Box<dyn Send + Sync>) -> Result<Self> {
        let gpu = Gpu::get(device)?;
        Ok(Self::over(match Queue::is_legacy(raw) {
            true => gpu.legacy.clone(),
            // SAFETY: the caller's promise.
            false => Arc::new(unsafe { Queue::borrow(gpu.context, raw, owner) }?),
        }))
    }

    /// The device that runs its work.
    pub fn device(&self) -> Device {
        self.queue.context.device
    }

    /// The driver's handle, for launches inside [`with_context`](Self::with_context).
    pub fn raw(&self) -> CUstream {
        self.queue.raw()
    }

    /// Makes this the thread's current stream on its device, until the guard is dropped.
    ///
    /// It follows nothing by itself. A handler that works on a stream of its own, other than through
    /// tensors' guards, must make the call's stream [`wait_for`](Self::wait_for) it before it returns.
    pub fn enter(&self) -> StreamGuard {
        StreamGuard::new(self.clone())
    }

    /// Runs `work` with the stream's context current, for driver calls of your own. The thread's earlier
    /// context is current again afterwards, even if `work` panics.
    pub fn with_context<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        let _entered = self.queue.context.enter()?;
        Ok(work())
    }

    /// Makes later work on this stream follow the work that is on `other` now. The host does not wait.
    pub fn wait_for(&self, other: &Self) -> Result<()> {
        self.queue.follow(&other.queue.unfinished()?)
    }

    /// Whether all of its work has finished.
    pub fn is_done(&self) -> Result<bool> {
        self.queue.is_idle()
    }

    /// Blocks this thread until all of its work has finished.
    pub fn synchronize(&self) -> Result<()> {
        self.queue.synchronize()
    }

    /// Ends when the work that is on it now has finished. It holds no thread, and is cancel-safe.
    pub fn done(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let passed = self.queue.unfinished().map(progress::passed);
        async { passed?.await }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({:p}, {})", self.raw(), self.device())
    }
}
