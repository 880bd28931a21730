//! The exported entry points, each checked against cudarc's declaration of it.

use std::ffi::{c_char, c_int, c_uchar, c_uint, c_void};

use cudarc::driver::sys::{
    self, CUDA_MEMCPY2D, CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction,
    CUhostFn, CUipcMemHandle, CUmodule, CUpointer_attribute, CUresult, CUstream,
    CUstreamCaptureStatus, CUuuid,
};

use crate::api::{allocation, context, copy, device, event, ipc, module, pointer, stream};
use crate::call::{self, Argument};

/// `name(arguments) => implementation;`, or `name as declared(..)` for an older name of a function
/// that the bindings declare only under its newer one. `: Type as Raw` receives an enum as a number.
macro_rules! exports {
    ($($name:ident $(as $declared:ident)? ($($argument:ident: $type:ty $(as $raw:ty)?),*)
        => $body:path;)*) => {$(
        const _: unsafe fn($($type),*) -> CUresult = exports!(@declared $($declared)? $name);

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: exports!(@type $($raw,)? $type)),*) -> u32 {
            #[allow(unused_unsafe, reason = "some have no arguments")]
            // SAFETY: the caller keeps to cuda.h, which is all that the implementations ask.
            call::enter(stringify!($name), |call| unsafe {
                $body(call, $(Argument::from_c($argument)),*)
            })
        }
    )*};
    (@declared $first:ident $($rest:ident)?) => { sys::$first };
    (@type $first:ty $(, $rest:ty)?) => { $first };
}

exports! {
    cuInit(flags: c_uint) => device::init;
    cuDriverGetVersion(out: *mut c_int) => device::version;
    cuGetErrorName(code: CUresult as u32, out: *mut *const c_char) => device::error_name;
    cuGetErrorString(code: CUresult as u32, out: *mut *const c_char) => device::error_string;
    cuDeviceGetCount(out: *mut c_int) => device::count;
    cuDeviceGet(out: *mut CUdevice, ordinal: c_int) => device::get;
    cuDeviceGetAttribute(out: *mut c_int, which: CUdevice_attribute, of: CUdevice)
        => device::attribute;
    cuDeviceGetName(out: *mut c_char, len: c_int, of: CUdevice) => device::name;
    cuDeviceGetUuid as cuDeviceGetUuid_v2(out: *mut CUuuid, of: CUdevice) => device::uuid;
    cuDeviceGetUuid_v2(out: *mut CUuuid, of: CUdevice) => device::uuid;
    cuDeviceTotalMem_v2(out: *mut usize, of: CUdevice) => device::total_memory;
    cuDeviceCanAccessPeer(out: *mut c_int, of: CUdevice, to: CUdevice) => device::can_access_peer;

    cuDevicePrimaryCtxRetain(out: *mut CUcontext, of: CUdevice) => context::retain;
    cuDevicePrimaryCtxRelease_v2(of: CUdevice) => context::release;
    cuDevicePrimaryCtxGetState(of: CUdevice, flags: *mut c_uint, active: *mut c_int)
        => context::state;
    cuCtxGetCurrent(out: *mut CUcontext) => context::current;
    cuCtxSetCurrent(handle: CUcontext) => context::set_current;
    cuCtxPushCurrent_v2(handle: CUcontext) => context::push;
    cuCtxPopCurrent_v2(out: *mut CUcontext) => context::pop;
    cuCtxGetDevice(out: *mut CUdevice) => context::device;
    cuCtxSynchronize() => context::synchronize;
    cuCtxGetStreamPriorityRange(least: *mut c_int, most: *mut c_int) => context::priority_range;
    cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint) => context::enable_peer;
    cuCtxDisablePeerAccess(peer: CUcontext) => context::disable_peer;

    cuStreamCreate(out: *mut CUstream, flags: c_uint) => stream::create;
    cuStreamCreateWithPriority(out: *mut CUstream, flags: c_uint, priority: c_int)
        => stream::create_with_priority;
    cuStreamDestroy_v2(handle: CUstream) => stream::destroy;
    cuStreamQuery(handle: CUstream) => stream::query;
    cuStreamSynchronize(handle: CUstream) => stream::synchronize;
    cuStreamWaitEvent(handle: CUstream, on: CUevent, flags: c_uint) => stream::wait_event;
    cuStreamIsCapturing(handle: CUstream, out: *mut CUstreamCaptureStatus) => stream::is_capturing;
    cuStreamGetCtx(handle: CUstream, out: *mut CUcontext) => stream::context;
    cuStreamGetFlags(handle: CUstream, out: *mut c_uint) => stream::flags;
    cuLaunchHostFunc(on: CUstream, function: CUhostFn, data: *mut c_void)
        => stream::launch_host_function;

    cuEventCreate(out: *mut CUevent, flags: c_uint) => event::create;
    cuEventRecord(handle: CUevent, on: CUstream) => event::record;
    cuEventQuery(handle: CUevent) => event::query;
    cuEventSynchronize(handle: CUevent) => event::synchronize;
    cuEventDestroy_v2(handle: CUevent) => event::destroy;
    cuEventElapsedTime as cuEventElapsedTime_v2(out: *mut f32, start: CUevent, end: CUevent)
        => event::elapsed;
    cuEventElapsedTime_v2(out: *mut f32, start: CUevent, end: CUevent) => event::elapsed;

    cuMemAlloc_v2(out: *mut CUdeviceptr, len: usize) => allocation::allocate;
    cuMemFree_v2(base: CUdeviceptr) => allocation::free;
    cuMemAllocAsync(out: *mut CUdeviceptr, len: usize, on: CUstream) => allocation::allocate_async;
    cuMemFreeAsync(base: CUdeviceptr, on: CUstream) => allocation::free_async;
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize) => allocation::info;
    cuMemHostAlloc(out: *mut *mut c_void, len: usize, flags: c_uint) => allocation::allocate_host;
    cuMemAllocHost_v2(out: *mut *mut c_void, len: usize) => allocation::allocate_host_plain;
    cuMemFreeHost(base: *mut c_void) => allocation::free_host;
    cuMemHostRegister_v2(base: *mut c_void, len: usize, flags: c_uint) => allocation::register;
    cuMemHostUnregister(base: *mut c_void) => allocation::unregister;

    cuMemHostGetDevicePointer_v2(out: *mut CUdeviceptr, host: *mut c_void, flags: c_uint)
        => pointer::device_pointer;
    cuMemGetAddressRange_v2(base: *mut CUdeviceptr, len: *mut usize, of: CUdeviceptr)
        => pointer::address_range;
    cuPointerGetAttribute(out: *mut c_void, which: CUpointer_attribute, of: CUdeviceptr)
        => pointer::attribute;
    cuPointerGetAttributes(
        count: c_uint, which: *mut CUpointer_attribute, outs: *mut *mut c_void, of: CUdeviceptr
    ) => pointer::attributes;

    cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, len: usize, on: CUstream)
        => copy::upload_async;
    cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, len: usize, on: CUstream)
        => copy::download_async;
    cuMemcpyDtoDAsync_v2(to: CUdeviceptr, from: CUdeviceptr, len: usize, on: CUstream)
        => copy::on_device_async;
    cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, len: usize, on: CUstream)
        => copy::unified_async;
    cuMemcpyHtoD_v2(to: CUdeviceptr, from: *const c_void, len: usize) => copy::upload;
    cuMemcpyDtoH_v2(to: *mut c_void, from: CUdeviceptr, len: usize) => copy::download;
    cuMemcpyDtoD_v2(to: CUdeviceptr, from: CUdeviceptr, len: usize) => copy::on_device;
    cuMemcpy(to: CUdeviceptr, from: CUdeviceptr, len: usize) => copy::unified;
    cuMemcpyPeerAsync(
        to: CUdeviceptr, to_context: CUcontext, from: CUdeviceptr, from_context: CUcontext,
        len: usize, on: CUstream
    ) => copy::peer_async;
    cuMemcpy2DAsync_v2(what: *const CUDA_MEMCPY2D, on: CUstream) => copy::rows_async;
    cuMemsetD8Async(to: CUdeviceptr, byte: c_uchar, n: usize, on: CUstream) => copy::fill_8_async;
    cuMemsetD32Async(to: CUdeviceptr, word: c_uint, n: usize, on: CUstream) => copy::fill_32_async;
    cuMemsetD8_v2(to: CUdeviceptr, byte: c_uchar, n: usize) => copy::fill_8;

    cuIpcGetMemHandle(out: *mut CUipcMemHandle, base: CUdeviceptr) => ipc::export;
    cuIpcOpenMemHandle_v2(out: *mut CUdeviceptr, handle: CUipcMemHandle, flags: c_uint)
        => ipc::open;
    cuIpcCloseMemHandle(base: CUdeviceptr) => ipc::close;

    cuModuleLoadData(out: *mut CUmodule, image: *const c_void) => module::load;
    cuModuleUnload(handle: CUmodule) => module::unload;
    cuModuleGetFunction(out: *mut CUfunction, of: CUmodule, name: *const c_char)
        => module::function;
    cuLaunchKernel(
        function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint,
        block_y: c_uint, block_z: c_uint, shared_bytes: c_uint, on: CUstream,
        arguments: *mut *mut c_void, extra: *mut *mut c_void
    ) => module::launch;
}
