//! Kernels are checked like copies.

use std::time::Duration;

use cudarc::driver::sys::{self, CUresult, CUresult::*};
use rpc_cuda_sim::rig::{Gpu, Stream, ok};

use crate::{expect_violation, on_gpu};

fn ptx(body: &str) -> String {
    format!(
        ".version 7.0\n.target sm_70\n.address_size 64\n\
         .visible .entry test(.param .u64 to) {{ .reg .u32 %i; .reg .u64 %to;\n{body}\n}}"
    )
}

/// Queues a kernel whose four threads each write the first half of their own eight bytes.
fn write_halves(gpu: &Gpu, stream: Stream, address: u64) {
    let body = "ld.param.u64 %to, [to]; mov.u32 %i, %tid.x;
                mad.wide.u32 %to, %i, 8, %to; st.global.u32 [%to], %i;";
    // SAFETY: the stand-in lets a kernel write only memory that it allocated.
    unsafe { stream.launch(gpu.kernel(&ptx(body)).unwrap(), 1, 4, &[&[address]]) };
}

fn outcome(stream: Stream) -> CUresult {
    // SAFETY: the stream is live.
    unsafe { sys::cuStreamSynchronize(stream.raw()) }
}

#[test]
fn a_kernel_races_only_on_the_bytes_that_it_touches() {
    on_gpu(|gpu| {
        let (producer, other, memory) = (gpu.stream(), gpu.stream(), gpu.memory(32));
        write_halves(gpu, producer, memory.address());
        other.fill(memory.part(12, 4), 7);
        other.read(memory.part(20, 6));
        expect_violation("race on bytes 24..26");
    });
}

#[test]
fn an_access_out_of_bounds_breaks_the_devices() {
    on_gpu(|gpu| {
        let stream = gpu.stream();
        write_halves(gpu, stream, gpu.memory(27).address());
        assert_eq!(outcome(stream), CUDA_ERROR_ILLEGAL_ADDRESS);
        expect_violation("test, line 6, thread [3, 0, 0]");
        assert_eq!(outcome(Stream::LEGACY), CUDA_ERROR_ILLEGAL_ADDRESS);
    });
}

#[test]
fn a_misaligned_access_breaks_the_devices() {
    on_gpu(|gpu| {
        write_halves(gpu, Stream::LEGACY, gpu.memory(64).address() + 2);
        assert_eq!(outcome(Stream::LEGACY), CUDA_ERROR_MISALIGNED_ADDRESS);
        expect_violation("misaligned");
    });
}

#[test]
fn another_devices_memory_needs_peer_access() {
    on_gpu(|first| {
        let memory = first.memory(32).address();
        let second = Gpu::new(1);
        // SAFETY: the context is live.
        ok(unsafe { sys::cuCtxEnablePeerAccess(first.context, 0) });
        write_halves(&second, Stream::LEGACY, memory);
        assert_eq!(outcome(Stream::LEGACY), CUDA_SUCCESS);

        let memory = second.memory(32).address();
        first.enter();
        write_halves(first, Stream::LEGACY, memory);
        assert_eq!(outcome(Stream::LEGACY), CUDA_ERROR_ILLEGAL_ADDRESS);
        expect_violation("has no access");
    });
}

#[test]
fn ptx_that_cannot_be_run_fails_to_load_and_says_why() {
    on_gpu(|gpu| {
        for (body, words) in [
            ("bar.sync 0;", "line 5 of the PTX: the stand-in does not"),
            ("ld.shared.u32 %i, [%to];", "form of `ld.shared.u32`"),
            (".shared .u32 x;", "does not simulate `.shared`"),
            ("mov.u32 %j, 0;", "`%j` is not a declared register"),
            ("add.u32 %i, 1;", "takes 3 operands"),
            ("bra AWAY;", "the label `AWAY` is missing"),
            ("// \u{d7}", "must be ASCII"),
        ] {
            assert_eq!(gpu.kernel(&ptx(body)).err(), Some(CUDA_ERROR_INVALID_PTX));
            expect_violation(words);
        }
        let too_new = gpu.kernel(&ptx("ret;").replace("7.0", "9.9"));
        assert_eq!(too_new.err(), Some(CUDA_ERROR_UNSUPPORTED_PTX_VERSION));
    });
}

#[test]
fn waiting_at_a_gate_does_not_burn_a_core() {
    use rustix::time::{ClockId, clock_gettime};
    on_gpu(|gpu| {
        let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
        let (limit, before) = (Duration::from_millis(500), cpu_time());
        let gate = gpu.gate_for(Stream::LEGACY, limit);
        Stream::LEGACY.synchronize();
        assert!(gate.expired());
        assert!(cpu_time() - before < limit / 4);
    });
}
