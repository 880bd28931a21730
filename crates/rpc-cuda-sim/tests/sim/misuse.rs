//! The stand-in reports what a real driver might let pass.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys::{self, CUresult::*};
use rpc_cuda_sim::rig::{Gpu, ok};
use rpc_cuda_sim::{POISON, Setup, with_stand_in};

use crate::{expect_violation, on_gpu};

#[test]
fn a_missing_wait_is_reported_and_reads_poison() {
    on_gpu(|gpu| {
        let (producer, consumer, memory) = (gpu.stream(), gpu.stream(), gpu.memory(4));
        producer.fill(memory, 7);
        assert_eq!(consumer.read(memory), [POISON; 4]);
        expect_violation("the write by cuMemsetD8Async");
    });
}

#[test]
fn a_missing_wait_is_reported_even_if_the_data_arrived() {
    let setup = Setup {
        eager: true,
        ..Setup::default()
    };
    with_stand_in(setup, || {
        let gpu = Gpu::new(0);
        let (producer, consumer, memory) = (gpu.stream(), gpu.stream(), gpu.memory(4));
        producer.fill(memory, 7);
        assert_eq!(consumer.read(memory), [7; 4]);
        expect_violation("race on bytes 0..4");
    });
}

#[test]
#[should_panic(expected = "saw 1 violations")]
fn a_violation_fails_a_test_that_ignores_it() {
    on_gpu(|gpu| {
        let memory = gpu.memory(4);
        gpu.stream().fill(memory, 1);
        gpu.stream().fill(memory, 2);
    });
}

#[test]
fn pinned_memory_is_stale_until_the_host_waits() {
    on_gpu(|gpu| {
        let (stream, pinned) = (gpu.stream(), gpu.pinned(4));
        stream.copy(pinned.mapped(), gpu.memory(4));
        gpu.stream().synchronize();
        assert_eq!(pinned.read(), [0; 4]);
        stream.synchronize();
        assert_eq!(pinned.read(), [POISON; 4]);
    });
}

#[test]
fn a_free_must_follow_every_use() {
    on_gpu(|gpu| {
        let (stream, other, memory) = (gpu.stream(), gpu.stream(), gpu.memory(4));
        stream.fill(memory, 7);
        memory.free();
        expect_violation("the free by cuMemFree_v2 on the host");

        let pooled = stream.pool_memory(4);
        stream.synchronize();
        other.fill(pooled, 7);
        // SAFETY: it is not used again.
        ok(unsafe { sys::cuMemFreeAsync(pooled.address(), stream.raw()) });
        expect_violation("the free by cuMemFreeAsync");
    });
}

#[test]
fn pool_memory_is_not_ready_on_other_streams() {
    on_gpu(|gpu| {
        gpu.stream().fill(gpu.stream().pool_memory(4), 7);
        expect_violation("the write by cuMemAllocAsync");
    });
}

#[test]
fn a_freed_address_comes_back_poisoned() {
    on_gpu(|gpu| {
        let (stream, first) = (gpu.stream(), gpu.memory(4));
        stream.fill(first, 7);
        stream.synchronize();
        first.free();
        assert_eq!(gpu.memory(4), first);
        assert_eq!(stream.read(first), [POISON; 4]);
    });
}

#[test]
fn bad_pointers_and_handles_are_refused_and_reported() {
    on_gpu(|gpu| {
        let (stream, event) = (gpu.stream().raw(), gpu.event().raw());
        let (live, freed) = (gpu.memory(8).address(), gpu.memory(8));
        freed.free();
        let refused = |result, words| {
            assert_ne!(result, CUDA_SUCCESS);
            expect_violation(words);
        };
        // SAFETY: the stand-in checks each of these before it touches anything.
        unsafe {
            refused(sys::cuMemsetD8Async(live, 0, 9, stream), "overrun");
            let result = sys::cuMemcpyAsync(live, freed.address(), 8, stream);
            refused(result, "in no live allocation");
            refused(sys::cuMemcpyAsync(live, live + 2, 4, stream), "overlap");
            refused(sys::cuMemFree_v2(freed.address()), "no live allocation");
            refused(sys::cuMemFreeAsync(live, stream), "of the right kind");
            ok(sys::cuEventDestroy_v2(event));
            refused(sys::cuStreamWaitEvent(stream, event, 0), "was destroyed");
        }
    });
}

#[test]
fn a_host_function_may_not_call_the_driver() {
    extern "C" fn misbehave(_: *mut c_void) {
        // SAFETY: it has no arguments.
        assert_eq!(unsafe { sys::cuCtxSynchronize() }, CUDA_ERROR_NOT_PERMITTED);
    }
    on_gpu(|gpu| {
        let stream = gpu.stream();
        // SAFETY: the function ignores its argument.
        ok(unsafe { sys::cuLaunchHostFunc(stream.raw(), Some(misbehave), ptr::null_mut()) });
        stream.synchronize();
        expect_violation("called from a host function");
    });
}
