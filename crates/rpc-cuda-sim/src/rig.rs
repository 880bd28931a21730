//! Driver calls for checks of the driver itself: each adds no wait or clean-up of its own, and
//! panics on an error. Nothing here is ever freed unless the check says so.
#![allow(unsafe_code, reason = "it calls the driver")]

use std::ffi::{CString, c_void};
use std::mem::MaybeUninit;
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Duration;
use std::{env, ptr, slice};

use cudarc::driver::sys::{self, CUdeviceptr, CUipcMemHandle, CUresult};

use crate::child::{self, PASSED};
use crate::{Gate, Gates};

const HANDLE: &str = "RPC_CUDA_SIM_HANDLE";
/// The exit code of a [`peer_command`] that passed.
pub const PEER_PASSED: i32 = PASSED;

/// Panics unless a call succeeded.
#[track_caller]
pub fn ok(result: CUresult) {
    assert_eq!(result, CUresult::CUDA_SUCCESS);
}

/// The value that a successful call writes through its pointer.
///
/// # Safety
/// `call` must write a valid `T` if it succeeds.
#[track_caller]
pub unsafe fn out<T>(call: impl FnOnce(*mut T) -> CUresult) -> T {
    let mut value = MaybeUninit::uninit();
    ok(call(value.as_mut_ptr()));
    // SAFETY: the caller vouches for it.
    unsafe { value.assume_init() }
}

#[track_caller]
fn is_ready(result: CUresult) -> bool {
    if result != CUresult::CUDA_ERROR_NOT_READY {
        ok(result);
    }
    result == CUresult::CUDA_SUCCESS
}

/// One device's primary context. Its methods need it to be current.
pub struct Gpu {
    /// The driver's handle.
    pub context: sys::CUcontext,
    gates: Gates,
}

impl Gpu {
    /// Initializes the driver, and makes the device's context current.
    pub fn new(ordinal: i32) -> Self {
        // SAFETY: the only pointer is to a local.
        let context = unsafe {
            ok(sys::cuInit(0));
            let context = out(|p| sys::cuDevicePrimaryCtxRetain(p, ordinal));
            ok(sys::cuCtxSetCurrent(context));
            context
        };
        let gates = Gates::new().expect("the gate kernel loads");
        Self { context, gates }
    }

    /// Makes this the thread's context.
    pub fn enter(&self) {
        // SAFETY: the context is never released.
        ok(unsafe { sys::cuCtxSetCurrent(self.context) });
    }

    /// A stream that does not wait for the legacy one.
    pub fn stream(&self) -> Stream {
        // SAFETY: the call writes a stream.
        Stream(unsafe { out(|p| sys::cuStreamCreate(p, 1)) })
    }

    /// A stream that waits for the legacy one, and the reverse.
    pub fn blocking_stream(&self) -> Stream {
        // SAFETY: the call writes a stream.
        Stream(unsafe { out(|p| sys::cuStreamCreate(p, 0)) })
    }

    /// An event without timing.
    pub fn event(&self) -> Event {
        // SAFETY: the call writes an event.
        Event(unsafe { out(|p| sys::cuEventCreate(p, 2)) })
    }

    /// Memory from `cuMemAlloc`.
    pub fn memory(&self, len: usize) -> Memory {
        // SAFETY: the call writes an address.
        let address = unsafe { out(|p| sys::cuMemAlloc_v2(p, len)) };
        Memory { address, len }
    }

    /// Zeroed, mapped, portable memory from `cuMemHostAlloc`.
    pub fn pinned(&self, len: usize) -> Pinned {
        // SAFETY: the memory is zeroed before use, and neither it nor its context is released.
        Pinned(unsafe {
            let start = out(|p| sys::cuMemHostAlloc(p, len, 3));
            start.cast::<u8>().write_bytes(0, len);
            slice::from_raw_parts(start.cast(), len)
        })
    }

    /// Opens another process's memory.
    pub fn open(&self, handle: CUipcMemHandle) -> Result<Memory, CUresult> {
        let mut address = 0;
        // SAFETY: the pointers are null or to locals.
        unsafe {
            let opened = sys::cuIpcOpenMemHandle_v2(&mut address, handle, 1);
            opened.result().map_err(|error| error.0)?;
            let len = out(|p| sys::cuMemGetAddressRange_v2(ptr::null_mut(), p, address));
            Ok(Memory { address, len })
        }
    }

    /// Loads the kernel called `test` from `ptx`.
    pub fn kernel(&self, ptx: &str) -> Result<Kernel, CUresult> {
        let (ptx, mut module) = (CString::new(ptx).expect("no NUL"), ptr::null_mut());
        // SAFETY: both texts are C strings, and the results go to locals.
        unsafe {
            let loaded = sys::cuModuleLoadData(&mut module, ptx.as_ptr().cast());
            loaded.result().map_err(|error| error.0)?;
            let function = out(|p| sys::cuModuleGetFunction(p, module, c"test".as_ptr()));
            Ok(Kernel(function))
        }
    }

    /// Holds `stream`, for `limit` at most.
    pub fn gate_for(&self, stream: Stream, limit: Duration) -> Gate {
        // SAFETY: only an unsafe call could have destroyed the stream.
        unsafe { self.gates.shut_for(stream.0, limit) }.expect("the gate kernel starts")
    }

    /// Holds `stream`, for ten seconds at most.
    pub fn gate(&self, stream: Stream) -> Gate {
        self.gate_for(stream, Duration::from_secs(10))
    }
}

/// Some device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    address: CUdeviceptr,
    len: usize,
}

impl Memory {
    /// Its first byte.
    pub fn address(self) -> CUdeviceptr {
        self.address
    }

    /// `len` bytes of it, from `start`.
    pub fn part(self, start: usize, len: usize) -> Self {
        assert!(start + len <= self.len);
        let address = self.address + start as u64;
        Self { address, len }
    }

    /// Its IPC handle.
    pub fn export(self) -> Result<CUipcMemHandle, CUresult> {
        let mut handle = CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the result goes to a local.
        let exported = unsafe { sys::cuIpcGetMemHandle(&mut handle, self.address) };
        exported.result().map(|()| handle).map_err(|error| error.0)
    }

    /// Calls `cuMemFree`.
    pub fn free(self) {
        // SAFETY: no host reference points into device memory.
        ok(unsafe { sys::cuMemFree_v2(self.address) });
    }

    /// Calls `cuIpcCloseMemHandle`.
    pub fn close(self) {
        // SAFETY: no host reference points into device memory.
        ok(unsafe { sys::cuIpcCloseMemHandle(self.address) });
    }
}

/// Some pinned host memory.
#[derive(Clone, Copy)]
pub struct Pinned(&'static [AtomicU8]);

impl Pinned {
    /// The same bytes, as a device addresses them.
    pub fn mapped(self) -> Memory {
        let (start, len) = (self.0.as_ptr().cast_mut().cast(), self.0.len());
        // SAFETY: the memory is mapped, and the call writes an address.
        let address = unsafe { out(|p| sys::cuMemHostGetDevicePointer_v2(p, start, 0)) };
        Memory { address, len }
    }

    /// Sets every byte, now.
    pub fn fill(self, byte: u8) {
        self.0.iter().for_each(|cell| cell.store(byte, Relaxed));
    }

    /// What it holds now.
    pub fn read(self) -> Vec<u8> {
        self.0.iter().map(|cell| cell.load(Relaxed)).collect()
    }
}

/// A loaded kernel.
#[derive(Clone, Copy)]
pub struct Kernel(sys::CUfunction);

/// An event.
#[derive(Clone, Copy)]
pub struct Event(sys::CUevent);

impl Event {
    /// The driver's handle.
    pub fn raw(self) -> sys::CUevent {
        self.0
    }

    /// Calls `cuEventQuery`.
    #[track_caller]
    pub fn is_done(self) -> bool {
        // SAFETY: only an unsafe call could have destroyed the event.
        is_ready(unsafe { sys::cuEventQuery(self.0) })
    }

    /// Calls `cuEventSynchronize`.
    pub fn synchronize(self) {
        // SAFETY: only an unsafe call could have destroyed the event.
        ok(unsafe { sys::cuEventSynchronize(self.0) });
    }
}

/// A stream.
#[derive(Clone, Copy)]
pub struct Stream(sys::CUstream);

impl Stream {
    /// The current context's legacy default stream.
    pub const LEGACY: Self = Self(ptr::null_mut());

    /// The driver's handle.
    pub fn raw(self) -> sys::CUstream {
        self.0
    }

    /// Calls `cuStreamQuery`.
    #[track_caller]
    pub fn is_done(self) -> bool {
        // SAFETY: only an unsafe call could have destroyed the stream.
        is_ready(unsafe { sys::cuStreamQuery(self.0) })
    }

    /// Whether it stays unfinished for long enough that work which nothing holds would finish.
    pub fn is_held(self) -> bool {
        (0..50).all(|_| {
            std::thread::sleep(Duration::from_millis(1));
            !self.is_done()
        })
    }

    /// Calls `cuStreamSynchronize`.
    #[track_caller]
    pub fn synchronize(self) {
        // SAFETY: only an unsafe call could have destroyed the stream.
        ok(unsafe { sys::cuStreamSynchronize(self.0) });
    }

    /// Calls `cuEventRecord`.
    pub fn record(self, event: Event) {
        // SAFETY: only an unsafe call could have destroyed either.
        ok(unsafe { sys::cuEventRecord(event.0, self.0) });
    }

    /// Calls `cuStreamWaitEvent`.
    pub fn wait(self, event: Event) {
        // SAFETY: only an unsafe call could have destroyed either.
        ok(unsafe { sys::cuStreamWaitEvent(self.0, event.0, 0) });
    }

    /// Memory from `cuMemAllocAsync`.
    pub fn pool_memory(self, len: usize) -> Memory {
        // SAFETY: the call writes an address.
        let address = unsafe { out(|p| sys::cuMemAllocAsync(p, len, self.0)) };
        Memory { address, len }
    }

    /// Queues a fill.
    pub fn fill(self, to: Memory, byte: u8) {
        // SAFETY: the host sees such memory only as atomics, if at all.
        ok(unsafe { sys::cuMemsetD8Async(to.address, byte, to.len, self.0) });
    }

    /// Queues a copy, whose direction the addresses tell.
    pub fn copy(self, to: Memory, from: Memory) {
        assert_eq!(to.len, from.len);
        // SAFETY: the host sees such memory only as atomics, if at all.
        ok(unsafe { sys::cuMemcpyAsync(to.address, from.address, to.len, self.0) });
    }

    /// Queues a copy from pageable memory.
    pub fn write(self, to: Memory, bytes: &[u8]) {
        assert_eq!(to.len, bytes.len());
        let from = bytes.as_ptr().cast();
        // SAFETY: the driver has finished with pageable memory when it returns.
        ok(unsafe { sys::cuMemcpyHtoDAsync_v2(to.address, from, to.len, self.0) });
    }

    /// Copies to pageable memory, and waits for the stream.
    pub fn read(self, from: Memory) -> Vec<u8> {
        let mut bytes = vec![0; from.len];
        let to = bytes.as_mut_ptr().cast();
        // SAFETY: the vector has room, and outlives the wait.
        ok(unsafe { sys::cuMemcpyDtoHAsync_v2(to, from.address, from.len, self.0) });
        self.synchronize();
        bytes
    }

    /// Queues `kernel` on `blocks` blocks of `threads` threads. Each argument is given as words.
    ///
    /// # Safety
    /// The arguments must be the kernel's, and it must not write memory that Rust code uses.
    pub unsafe fn launch(self, kernel: Kernel, blocks: u32, threads: u32, arguments: &[&[u64]]) {
        let pointer = |words: &&[u64]| words.as_ptr().cast_mut().cast::<c_void>();
        let mut arguments: Vec<_> = arguments.iter().map(pointer).collect();
        let (grid, block) = ((blocks, 1, 1), (threads, 1, 1));
        // SAFETY: the caller vouches for the arguments.
        unsafe {
            cudarc::driver::result::launch_kernel(kernel.0, grid, block, 0, self.0, &mut arguments)
        }
        .expect("the kernel starts");
    }
}

/// A command that repeats this process's check or test, in which [`given_handle`] is `handle`.
pub fn peer_command(handle: CUipcMemHandle) -> Command {
    let mut command = child::this_command();
    command.env(HANDLE, hex::encode(handle.reserved.map(|byte| byte as u8)));
    command
}

/// Runs a [`peer_command`], which must pass.
pub fn run_peer(mut command: Command) {
    let ending = child::supervise(&mut command, Duration::from_secs(30)).expect("a peer starts");
    assert_eq!(ending.code, Ok(PASSED), "the peer said: {}", ending.output);
}

/// The handle, in a process that [`peer_command`] started.
pub fn given_handle() -> Option<CUipcMemHandle> {
    let mut bytes = [0; 64];
    hex::decode_to_slice(env::var(HANDLE).ok()?, &mut bytes).expect("a handle in hexadecimal");
    let reserved = bytes.map(|byte| byte as _);
    Some(CUipcMemHandle { reserved })
}
