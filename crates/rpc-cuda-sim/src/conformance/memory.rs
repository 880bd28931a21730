//! Allocations, pointers and copies.

use std::ptr;
use std::time::Duration;

use cudarc::driver::sys::CUpointer_attribute::*;
use cudarc::driver::sys::CUresult::*;
use cudarc::driver::sys::{self, CUDA_MEMCPY2D, CUmemorytype};

use super::second_gpu;
use crate::rig::{Gpu, ok, out};

super::checks! {
    a_pinned_source_is_read_when_the_copy_runs,
    a_pinned_destination_is_written_when_the_copy_runs,
    a_pageable_source_is_read_before_the_call_returns,
    a_copy_to_pageable_memory_blocks,
    a_two_dimensional_copy_keeps_to_its_rows,
    exhaustion_is_not_permanent,
    a_pointer_leads_to_its_allocation,
    pool_memory_follows_its_stream,
    a_copy_between_devices_needs_no_peer_access,
}

fn a_pinned_source_is_read_when_the_copy_runs(gpu: &Gpu) {
    let (stream, memory, pinned) = (gpu.stream(), gpu.memory(64), gpu.pinned(64));
    let gate = gpu.gate(stream);
    stream.copy(memory, pinned.mapped());
    pinned.fill(7);
    gate.open();
    assert_eq!(stream.read(memory), [7; 64]);
}

fn a_pinned_destination_is_written_when_the_copy_runs(gpu: &Gpu) {
    let (stream, memory, pinned) = (gpu.stream(), gpu.memory(64), gpu.pinned(64));
    stream.fill(memory, 7);
    let gate = gpu.gate(stream);
    stream.copy(pinned.mapped(), memory);
    assert!(stream.is_held());
    assert_eq!(pinned.read(), [0; 64]);
    gate.open();
    stream.synchronize();
    assert_eq!(pinned.read(), [7; 64]);
}

fn a_pageable_source_is_read_before_the_call_returns(gpu: &Gpu) {
    for len in [64, 4 << 20] {
        let (stream, memory) = (gpu.stream(), gpu.memory(len));
        let expected: Vec<u8> = (0..len).map(|index| (index % 251) as u8).collect();
        let mut source = expected.clone();
        // The call may wait for the stream, so this gate has to open by itself.
        let _gate = gpu.gate_for(stream, Duration::from_millis(50));
        stream.write(memory, &source);
        source.fill(0);
        assert!(stream.read(memory) == expected, "{len} bytes differ");
    }
}

fn a_copy_to_pageable_memory_blocks(gpu: &Gpu) {
    let (stream, memory, mut bytes) = (gpu.stream(), gpu.memory(64), [0u8; 64]);
    let _gate = gpu.gate_for(stream, Duration::from_millis(50));
    stream.fill(memory, 7);
    let to = bytes.as_mut_ptr().cast();
    // SAFETY: the array has room, and outlives the wait below.
    let on_return = unsafe {
        ok(sys::cuMemcpyDtoHAsync_v2(
            to,
            memory.address(),
            64,
            stream.raw(),
        ));
        to.cast::<[u8; 64]>().read_volatile()
    };
    stream.synchronize();
    assert_eq!(on_return, [7; 64]);
}

fn a_two_dimensional_copy_keeps_to_its_rows(gpu: &Gpu) {
    let (stream, to, from) = (gpu.stream(), gpu.memory(6), gpu.memory(12));
    stream.fill(to, 99);
    stream.write(from, &Vec::from_iter(0..12));
    let copy = CUDA_MEMCPY2D {
        srcXInBytes: 1,
        srcY: 1,
        srcMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
        srcHost: ptr::null(),
        srcDevice: from.address(),
        srcArray: ptr::null_mut(),
        srcPitch: 4,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
        dstHost: ptr::null_mut(),
        dstDevice: to.address(),
        dstArray: ptr::null_mut(),
        dstPitch: 3,
        WidthInBytes: 2,
        Height: 2,
    };
    // SAFETY: both ends are device memory, and large enough.
    ok(unsafe { sys::cuMemcpy2DAsync_v2(&copy, stream.raw()) });
    assert_eq!(stream.read(to), [5, 6, 99, 9, 10, 99]);
}

fn exhaustion_is_not_permanent(gpu: &Gpu) {
    // SAFETY: the results go to locals.
    let result = unsafe {
        let total = out(|p| sys::cuMemGetInfo_v2(&mut 0, p));
        sys::cuMemAlloc_v2(&mut 0, 2 * total)
    };
    assert_eq!(result, CUDA_ERROR_OUT_OF_MEMORY);
    gpu.memory(16).free();
}

fn a_pointer_leads_to_its_allocation(gpu: &Gpu) {
    let (memory, pinned, pageable) = (gpu.memory(2 << 20), gpu.pinned(16), [0u8; 16]);
    let (mut base, mut len) = (0, 0);
    let inside = memory.address() + 1000;
    // SAFETY: the results go to locals.
    ok(unsafe { sys::cuMemGetAddressRange_v2(&mut base, &mut len, inside) });
    assert_eq!((base, len), (memory.address(), 2 << 20));
    assert_eq!(base % 256, 0);

    let attribute = |which, address| {
        let mut value = 0u64;
        // SAFETY: no attribute asked for below is wider than the value.
        let result = unsafe { sys::cuPointerGetAttribute((&raw mut value).cast(), which, address) };
        (result, value)
    };
    let kind = |address| attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address);
    let is = |kind: CUmemorytype| (CUDA_SUCCESS, kind as u64);
    assert_eq!(kind(inside), is(CUmemorytype::CU_MEMORYTYPE_DEVICE));
    let mapped = pinned.mapped().address();
    assert_eq!(kind(mapped), is(CUmemorytype::CU_MEMORYTYPE_HOST));
    assert_eq!(kind(pageable.as_ptr() as u64).0, CUDA_ERROR_INVALID_VALUE);
    let ordinal = attribute(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, inside);
    assert_eq!(ordinal, (CUDA_SUCCESS, 0));
    let exportable = attribute(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, inside);
    assert_eq!(exportable, (CUDA_SUCCESS, 1));
}

fn pool_memory_follows_its_stream(gpu: &Gpu) {
    let (stream, kept) = (gpu.stream(), gpu.memory(64));
    let pooled = stream.pool_memory(64);
    let gate = gpu.gate(stream);
    stream.fill(pooled, 7);
    stream.copy(kept, pooled);
    // SAFETY: it is not used again.
    ok(unsafe { sys::cuMemFreeAsync(pooled.address(), stream.raw()) });
    assert!(stream.is_held());
    gate.open();
    assert_eq!(stream.read(kept), [7; 64]);
}

fn a_copy_between_devices_needs_no_peer_access(first: &Gpu) {
    let from = first.memory(64);
    let stream = first.stream();
    stream.fill(from, 7);
    stream.synchronize();
    let second = second_gpu();
    let (stream, to) = (second.stream(), second.memory(128));
    stream.copy(to.part(0, 64), from);
    let (half, from, on) = (to.part(64, 64).address(), from.address(), stream.raw());
    // SAFETY: both ends are device memory of the contexts named, and large enough.
    ok(unsafe { sys::cuMemcpyPeerAsync(half, second.context, from, first.context, 64, on) });
    assert_eq!(stream.read(to), [7; 128]);
}
