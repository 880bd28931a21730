//! The driver's entry points, and what their results mean.
//!
//! cudarc's own wrappers panic on a missing symbol, and read each result as a closed enum, which a
//! newer driver's codes would make undefined behaviour. So the symbols are resolved here, all at once,
//! and results are numbers. Every symbol exists in CUDA 12.0.
#![allow(non_snake_case, clippy::too_many_arguments, reason = "as in cuda.h")]

use std::error::Error;
use std::ffi::{CStr, c_char, c_int, c_uchar, c_uint, c_void};
use std::ptr;

use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUdeviceptr, CUevent, CUfunction, CUipcMemHandle, CUmodule,
    CUresult, CUstream, CUstreamCaptureStatus, CUuuid,
};
use libloading::Library;

/// A call that did not succeed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Failure {
    call: &'static str,
    code: u32,
}

impl Failure {
    pub(super) fn is(self, result: CUresult) -> bool {
        self.code == result as u32
    }
}

/// Turns the result `code` into `false`, and success into `true`.
pub(super) fn unless(code: CUresult, result: Result<(), Failure>) -> Result<bool, Failure> {
    match result {
        Err(failure) if failure.is(code) => Ok(false),
        result => result.map(|()| true),
    }
}

type Describe = unsafe extern "C" fn(u32, *mut *const c_char) -> u32;

macro_rules! entry_points {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        pub(super) struct Table {
            $($name: unsafe extern "C" fn($($type),*) -> u32,)*
            describers: [Describe; 2],
            /// Only programs that capture graphs need it.
            pub(super) exchange_capture_mode: Option<unsafe extern "C" fn(*mut c_uint) -> u32>,
        }

        // The signatures are those of cudarc's bindings.
        $(const _: unsafe fn($($type),*) -> CUresult = sys::$name;)*

        impl Table {
            pub(super) fn load() -> Result<Self, String> {
                let library = open_library()?;
                // SAFETY: each field has its symbol's type.
                unsafe {
                    Ok(Self {
                        $($name: symbol(library, stringify!($name))?,)*
                        describers: [
                            symbol(library, "cuGetErrorName")?,
                            symbol(library, "cuGetErrorString")?,
                        ],
                        exchange_capture_mode:
                            symbol(library, "cuThreadExchangeStreamCaptureMode").ok(),
                    })
                }
            }

            $(pub(super) unsafe fn $name(&self, $($argument: $type),*) -> Result<(), Failure> {
                // SAFETY: the caller keeps to cuda.h.
                match unsafe { (self.$name)($($argument),*) } {
                    0 => Ok(()),
                    code => Err(Failure { call: stringify!($name), code }),
                }
            })*
        }
    };
}

entry_points! {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetUuid_v2(uuid: *mut CUuuid, device: CUdevice);
    cuDeviceCanAccessPeer(can: *mut c_int, device: CUdevice, peer: CUdevice);

    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint);

    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamGetCtx(stream: CUstream, context: *mut CUcontext);
    cuStreamIsCapturing(stream: CUstream, status: *mut CUstreamCaptureStatus);
    cuStreamQuery(stream: CUstream);
    cuStreamSynchronize(stream: CUstream);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);

    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventDestroy_v2(event: CUevent);
    cuEventQuery(event: CUevent);
    cuEventRecord(event: CUevent, stream: CUstream);

    cuMemAlloc_v2(address: *mut CUdeviceptr, len: usize);
    cuMemFree_v2(address: CUdeviceptr);
    cuMemHostAlloc(address: *mut *mut c_void, len: usize, flags: c_uint);
    cuMemFreeHost(address: *mut c_void);
    cuMemGetAddressRange_v2(base: *mut CUdeviceptr, len: *mut usize, address: CUdeviceptr);

    cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, len: usize, stream: CUstream);
    cuMemcpyPeerAsync(
        to: CUdeviceptr, to_context: CUcontext, from: CUdeviceptr, from_context: CUcontext,
        len: usize, stream: CUstream
    );
    cuMemsetD8Async(to: CUdeviceptr, byte: c_uchar, len: usize, stream: CUstream);

    cuIpcGetMemHandle(handle: *mut CUipcMemHandle, address: CUdeviceptr);
    cuIpcOpenMemHandle_v2(address: *mut CUdeviceptr, handle: CUipcMemHandle, flags: c_uint);
    cuIpcCloseMemHandle(address: CUdeviceptr);

    cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuLaunchKernel(
        function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint,
        block_y: c_uint, block_z: c_uint, shared: c_uint, stream: CUstream,
        arguments: *mut *mut c_void, extra: *mut *mut c_void
    );
}

/// By the name under which PyTorch and the CUDA runtime find it, so that all share one driver. cudarc tries
/// `libcuda.so` first, and that is often the toolkit's stub.
fn open_library() -> Result<&'static Library, String> {
    // SAFETY: loading the driver runs only its own initializers.
    match unsafe { Library::new("libcuda.so.1") } {
        Ok(library) => Ok(Box::leak(Box::new(library))),
        Err(error) => Err(format!(
            "the driver cannot be loaded ({}): install the NVIDIA driver, or add its folder to \
             LD_LIBRARY_PATH",
            error.source().unwrap_or(&error)
        )),
    }
}

/// # Safety
/// `F` must be the symbol's type.
unsafe fn symbol<F: Copy>(library: &'static Library, name: &str) -> Result<F, String> {
    // SAFETY: the caller's promise. The library is never unloaded.
    match unsafe { library.get::<F>(name.as_bytes()) } {
        Ok(symbol) => Ok(*symbol),
        Err(_) => Err(format!(
            "the driver lacks {name}: install one for CUDA 12.0 or later"
        )),
    }
}

impl Table {
    /// Says which call failed and why, and what to do where that is known.
    pub(super) fn explain(&self, failure: Failure) -> String {
        let Failure { call, code } = failure;
        let [name, meaning] = self.describers.map(|describe| {
            let mut text = ptr::null();
            // SAFETY: the driver gives a static C string, or null for a code that it does not know.
            unsafe {
                describe(code, &mut text);
                (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
            }
        });
        let cause = match name.zip(meaning) {
            Some((name, meaning)) => format!("{name} ({meaning})"),
            None => format!("error {code}"),
        };
        format!("{call} failed with {cause}{}", advice(failure))
    }
}

fn advice(failure: Failure) -> &'static str {
    use CUresult::*;
    let permanent = [
        CUDA_ERROR_ECC_UNCORRECTABLE,
        CUDA_ERROR_ILLEGAL_ADDRESS,
        CUDA_ERROR_LAUNCH_TIMEOUT,
        CUDA_ERROR_ASSERT,
        CUDA_ERROR_HARDWARE_STACK_ERROR,
        CUDA_ERROR_ILLEGAL_INSTRUCTION,
        CUDA_ERROR_MISALIGNED_ADDRESS,
        CUDA_ERROR_INVALID_ADDRESS_SPACE,
        CUDA_ERROR_INVALID_PC,
        CUDA_ERROR_LAUNCH_FAILED,
    ];
    // Older bindings lack some: CONTAINED, TENSOR_MEMORY_LEAK, MPS_CLIENT_TERMINATED and EXTERNAL_DEVICE.
    let newer = [226, 721, 810, 911];
    if permanent.into_iter().any(|code| failure.is(code)) || newer.contains(&failure.code) {
        "; earlier work on the GPU may be the cause, and the process must restart to use CUDA again"
    } else if failure.is(CUDA_ERROR_STUB_LIBRARY) {
        "; take the toolkit's stubs folder off the library path"
    } else if failure.is(CUDA_ERROR_NO_DEVICE) {
        "; check nvidia-smi and CUDA_VISIBLE_DEVICES"
    } else if failure.is(CUDA_ERROR_NOT_INITIALIZED) {
        "; if this process was forked from one that had used CUDA, start a new program instead"
    } else if failure.is(CUDA_ERROR_DEVICE_UNAVAILABLE) {
        "; in an exclusive compute mode a GPU serves one process: check nvidia-smi"
    } else {
        ""
    }
}
