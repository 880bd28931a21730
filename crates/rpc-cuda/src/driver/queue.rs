//! A CUDA stream, and the work that can be put on it.

use std::ffi::{c_uint, c_void};
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{CUdeviceptr, CUresult, CUstream, CUstream_flags, CUstream_st};
use rpc_core::device::DeviceError;

use super::order::Timeline;
use super::table::unless;
use super::{Context, Handle, Kernel};
use crate::Result;

/// cuda.h's `CU_STREAM_LEGACY`. The null stream means the same to the entry points used here.
const LEGACY: usize = 1;
/// cuda.h's `CU_STREAM_PER_THREAD`.
const PER_THREAD: usize = 2;

pub(crate) struct Queue {
    pub(crate) context: &'static Context,
    handle: Handle<CUstream_st>,
    pub(super) timeline: Arc<Timeline>,
    /// What keeps a stream alive that was not made here.
    owner: Option<Box<dyn Send + Sync>>,
}

impl Queue {
    fn over(context: &'static Context, raw: CUstream, owner: Option<Box<dyn Send + Sync>>) -> Self {
        Self {
            context,
            handle: Handle(raw),
            timeline: Arc::default(),
            owner,
        }
    }

    /// A new stream that is not ordered with the legacy default stream.
    pub(crate) fn new(context: &'static Context) -> Result<Self> {
        const FLAGS: c_uint = CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint;
        let mut raw = ptr::null_mut();
        // SAFETY: the result goes to a local.
        context.call(|cu| unsafe { cu.cuStreamCreate(&mut raw, FLAGS) })?;
        Ok(Self::over(context, raw, None))
    }

    pub(crate) fn legacy(context: &'static Context) -> Self {
        Self::over(context, ptr::null_mut(), Some(Box::new(())))
    }

    pub(crate) fn is_legacy(raw: CUstream) -> bool {
        raw.addr() <= LEGACY
    }

    /// # Safety
    /// `raw` must be a stream for as long as `owner` lives.
    pub(crate) unsafe fn borrow(
        context: &'static Context,
        raw: CUstream,
        owner: Box<dyn Send + Sync>,
    ) -> Result<Self> {
        let (device, mut its_context) = (context.device, ptr::null_mut());
        if raw.addr() == PER_THREAD {
            let why = "a per-thread default stream cannot be used, since calls change threads: \
                       make a stream instead";
            return Err(DeviceError::Failed(why.to_owned()));
        }
        // SAFETY: the result goes to a local, and the caller vouches for the stream.
        context.call(|cu| unsafe { cu.cuStreamGetCtx(raw, &mut its_context) })?;
        if its_context != context.handle.0 {
            let why = format!("the stream does not belong to the primary context of {device}");
            return Err(DeviceError::Failed(why));
        }
        Ok(Self::over(context, raw, Some(owner)))
    }

    pub(crate) fn raw(&self) -> CUstream {
        self.handle.0
    }

    pub(crate) fn is_capturing(&self) -> Result<bool> {
        let mut status: c_uint = 0;
        let known = self.context.call(|cu| {
            // SAFETY: the stream is alive, and the status is a C enum, which is read as a number.
            let asked = unsafe { cu.cuStreamIsCapturing(self.raw(), (&raw mut status).cast()) };
            // The legacy stream answers so while a stream that is ordered with it captures.
            unless(CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, asked)
        })?;
        Ok(!known || status != 0)
    }

    /// Work that is captured does not run, so nothing could ever follow it.
    pub(crate) fn ensure_not_capturing(&self) -> Result<()> {
        match self.is_capturing()? {
            false => Ok(()),
            true => Err(DeviceError::Failed(format!(
                "the stream on {} is capturing a CUDA graph: end the capture first",
                self.context.device
            ))),
        }
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        (self.context).call(|cu| unsafe { cu.cuStreamSynchronize(self.raw()) })
    }

    /// Copies from memory that this stream's context has, to memory that `target` has.
    ///
    /// # Safety
    /// Both ranges must be device or pinned memory, and stay so until the copy has run.
    pub(crate) unsafe fn copy(
        &self,
        target: &Context,
        to: CUdeviceptr,
        from: CUdeviceptr,
        len: usize,
    ) -> Result<()> {
        let (source, target) = (self.context.handle.0, target.handle.0);
        // SAFETY: the caller vouches for the memory.
        self.context.call(|cu| unsafe {
            match source == target {
                true => cu.cuMemcpyAsync(to, from, len, self.raw()),
                false => cu.cuMemcpyPeerAsync(to, target, from, source, len, self.raw()),
            }
        })
    }

    /// # Safety
    /// As for [`Self::copy`].
    pub(crate) unsafe fn zero(&self, to: CUdeviceptr, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        (self.context).call(|cu| unsafe { cu.cuMemsetD8Async(to, 0, len, self.raw()) })
    }

    /// # Safety
    /// The kernel must be this context's, `argument` must be its only parameter, and what it reaches
    /// must stay valid until it has run.
    pub(crate) unsafe fn launch<A>(
        &self,
        kernel: &Kernel,
        [blocks, threads]: [u32; 2],
        argument: &mut A,
    ) -> Result<()> {
        let (function, stream, extra) = (kernel.0.0, self.raw(), ptr::null_mut());
        let mut arguments = [ptr::from_mut(argument).cast::<c_void>()];
        let arguments = arguments.as_mut_ptr();
        // SAFETY: the caller's promise. The driver copies the argument before it returns.
        self.context.call(|cu| unsafe {
            cu.cuLaunchKernel(
                function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, extra,
            )
        })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        match self.owner.take().map(ManuallyDrop::new) {
            // SAFETY: the stream is this value's own. The driver lets its work finish.
            None => _ = (self.context).call(|cu| unsafe { cu.cuStreamDestroy_v2(self.raw()) }),
            // An owner may call the driver, or leave its own context current.
            Some(owner) => {
                if let Ok(_entered) = self.context.enter() {
                    drop(ManuallyDrop::into_inner(owner));
                }
            }
        }
    }
}
