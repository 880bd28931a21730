//! Loading the driver, or failing to, and the contexts that it is used in.

use std::os::unix::fs::symlink;
use std::{env, fs, ptr};

use rpc_core::device::DeviceError;
use rpc_core::{DType, Device, Tensor, Transport};
use rpc_cuda::cudarc::driver::{CudaContext, sys};
use rpc_cuda::{CudaTensor, Stream, cuda, device_count, memory_stats};
use rpc_cuda_sim::probe::{self, Loaded};
use rpc_cuda_sim::{Fault, Setup, with_stand_in};
use rpc_testkit::{Group, Usage, fork, pair, pattern, scenario, settled, until_blocking};

use crate::rig::*;

fn assert_unavailable(setup: Setup, reason: &str) {
    with_stand_in(setup, || {
        let error = device_count().unwrap_err();
        assert!(
            matches!(&error, DeviceError::Unavailable(why) if why.contains(reason)),
            "{error}"
        );
        assert_eq!(Stream::current(GPU).unwrap_err(), error);
        assert_eq!(
            Tensor::scalar(1u8).to_device(GPU).unwrap_err(),
            error.into()
        );
    });
}

#[test]
fn with_the_machines_own_driver_or_none_it_says_which() {
    match device_count() {
        Ok(count) => assert!(count > 0 && probe::loaded() == Loaded::Real),
        Err(error) if probe::loaded() == Loaded::Nothing => {
            assert!(
                error.to_string().contains("libcuda.so.1: cannot open"),
                "{error}"
            );
            assert_eq!(
                Tensor::cuda_zeros(DType::U8, &[1], GPU).unwrap_err(),
                error.into()
            );
        }
        Err(error) => assert!(matches!(error, DeviceError::Unavailable(_)), "{error}"),
    }
}

#[test]
fn a_stub_under_the_name_for_linking_does_not_hide_the_driver() {
    on_one_gpu(|| {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let no_driver = maps.split_whitespace().find(|it| it.contains("/libc.so"));
        let folders = env::var_os("LD_LIBRARY_PATH").unwrap();
        let stub = env::split_paths(&folders)
            .next()
            .unwrap()
            .join("libcuda.so");
        fs::remove_file(&stub).unwrap();
        symlink(no_driver.unwrap(), stub).unwrap();
        assert_eq!(device_count(), Ok(1));
    });
}

#[test]
fn a_missing_symbol_is_named() {
    let missing_symbols = vec!["cuIpcCloseMemHandle".to_owned()];
    assert_unavailable(
        Setup {
            missing_symbols,
            ..gpus(1)
        },
        "lacks cuIpcCloseMemHandle",
    );
}

#[test]
fn an_old_driver_is_refused() {
    assert_unavailable(
        Setup {
            version: 11080,
            ..gpus(1)
        },
        "CUDA 11.8",
    );
}

#[test]
fn a_host_with_no_visible_gpu_says_so() {
    assert_unavailable(
        Setup {
            visible: Some(Vec::new()),
            ..gpus(1)
        },
        "CUDA_VISIBLE_DEVICES",
    );
}

#[test]
fn a_result_that_no_binding_knows_is_reported() {
    let faults = vec![Fault::always("cuInit", 4242)];
    assert_unavailable(Setup { faults, ..gpus(1) }, "cuInit failed with error 4242");
}

#[test]
fn a_failure_with_a_known_remedy_names_it() {
    on_one_gpu(|| {
        let stream = Stream::new(GPU).unwrap();
        for (code, remedy) in [(3, "forked"), (46, "compute mode"), (226, "restart")] {
            probe::inject(Fault::once("cuStreamSynchronize", code));
            let error = stream.synchronize().unwrap_err().to_string();
            assert!(error.contains(remedy), "{error}");
        }
    });
}

#[test]
fn a_driver_for_cuda_12_serves() {
    let missing_symbols = vec!["cuEventElapsedTime_v2".to_owned()];
    with_stand_in(
        Setup {
            version: 12000,
            missing_symbols,
            ..gpus(1)
        },
        || {
            assert!(is_patterned(&patterned(1000, 0).copy().unwrap(), 1000, 0));
        },
    );
}

#[test]
fn an_agent_without_gpus_never_loads_the_driver() {
    on_one_gpu(|| {
        scenario(async {
            round_trip(&pair(Transport::Local).await, Tensor::scalar(1u8)).await;
            assert_eq!(probe::loaded(), Loaded::Nothing);
        });
    });
}

#[test]
fn a_device_that_is_not_there_is_refused() {
    with_stand_in(gpus(2), || {
        let (device, count) = (cuda(2), 2);
        assert_eq!(
            Stream::new(device).unwrap_err(),
            DeviceError::NoSuchDevice { device, count }
        );
        let error = Tensor::cuda_zeros(DType::U8, &[1], Device::CPU).unwrap_err();
        assert_eq!(error.to_string(), "cpu is not a CUDA device");
    });
}

#[test]
fn only_a_device_in_use_gets_a_context_and_the_threads_own_is_kept() {
    with_stand_in(gpus(3), || {
        let theirs = CudaContext::new(2).unwrap();
        let x = pattern::tensor(100, 0).to_device(cuda(1)).unwrap();
        assert!(is_patterned(&x, 100, 0));
        assert_eq!(memory_stats(cuda(0)), Ok(Default::default()));
        let panicked = std::panic::catch_unwind(|| {
            Stream::current(cuda(1))
                .unwrap()
                .with_context(|| panic!("on purpose"))
        });
        assert!(panicked.is_err());
        let mut current = ptr::null_mut();
        // SAFETY: the result goes to a local.
        unsafe { sys::cuCtxGetCurrent(&mut current) }
            .result()
            .unwrap();
        assert_eq!(current, theirs.cu_ctx());
        assert_eq!(probe::report().contexts_ever, [1, 2].into());
    });
}

#[test]
fn a_forked_child_may_drop_tensors_and_is_refused_the_gpu() {
    on_one_gpu(|| {
        let (mut x, stream) = (patterned(100, 0), Stream::new(GPU).unwrap());
        let gate = shut(&stream);
        fill(&mut x, 7, &stream);
        let mut held = Some((x, stream));
        let child = fork(|| {
            let error = held.as_ref().unwrap().0.to_device(Device::CPU).unwrap_err();
            assert!(error.to_string().contains("forked"), "{error}");
            held = None;
        });
        child.join();
        gate.open();
        assert!(is_all(&held.unwrap().0, 7));
    });
}

#[test]
fn a_permanent_error_ends_every_wait_and_frees_what_waited() {
    on_one_gpu(|| {
        let (mut x, stream) = (zeros(100), Stream::new(GPU).unwrap());
        let _gate = shut(&stream);
        fill(&mut x, 1, &stream);
        let done = stream.done();
        drop(x);
        probe::break_devices(700);
        let runtime = tokio::runtime::Builder::new_current_thread().build();
        let error = runtime.unwrap().block_on(done).unwrap_err().to_string();
        assert!(
            error.contains("ILLEGAL_ADDRESS") && error.contains("restart"),
            "{error}"
        );
        until_blocking("the block to be let go", || stats().in_use == 0);
    });
}

#[test]
fn a_failed_record_or_copy_costs_only_its_own_work() {
    on_one_gpu(|| {
        let x = patterned(1000, 0);
        for call in ["cuEventRecord", "cuMemcpyAsync"] {
            probe::inject(Fault::once(call, 1));
            assert!(x.copy().unwrap_err().to_string().contains(call));
            assert!(is_all(&zeros(1000), 0) && is_patterned(&x, 1000, 0));
        }
    });
}

#[test]
fn an_idle_worker_asks_the_driver_nothing_and_uses_no_cpu() {
    on_one_gpu(|| {
        scenario(async {
            let group = Group::on(Transport::Local).device_maps("cuda:0=server/cuda:0");
            let group = group.workers(["server"]).linked().await;
            assert!(is_patterned(
                &round_trip(&group, patterned(9, 0)).await,
                9,
                0
            ));
            let (report, _) = settled(|| (probe::report(), Usage::own().threads())).await;
            let before = Usage::own().cpu_time();
            settled(|| ()).await;
            assert!((Usage::own().cpu_time() - before).as_millis() < 100);
            assert_eq!(probe::report(), report);
        });
    });
}
