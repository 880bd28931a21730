//! Strided copies on the GPU, against the same on the CPU.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rpc_core::{DType, Device, Storage, Tensor, Transport};
use rpc_cuda_sim::{Fault, Setup, probe, with_stand_in};
use rpc_testkit::{Group, pattern, scenario};

use crate::rig::*;

const LEN: usize = 64 << 10;
const DTYPES: [DType; 4] = [DType::U8, DType::I16, DType::F32, DType::F64];

fn storages() -> [Storage; 2] {
    let words = Tensor::from_bytes(&pattern::bytes(LEN, 0), DType::U8, &[LEN]).unwrap();
    [Device::CPU, GPU].map(|device| words.to_device(device).unwrap().storage().clone())
}

fn bytes(x: &Tensor) -> Vec<u8> {
    let host = x.to_device(Device::CPU).unwrap().contiguous().unwrap();
    host.as_bytes().unwrap().to_vec()
}

#[test]
fn any_view_is_compacted_as_on_the_cpu() {
    on_one_gpu(|| {
        let storages = storages();
        let config = Config {
            cases: 300,
            rng_seed: RngSeed::Fixed(3),
            failure_persistence: None,
            ..Config::default()
        };
        let stride = prop_oneof![Just(1usize), 0..40usize, (0..8usize).prop_map(|n| n * 16)];
        let axes = prop::collection::vec((prop_oneof![0..6usize, Just(8)], stride), 0..5);
        let views = (0..DTYPES.len(), axes, prop_oneof![Just(0usize), 0..33usize]);
        let outcome = TestRunner::new(config).run(&views, |(dtype, axes, offset)| {
            let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
            let [expected, found] = storages.clone().map(|storage| {
                let view = Tensor::from_storage(storage, DTYPES[dtype], &shape, &strides, offset);
                bytes(&view.unwrap().copy().unwrap())
            });
            prop_assert_eq!(expected, found);
            Ok(())
        });
        outcome.unwrap();
        assert!(probe::report().calls("cuLaunchKernel") > 100);
    });
}

#[test]
fn a_contiguous_view_needs_no_kernel() {
    on_one_gpu(|| {
        let part = patterned(1000, 0).narrow(0, 7, 500).unwrap();
        assert!(is_patterned(&part.copy().unwrap(), 500, 7));
        assert_eq!(probe::report().calls("cuLaunchKernel"), 0);
    });
}

#[test]
fn views_of_one_storage_travel_with_zeros_in_their_gaps() {
    on_one_gpu(|| {
        scenario(async {
            let group = Group::on(Transport::Local).device_maps("cuda:0=server/cuda:0");
            let group = group.workers(["server"]).linked().await;
            let mut arrived = Vec::new();
            for storage in storages() {
                let x = Tensor::from_storage(storage, DType::I16, &[40, 50], &[50, 1], 3).unwrap();
                let views = [x.select(0, 4), x.select(1, 9), x.step(0, 7)].map(Result::unwrap);
                let back = group.call("server", echo(views.into())).await.unwrap();
                let storage = back[0].storage().clone();
                let len = storage.len();
                let all = Tensor::filling(storage, DType::U8, &[len]).unwrap();
                arrived.push((bytes(&all), back.iter().map(bytes).collect::<Vec<_>>()));
            }
            assert!(arrived[0] == arrived[1] && arrived[0].0.contains(&0));
        });
    });
}

#[test]
fn a_device_that_was_too_full_for_the_kernel_gets_it_later() {
    let faults = vec![Fault::always("cuModuleLoadData", OUT_OF_MEMORY)];
    with_stand_in(Setup { faults, ..gpus(1) }, || {
        let [expected, view] = [pattern::tensor(100, 0), patterned(100, 0)];
        let [expected, view] = [expected, view].map(|x| x.step(0, 3).unwrap());
        let error = view.copy().unwrap_err().to_string();
        assert!(error.contains("OUT_OF_MEMORY"), "{error}");
        probe::clear_faults();
        assert_eq!(bytes(&view.copy().unwrap()), bytes(&expected));
    });
}
