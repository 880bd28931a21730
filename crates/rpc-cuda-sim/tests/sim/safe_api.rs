//! cudarc's safe types work on the stand-in.

use cudarc::driver::CudaContext;
use rpc_cuda_sim::{CopyKind, Gates, Setup, probe, with_stand_in};

#[test]
fn slices_travel_between_streams_and_devices() {
    let setup = Setup {
        devices: 3,
        ..Setup::default()
    };
    with_stand_in(setup, || {
        assert_eq!(probe::loaded(), probe::Loaded::Nothing);
        let [first, last] = [0, 2].map(|ordinal| CudaContext::new(ordinal).unwrap());
        assert_eq!(probe::loaded(), probe::Loaded::StandIn);
        let [a, b, c] = [&first, &first, &last].map(|context| context.new_stream().unwrap());

        let numbers: Vec<u32> = (0..100_000).collect();
        let on_a = a.clone_htod(&numbers).unwrap();
        let on_b = b.clone_dtod(&on_a).unwrap();
        b.synchronize().unwrap();
        let on_c = c.clone_dtod(&on_b).unwrap();
        assert_eq!(c.clone_dtoh(&on_c).unwrap(), numbers);

        let report = probe::report();
        assert_eq!(report.contexts, [0, 2].into());
        assert_eq!(report.calls("cuMemAllocAsync"), 3);
        assert_eq!(report.copies(CopyKind::WithinDevice).count, 1);
        assert_eq!(report.copies(CopyKind::BetweenDevices).bytes, 400_000);
        drop((on_a, on_b, on_c, a, b, c, first, last));
        let report = probe::report();
        assert_eq!((report.device_bytes, report.contexts.len()), (0, 0));
    });
}

#[test]
fn a_gate_holds_only_its_own_stream() {
    with_stand_in(Setup::default(), || {
        let context = CudaContext::new(0).unwrap();
        let gates = Gates::new().unwrap();
        let [held, free] = [(); 2].map(|()| context.new_stream().unwrap());
        // SAFETY: the stream is live.
        let gate = unsafe { gates.shut(held.cu_stream()) }.unwrap();
        let passed = held.record_event(None).unwrap();
        let zeros = free.alloc_zeros::<u8>(3).unwrap();
        assert_eq!(free.clone_dtoh(&zeros).unwrap(), [0; 3]);
        assert!((0..10).all(|_| !passed.is_complete()));
        gate.open();
        passed.synchronize().unwrap();
    });
}
