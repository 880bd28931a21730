//! The set-up shapes the simulated machine.

use std::os::unix::fs::MetadataExt;
use std::{fs, thread};

use cudarc::driver::sys::{self, CUresult::*};
use cudarc::driver::{CudaContext, DriverError, result};
use rpc_cuda_sim::rig::{Gpu, out};
use rpc_cuda_sim::{Fault, POISON, Peers, Setup, Sim, probe, with_stand_in};

use crate::{devices, on_gpu};

fn allocate(len: usize) -> sys::CUresult {
    // SAFETY: the result goes to a local.
    unsafe { sys::cuMemAlloc_v2(&mut 0, len) }
}

#[test]
fn ordinals_follow_the_visible_list_and_peers_do_not() {
    let setup = Setup {
        visible: Some(vec![3, 0, 2]),
        peers: Peers::Pairs(vec![(2, 3)]),
        version: 12040,
        ..devices(4)
    };
    with_stand_in(setup, || {
        assert_eq!(CudaContext::device_count(), Ok(3));
        let name = CudaContext::new(0).unwrap().name().unwrap();
        assert_eq!(name, "Simulated GPU 3");
        let index = |ordinal| result::device::get_uuid(ordinal).unwrap().bytes[15];
        assert_eq!([0, 1, 2].map(index), [3, 0, 2]);
        // SAFETY: the calls write integers.
        unsafe {
            let peers = [1, 2].map(|to| out(|p| sys::cuDeviceCanAccessPeer(p, 0, to)));
            assert_eq!(peers, [0, 1]);
            assert_eq!(out(|p| sys::cuDriverGetVersion(p)), 12040);
        }
        assert_eq!(probe::report().contexts_ever, [0].into());
    });
}

#[test]
fn a_host_without_devices_fails_to_initialize() {
    with_stand_in(devices(0), || {
        assert_eq!(result::init(), Err(DriverError(CUDA_ERROR_NO_DEVICE)));
        assert_eq!(allocate(1), CUDA_ERROR_NOT_INITIALIZED);
    });
}

#[test]
fn a_missing_symbol_cannot_be_resolved() {
    let setup = Setup {
        missing_symbols: vec!["cuDeviceGet".into(), "cuIpcOpenMemHandle_v2".into()],
        ..Setup::default()
    };
    with_stand_in(setup, || {
        // SAFETY: the symbols are not called.
        let has = |name: &str| unsafe { sys::culib().get::<*const ()>(name) }.is_ok();
        assert!(!has("cuDeviceGet") && !has("cuIpcOpenMemHandle_v2"));
        assert_eq!(CudaContext::device_count(), Ok(1));
    });
}

#[test]
fn memory_runs_out_per_device_and_comes_back() {
    let setup = Setup {
        memory: 1000,
        ..devices(2)
    };
    with_stand_in(setup, || {
        let gpu = Gpu::new(0);
        let most = gpu.memory(900);
        assert_eq!(allocate(101), CUDA_ERROR_OUT_OF_MEMORY);
        Gpu::new(1).memory(1000);
        gpu.enter();
        most.free();
        assert_eq!(allocate(1000), CUDA_SUCCESS);
    });
}

#[test]
fn gigabytes_are_poisoned_without_being_touched() {
    on_gpu(|gpu| {
        let stream = gpu.stream();
        for memory in [gpu.memory(6 << 30), stream.pool_memory(6 << 30)] {
            stream.fill(memory.part(5 << 30, 2), 7);
            assert_eq!(stream.read(memory.part(5 << 30, 3)), [7, 7, POISON]);
            assert_eq!(stream.read(memory.part(1 << 30, 2)), [POISON; 2]);
        }
        let files = fs::read_dir(Sim::from_env().unwrap().folder()).unwrap();
        let blocks = files.map(|file| file.unwrap().metadata().unwrap().blocks());
        assert!(blocks.sum::<u64>() * 512 < 64 << 20);
    });
}

#[test]
fn a_fault_hits_the_calls_that_it_names() {
    let setup = Setup {
        faults: vec![Fault::once("cuMemAlloc_v2", 2).after(1)],
        ..Setup::default()
    };
    with_stand_in(setup, || {
        Gpu::new(0);
        let expected = [CUDA_SUCCESS, CUDA_ERROR_OUT_OF_MEMORY, CUDA_SUCCESS];
        assert_eq!([1; 3].map(allocate), expected);
        probe::inject(Fault::always("cuMemAlloc_v2", 999));
        assert_eq!([1; 2].map(allocate), [CUDA_ERROR_UNKNOWN; 2]);
        probe::clear_faults();
        assert_eq!(allocate(1), CUDA_SUCCESS);
        assert_eq!(probe::report().calls("cuMemAlloc_v2"), 6);
    });
}

#[test]
fn a_permanent_error_ends_waits_and_drops_work() {
    on_gpu(|gpu| {
        let (stream, pinned, event) = (gpu.stream(), gpu.pinned(4), gpu.event());
        let gate = gpu.gate(stream);
        stream.fill(pinned.mapped(), 7);
        stream.record(event);
        thread::spawn(|| {
            while probe::report().calls("cuStreamSynchronize") == 0 {
                thread::yield_now();
            }
            probe::break_devices(CUDA_ERROR_ECC_UNCORRECTABLE as u32);
        });
        // SAFETY: the handles are live.
        let results = unsafe {
            let waited = sys::cuStreamSynchronize(stream.raw());
            [waited, sys::cuEventQuery(event.raw()), allocate(1)]
        };
        assert_eq!(results, [CUDA_ERROR_ECC_UNCORRECTABLE; 3]);
        assert!(!gate.expired());
        assert_eq!(pinned.read(), [0; 4]);
    });
}
