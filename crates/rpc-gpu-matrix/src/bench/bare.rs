//! Times what the GPU itself allows: copies, an allocation, and switching between two processes.
#![allow(unsafe_code, reason = "it calls the driver")]

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rpc_core::{Agent, Tensor, function};
use rpc_cuda::cudarc::driver::{CudaContext, result};
use rpc_cuda::{Stream, cuda};
use rpc_testkit::{MIB, pattern};

use super::Options;
use super::report::{ALTERNATING, BARE, COPY, STAYING};
use crate::backend::current;
use crate::scenarios::SERVER;

fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// Runs a kernel over one byte, and waits for it.
fn touch() {
    static SPECK: LazyLock<Tensor> =
        LazyLock::new(|| pattern::tensor(1, 0).to_device(cuda(0)).unwrap());
    current(cuda(0)).add(&SPECK, 0);
    Stream::current(cuda(0)).unwrap().synchronize().unwrap();
}

#[function]
async fn touch_if(wanted: bool) {
    if wanted {
        touch();
    }
}

pub(super) async fn time(options: &Options, agent: &Agent) {
    // Two kernels and a call either way. The difference is two switches between the contexts.
    for (case, there) in [(ALTERNATING, true), (STAYING, false)] {
        let pass = async |_| {
            let mut times = Vec::new();
            for _ in 0..options.buffers(1) {
                let start = Instant::now();
                (0..if there { 1 } else { 2 }).for_each(|_| touch());
                agent.call(SERVER, touch_if(there)).await.unwrap();
                times.push(start.elapsed());
            }
            times
        };
        options.measure(BARE, String::new, case, 1, pass).await;
    }

    let context = CudaContext::new(0).unwrap();
    // SAFETY: all of its memory is used on one stream. The events would slow the bare copies down.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream().unwrap();
    let complete = |work: &mut dyn FnMut()| {
        timed(|| {
            work();
            stream.synchronize().unwrap();
        })
    };
    for bytes in options.sizes() {
        let buffer = || stream.alloc_zeros::<u8>(bytes).unwrap();
        let mut pairs: Vec<_> = (0..options.buffers(bytes))
            .map(|_| (buffer(), buffer()))
            .collect();
        stream.synchronize().unwrap();
        let pass = async |_| {
            let copy =
                |(from, to): &mut (_, _)| complete(&mut || stream.memcpy_dtod(from, to).unwrap());
            pairs.iter_mut().map(copy).collect()
        };
        options.measure(BARE, String::new, COPY, bytes, pass).await;
    }

    let bytes = options.largest.min(32 * MIB);
    let mut on_device = stream.alloc_zeros::<u8>(bytes).unwrap();
    // SAFETY: the copy to the host fills it before anything reads it.
    let mut pinned = unsafe { context.alloc_pinned::<u8>(bytes) }.unwrap();
    let pass = async |_| {
        vec![complete(&mut || {
            stream.memcpy_dtoh(&on_device, &mut pinned).unwrap()
        })]
    };
    options
        .measure(BARE, String::new, "copy to pinned memory", bytes, pass)
        .await;
    let pass = async |_| {
        vec![complete(&mut || {
            stream.memcpy_htod(&pinned, &mut on_device).unwrap()
        })]
    };
    options
        .measure(BARE, String::new, "copy from pinned memory", bytes, pass)
        .await;
    // SAFETY: the context is current since the copies, and nothing else knows of the memory.
    let cycle = || unsafe { result::free_sync(result::malloc_sync(bytes).unwrap()).unwrap() };
    options
        .measure(BARE, String::new, "allocate and free", bytes, async |_| {
            vec![timed(cycle)]
        })
        .await;
}
