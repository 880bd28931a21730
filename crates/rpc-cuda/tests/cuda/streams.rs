//! Current streams, and the order that guards keep between streams.

use std::pin::pin;
use std::task::{Context, Waker};
use std::thread;

use rpc_core::Tensor;
use rpc_cuda::cudarc::driver::CudaContext;
use rpc_cuda::{CudaTensor, Stream, cuda};
use rpc_cuda_sim::with_stand_in;

use crate::rig::*;

fn two_streams() -> [Stream; 2] {
    [(); 2].map(|()| Stream::new(GPU).unwrap())
}

#[test]
fn guards_nest_per_device_and_thread_and_end_in_any_order() {
    with_stand_in(gpus(2), || {
        let current = |index| Stream::current(cuda(index)).unwrap().raw();
        let ([a, b], other) = (two_streams(), Stream::new(cuda(1)).unwrap());
        assert!(current(0).is_null());
        let (in_a, in_other, in_b) = (a.enter(), other.enter(), b.enter());
        assert_eq!((current(0), current(1)), (b.raw(), other.raw()));
        assert!(thread::spawn(move || current(0).is_null()).join().unwrap());
        drop(in_a);
        assert_eq!(current(0), b.raw());
        drop(in_b);
        assert!(current(0).is_null() && current(1) == other.raw());
        drop(in_other);
        assert!(current(1).is_null());
    });
}

#[test]
fn a_reader_follows_the_writer() {
    on_one_gpu(|| {
        let ([writer, reader], mut x) = (two_streams(), zeros(100));
        let gate = shut(&writer);
        fill(&mut x, 1, &writer);
        let y = copy_on(&x, &reader);
        assert!(!reader.is_done().unwrap());
        gate.open();
        assert!(is_all(&y, 1));
    });
}

#[test]
fn a_write_in_place_follows_earlier_readers() {
    on_one_gpu(|| {
        let ([reader, writer], mut x) = (two_streams(), patterned(100, 0));
        let (gate, before) = (shut(&reader), address(&x));
        let y = copy_on(&x, &reader);
        fill(&mut x, 2, &writer);
        assert!(address(&x) == before && !writer.is_done().unwrap());
        gate.open();
        assert!(is_all(&x, 2) && is_patterned(&y, 100, 0));
    });
}

#[test]
fn a_write_to_a_shared_or_strided_tensor_copies_it_first() {
    on_one_gpu(|| {
        let (stream, x) = (Stream::new(GPU).unwrap(), patterned(100, 0));
        let mut shared = x.clone();
        fill(&mut shared, 3, &stream);
        assert!(is_all(&shared, 3) && is_patterned(&x, 100, 0));
        let mut repeated = zeros(1).expand(&[5000]).unwrap();
        fill(&mut repeated, 4, &stream);
        assert!(repeated.is_contiguous() && is_all(&repeated, 4));
    });
}

#[test]
fn a_guard_points_at_the_first_element_of_a_view() {
    on_one_gpu(|| {
        let x = Tensor::from_vec(vec![0f32; 10], &[10]).unwrap();
        let x = x.to_device(GPU).unwrap();
        assert_eq!(address(&x.narrow(0, 3, 2).unwrap()), address(&x) + 12);
        assert_eq!(address(&zeros(0)), 0);
    });
}

#[test]
fn waiting_for_a_stream_covers_only_its_work_so_far() {
    on_one_gpu(|| {
        let [first, second] = two_streams();
        let gate = shut(&first);
        second.wait_for(&first).unwrap();
        let mut done = pin!(first.done());
        let _later = shut(&first);
        let mut cx = Context::from_waker(Waker::noop());
        assert!(!second.is_done().unwrap() && done.as_mut().poll(&mut cx).is_pending());
        gate.open();
        second.synchronize().unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().build();
        runtime.unwrap().block_on(done).unwrap();
        assert!(!first.is_done().unwrap());
    });
}

#[test]
fn held_copies_stall_no_other() {
    on_one_gpu(|| {
        let (held, mut x) = (Stream::new(GPU).unwrap(), zeros(100));
        let gate = shut(&held);
        fill(&mut x, 5, &held);
        let copies: Vec<_> = (0..40).map(|_| x.copy().unwrap()).collect();
        assert!(is_patterned(&patterned(100, 0).copy().unwrap(), 100, 0));
        assert!(!gate.expired());
        gate.open();
        assert!(copies.iter().all(|copy| is_all(copy, 5)));
    });
}

#[test]
fn a_stream_that_cannot_serve_is_refused() {
    with_stand_in(gpus(2), || {
        let other = Stream::new(cuda(1)).unwrap();
        let mixed = zeros(1).read_on(&other).err().unwrap().to_string();
        assert!(
            mixed.contains("on cuda:0, but the stream is on cuda:1"),
            "{mixed}"
        );
        assert!(Tensor::scalar(1u8).write_on(&other).is_err());
        // SAFETY: the stream outlives both results.
        let borrowed = [0, 1].map(|index| unsafe { Stream::from_raw(cuda(index), other.raw()) });
        assert!(matches!(borrowed, [Err(_), Ok(_)]));
        let per_thread = CudaContext::new(0).unwrap().per_thread_stream();
        let refused = Stream::from_cudarc(per_thread).unwrap_err().to_string();
        assert!(refused.contains("per-thread"), "{refused}");
    });
}
