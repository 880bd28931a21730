//! The order that streams and events give.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult};

use super::second_gpu;
use crate::rig::{Gpu, Stream, ok};

super::checks! {
    a_gate_holds_its_own_stream_only,
    a_gate_expires,
    an_unrecorded_event_is_complete,
    a_wait_captures_the_record_made_before_it,
    a_wait_ignores_a_record_made_after_it,
    destroying_an_event_or_stream_leaves_their_work,
    a_blocking_stream_waits_for_the_legacy_one,
    the_legacy_stream_waits_for_blocking_ones,
    the_legacy_stream_ignores_non_blocking_ones,
    a_context_sync_covers_non_blocking_streams,
    a_host_function_runs_once_in_stream_order,
    an_event_is_recorded_in_its_context_and_awaited_in_any,
}

fn a_gate_holds_its_own_stream_only(gpu: &Gpu) {
    let (held, free, memory) = (gpu.stream(), gpu.stream(), gpu.memory(4));
    let gate = gpu.gate(held);
    free.fill(memory, 7);
    assert_eq!(free.read(memory), [7; 4]);
    assert!(held.is_held() && !gate.expired());
    gate.open();
    held.synchronize();
    assert!(held.is_done());
}

fn a_gate_expires(gpu: &Gpu) {
    let stream = gpu.stream();
    let gate = gpu.gate_for(stream, Duration::from_millis(20));
    stream.synchronize();
    assert!(gate.expired());
}

fn an_unrecorded_event_is_complete(gpu: &Gpu) {
    let (stream, event) = (gpu.stream(), gpu.event());
    assert!(event.is_done());
    event.synchronize();
    stream.wait(event);
    assert!(!stream.is_held());
}

fn a_wait_captures_the_record_made_before_it(gpu: &Gpu) {
    let [producer, consumer, idle] = [(); 3].map(|()| gpu.stream());
    let (event, memory) = (gpu.event(), gpu.memory(4));
    let gate = gpu.gate(producer);
    producer.fill(memory, 7);
    producer.record(event);
    consumer.wait(event);
    assert!(!event.is_done());
    idle.record(event);
    event.synchronize();
    assert!(consumer.is_held());
    gate.open();
    assert_eq!(consumer.read(memory), [7; 4]);
}

fn a_wait_ignores_a_record_made_after_it(gpu: &Gpu) {
    let (producer, consumer, event) = (gpu.stream(), gpu.stream(), gpu.event());
    producer.record(event);
    consumer.wait(event);
    let gate = gpu.gate(producer);
    producer.record(event);
    consumer.synchronize();
    assert!(!event.is_done() && !gate.expired());
}

fn destroying_an_event_or_stream_leaves_their_work(gpu: &Gpu) {
    let (producer, consumer) = (gpu.stream(), gpu.stream());
    let (event, memory) = (gpu.event(), gpu.memory(4));
    let gate = gpu.gate(producer);
    producer.fill(memory, 7);
    producer.record(event);
    consumer.wait(event);
    // SAFETY: neither is used again.
    unsafe {
        ok(sys::cuEventDestroy_v2(event.raw()));
        ok(sys::cuStreamDestroy_v2(producer.raw()));
    }
    assert!(consumer.is_held());
    gate.open();
    assert_eq!(consumer.read(memory), [7; 4]);
}

/// Whether work given to `later` waits for a gate on `earlier`.
fn waits_for(gpu: &Gpu, later: Stream, earlier: Stream) -> bool {
    let memory = gpu.memory(4);
    let _gate = gpu.gate(earlier);
    later.fill(memory, 7);
    later.is_held()
}

fn a_blocking_stream_waits_for_the_legacy_one(gpu: &Gpu) {
    assert!(waits_for(gpu, gpu.blocking_stream(), Stream::LEGACY));
}

fn the_legacy_stream_waits_for_blocking_ones(gpu: &Gpu) {
    assert!(waits_for(gpu, Stream::LEGACY, gpu.blocking_stream()));
}

fn the_legacy_stream_ignores_non_blocking_ones(gpu: &Gpu) {
    assert!(!waits_for(gpu, Stream::LEGACY, gpu.stream()));
    assert!(!waits_for(gpu, gpu.stream(), Stream::LEGACY));
}

fn a_context_sync_covers_non_blocking_streams(gpu: &Gpu) {
    let stream = gpu.stream();
    let gate = gpu.gate_for(stream, Duration::from_millis(50));
    // SAFETY: it has no arguments.
    ok(unsafe { sys::cuCtxSynchronize() });
    assert!(gate.expired());
}

fn a_host_function_runs_once_in_stream_order(gpu: &Gpu) {
    static RUNS: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: *mut c_void) {
        RUNS.fetch_add(1, SeqCst);
    }
    let stream = gpu.stream();
    let gate = gpu.gate(stream);
    // SAFETY: the function ignores its argument.
    ok(unsafe { sys::cuLaunchHostFunc(stream.raw(), Some(count), ptr::null_mut()) });
    assert!(stream.is_held());
    assert_eq!(RUNS.load(SeqCst), 0);
    gate.open();
    stream.synchronize();
    assert_eq!(RUNS.load(SeqCst), 1);
}

fn an_event_is_recorded_in_its_context_and_awaited_in_any(first: &Gpu) {
    let (producer, event) = (first.stream(), first.event());
    let second = second_gpu();
    let consumer = second.stream();
    // SAFETY: both handles are live.
    let recorded = unsafe { sys::cuEventRecord(event.raw(), consumer.raw()) };
    assert_eq!(recorded, CUresult::CUDA_ERROR_INVALID_HANDLE);
    first.enter();
    let gate = first.gate(producer);
    producer.record(event);
    second.enter();
    consumer.wait(event);
    assert!(consumer.is_held());
    gate.open();
    consumer.synchronize();
}
