//! Devices, contexts and error names.

use std::ffi::CStr;
use std::{ptr, thread};

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::CUresult::*;
use cudarc::driver::sys::{self, CUcontext};

use super::second_gpu;
use crate::rig::{Gpu, ok, out};

super::checks! {
    errors_are_named_as_in_the_header,
    the_device_has_unified_addressing_and_pools,
    an_ordinal_beyond_the_count_is_refused,
    contexts_stack_per_thread,
    allocating_needs_a_current_context,
    devices_differ_in_uuid,
    peer_access_can_be_enabled_once_if_it_is_reported,
}

fn current() -> CUcontext {
    // SAFETY: the call writes a context.
    unsafe { out(|p| sys::cuCtxGetCurrent(p)) }
}

fn errors_are_named_as_in_the_header(_: &Gpu) {
    for code in [
        CUDA_SUCCESS,
        CUDA_ERROR_OUT_OF_MEMORY,
        CUDA_ERROR_NOT_READY,
        CUDA_ERROR_ILLEGAL_ADDRESS,
    ] {
        // SAFETY: both calls give static C strings.
        let (name, text) = unsafe {
            (
                CStr::from_ptr(out(|p| sys::cuGetErrorName(code, p))),
                CStr::from_ptr(out(|p| sys::cuGetErrorString(code, p))),
            )
        };
        assert_eq!(name.to_string_lossy(), format!("{code:?}"));
        assert!(!text.is_empty());
    }
}

fn the_device_has_unified_addressing_and_pools(_: &Gpu) {
    for attribute in [
        CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING,
        CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
        CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY,
    ] {
        // SAFETY: the call writes an integer.
        let value = unsafe { out(|p| sys::cuDeviceGetAttribute(p, attribute, 0)) };
        assert_eq!(value, 1, "{attribute:?}");
    }
}

fn an_ordinal_beyond_the_count_is_refused(_: &Gpu) {
    // SAFETY: the results go to locals.
    let result = unsafe { sys::cuDeviceGet(&mut 0, out(|p| sys::cuDeviceGetCount(p))) };
    assert_eq!(result, CUDA_ERROR_INVALID_DEVICE);
}

fn contexts_stack_per_thread(gpu: &Gpu) {
    assert!(thread::spawn(|| current().is_null()).join().unwrap());
    // SAFETY: the context is live, and the results go to locals.
    unsafe {
        assert_eq!(out(|p| sys::cuDevicePrimaryCtxRetain(p, 0)), gpu.context);
        ok(sys::cuCtxPushCurrent_v2(gpu.context));
        // Setting replaces the top, and setting null pops it.
        ok(sys::cuCtxSetCurrent(gpu.context));
        ok(sys::cuCtxSetCurrent(ptr::null_mut()));
        assert_eq!(out(|p| sys::cuCtxPopCurrent_v2(p)), gpu.context);
        assert!(current().is_null());
        let popped = sys::cuCtxPopCurrent_v2(&mut ptr::null_mut());
        assert_eq!(popped, CUDA_ERROR_INVALID_CONTEXT);
    }
}

fn allocating_needs_a_current_context(_: &Gpu) {
    // SAFETY: the result goes to a local.
    let allocate = || unsafe { sys::cuMemAlloc_v2(&mut 0, 16) };
    let on_new_thread = thread::spawn(allocate).join().unwrap();
    assert_eq!(on_new_thread, CUDA_ERROR_INVALID_CONTEXT);
    ok(allocate());
}

fn devices_differ_in_uuid(_: &Gpu) {
    second_gpu();
    // SAFETY: the call writes a UUID.
    let uuid = |device| unsafe { out(|p| sys::cuDeviceGetUuid_v2(p, device)) }.bytes;
    assert_ne!(uuid(0), uuid(1));
}

fn peer_access_can_be_enabled_once_if_it_is_reported(first: &Gpu) {
    second_gpu();
    // SAFETY: the call writes an integer.
    let can = |to| unsafe { out(|p| sys::cuDeviceCanAccessPeer(p, 1, to)) } == 1;
    // SAFETY: the context is live.
    let enable = || unsafe { sys::cuCtxEnablePeerAccess(first.context, 0) };
    assert!(!can(1), "a device is not its own peer");
    let expected = match can(0) {
        true => [CUDA_SUCCESS, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED],
        false => [CUDA_ERROR_PEER_ACCESS_UNSUPPORTED; 2],
    };
    assert_eq!([enable(), enable()], expected);
}
