//! Holds streams with a spinning kernel, on the stand-in and on real GPUs alike.
#![allow(unsafe_code, reason = "it calls the driver")]

use std::ffi::c_void;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::time::Duration;
use std::{ptr, slice};

use cudarc::driver::sys::{self, CUdeviceptr, CUfunction, CUresult, CUstream};
use cudarc::driver::{DriverError, result};

const PTX: &str = concat!(include_str!("gate.ptx"), "\0");
const CAPACITY: usize = 16384;
const LIMIT: Duration = Duration::from_secs(60);

/// The kernel's two words: whether the gate is open, and whether it expired.
type Words = [AtomicU32; 2];

/// Makes gates for the streams of one context, up to 16,384 in all.
///
/// Make it before the first gate is shut: on a real GPU, loading a module or pinning memory may
/// wait for running kernels. For the same reason it frees nothing, and it retains its context for
/// the rest of the process.
#[derive(Debug)]
pub struct Gates {
    context: usize,
    kernel: usize,
    words: &'static [Words],
    device_words: CUdeviceptr,
    used: AtomicUsize,
}

impl Gates {
    /// Prepares gates for the calling thread's current context, which must be a primary one.
    pub fn new() -> Result<Self, DriverError> {
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        let (mut device, mut device_words) = (0, 0);
        // SAFETY: the results go to locals and the PTX ends in a NUL. The pinned memory is zeroed
        // before use, and lives for ever since neither it nor its context is released.
        unsafe {
            sys::cuCtxGetDevice(&mut device).result()?;
            let context = result::primary_ctx::retain(device)?;
            let module = result::module::load_data(PTX.as_ptr().cast())?;
            let kernel = result::module::get_function(module, c"gate".to_owned())?;
            let host = result::malloc_host(CAPACITY * size_of::<Words>(), flags)?;
            sys::cuMemHostGetDevicePointer_v2(&mut device_words, host, 0).result()?;
            host.cast::<Words>().write_bytes(0, CAPACITY);
            Ok(Self {
                context: context.expose_provenance(),
                kernel: kernel.expose_provenance(),
                words: slice::from_raw_parts(host.cast(), CAPACITY),
                device_words,
                used: AtomicUsize::new(0),
            })
        }
    }

    /// Holds later work on `stream` until the gate is opened or dropped, or for a minute.
    ///
    /// # Safety
    /// `stream` must be a live stream of this context, which need not be current.
    pub unsafe fn shut(&self, stream: CUstream) -> Result<Gate, DriverError> {
        // SAFETY: the caller vouches for the stream.
        unsafe { self.shut_for(stream, LIMIT) }
    }

    /// [`shut`](Self::shut) with another time limit.
    ///
    /// # Safety
    /// As for [`shut`](Self::shut).
    pub unsafe fn shut_for(&self, stream: CUstream, limit: Duration) -> Result<Gate, DriverError> {
        let index = self.used.fetch_add(1, Ordering::Relaxed);
        let used_up = DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY);
        let gate = Gate(self.words.get(index).ok_or(used_up)?);
        let words = self.device_words + (index * size_of::<Words>()) as u64;
        let mut values = [words, limit.as_nanos() as u64];
        let mut arguments = values.each_mut().map(|v| ptr::from_mut(v).cast::<c_void>());
        let kernel: CUfunction = ptr::with_exposed_provenance_mut(self.kernel);
        // SAFETY: the context and the kernel live for ever, the arguments are the kernel's two,
        // and the caller vouches for the stream.
        unsafe {
            sys::cuCtxPushCurrent_v2(ptr::with_exposed_provenance_mut(self.context)).result()?;
            let one = (1, 1, 1);
            let launched = result::launch_kernel(kernel, one, one, 0, stream, &mut arguments);
            sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()).result()?;
            launched.map(|()| gate)
        }
    }
}

/// Holds one stream.
#[derive(Debug)]
#[must_use = "a dropped gate is open"]
pub struct Gate(&'static Words);

impl Gate {
    /// Lets the stream go on. This makes no driver call.
    pub fn open(self) {}

    /// Whether the time limit let the stream go on, which voids what a test concluded meanwhile.
    pub fn expired(&self) -> bool {
        self.0[1].load(Ordering::SeqCst) != 0
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        // The kernel's volatile load reads this.
        self.0[0].store(1, Ordering::SeqCst);
    }
}
