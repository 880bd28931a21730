//! Workers whose driver is missing, refuses IPC or shows other GPUs, and those that need none.

use std::env;

use rpc_core::{Device, function};
use rpc_cuda_sim::probe::{self, Loaded};
use rpc_cuda_sim::{Fault, Setup, Sim};
use rpc_testkit::{MIB, Worker};

use super::counts::driver_report;
use super::functions::{exchange, inspect};
use super::joining::{assert_all_refuse, callee, caller};
use super::tensors::{LEN, filled};
use super::{DRIVER, Needs, Rig, SERVER, Scope, THIRD, few_processes, once, takes_ipc};
use crate::matrix::{Link, Map, Path};

scenarios! {
    a_worker_with_no_driver_fails_the_group_and_says_why: Scope::ALONE.only(once).needing(Needs::NoDriver),
    a_worker_that_sees_no_gpu_fails_the_group_and_says_why: Scope::ALONE.only(once).needing(Needs::Cuda),
    an_unusable_driver_fails_the_group_and_says_why: Scope::ALONE.only(once).needing(Needs::StandIn),
    a_worker_without_devices_never_loads_the_driver: Scope::ALONE.only(once).needing(Needs::Cuda),
    only_the_devices_in_use_get_a_context_and_before_any_call: Scope::ALONE
        .only(|cell| cell.devices == 2 && cell.map == Map::Identity)
        .needing(Needs::StandIn),
    refused_ipc_falls_back_to_staging_with_the_reason: Scope::ALONE
        .only(|cell| few_processes(cell) && takes_ipc(cell))
        .needing(Needs::StandIn),
    gpus_are_matched_whatever_each_process_calls_them: Scope::ALONE
        .only(|cell| cell.devices == 2 && cell.map == Map::Identity && cell.link == Link::Shm)
        .needing(Needs::Cuda),
}

const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";

/// `worker`, with its own variant of the stand-in.
pub(super) fn on_stand_in(worker: Worker, change: impl FnOnce(&mut Setup)) -> Worker {
    let mut setup = Setup::from_env().unwrap();
    change(&mut setup);
    let variables = Sim::from_env().expect("the stand-in").env(&setup);
    (variables.into_iter()).fold(worker, |worker, (name, value)| {
        worker.set(&name, value.display())
    })
}

async fn assert_unusable(worker: Worker, words: &[&str]) {
    assert_all_refuse([caller("cpu=b/cuda:0"), worker], "b", words).await;
}

async fn a_worker_with_no_driver_fails_the_group_and_says_why(_: &Rig) {
    assert_unusable(callee().unset("LD_LIBRARY_PATH"), &["libcuda"]).await;
}

async fn a_worker_that_sees_no_gpu_fails_the_group_and_says_why(_: &Rig) {
    assert_unusable(callee().set(VISIBLE, ""), &["NO_DEVICE"]).await;
}

async fn an_unusable_driver_fails_the_group_and_says_why(_: &Rig) {
    let lacking = on_stand_in(callee(), |it| {
        it.missing_symbols = vec!["cuEventRecord".into()]
    });
    assert_unusable(lacking, &["cuEventRecord"]).await;
    let failing = on_stand_in(callee(), |it| {
        it.faults = vec![Fault::always("cuInit", 999)]
    });
    assert_unusable(failing, &["cuInit"]).await;
    assert_unusable(on_stand_in(callee(), |it| it.version = 11080), &["11.8"]).await;
}

#[function]
fn has_loaded_a_driver() -> bool {
    probe::loaded() != Loaded::Nothing
}

async fn a_worker_without_devices_never_loads_the_driver(rig: &Rig) {
    let (cpu, device) = (Device::CPU, rig.device());
    let builder = rig.builder().workers([SERVER, THIRD]);
    let group = rig
        .start(builder.driver(|it| it.device_map(SERVER, [(cpu, device)])))
        .await;
    exchange(&group, cpu, MIB, 0).await;
    assert_eq!(
        group.call(SERVER, inspect(filled(cpu, 1))).await.unwrap(),
        (device, 1)
    );
    assert_eq!(
        group.call(THIRD, inspect(filled(cpu, 1))).await.unwrap(),
        (cpu, 1)
    );
    for (worker, loaded) in [(DRIVER, false), (SERVER, true), (THIRD, false)] {
        assert_eq!(
            group.call(worker, has_loaded_a_driver()).await.unwrap(),
            loaded,
            "{worker}"
        );
    }
}

async fn only_the_devices_in_use_get_a_context_and_before_any_call(rig: &Rig) {
    let second = rig.cell.device(1);
    let builder = rig
        .builder()
        .device_maps(&format!("{second}={SERVER}/{second}"));
    let group = builder.workers([SERVER]).start().await;
    assert_eq!(probe::report().contexts, [1].into());
    assert_eq!(
        group.call(SERVER, driver_report()).await.unwrap().contexts,
        [1].into()
    );
    exchange(&group, second, MIB, 0).await;
    rig.assert_paths(&group, SERVER);
    for worker in [DRIVER, SERVER] {
        assert_eq!(
            group
                .call(worker, driver_report())
                .await
                .unwrap()
                .contexts_ever,
            [1].into()
        );
    }
}

async fn refused_ipc_falls_back_to_staging_with_the_reason(rig: &Rig) {
    // The server can then neither export for the arguments nor open for the results.
    let group = rig
        .pair(on_stand_in(Worker::named(SERVER), |it| {
            it.refuse_ipc = true
        }))
        .await;
    for (source, len) in itertools::iproduct!(rig.sources(), [LEN, MIB, LEN]) {
        exchange(&group, source, len, 0).await;
    }
    let paths = group.link(SERVER).unwrap().devices;
    assert_eq!(paths.len(), rig.sources().len());
    for used in paths {
        assert_eq!(used.path, Path::Staged.name());
        assert!(
            used.reason
                .as_ref()
                .is_some_and(|why| why.contains("cuIpc")),
            "{used:?}"
        );
    }
    rig.assert_all_is_released(&group).await;
}

async fn gpus_are_matched_whatever_each_process_calls_them(rig: &Rig) {
    let ours = env::var(VISIBLE).unwrap_or_else(|_| "0,1".to_owned());
    let ours: Vec<_> = ours.split(',').collect();
    let first = rig.device();
    // The server's first GPU is our second. It sees our first too, or not at all.
    for theirs in [format!("{},{}", ours[1], ours[0]), ours[1].to_owned()] {
        for source in rig.sources() {
            let builder = rig
                .builder()
                .worker(Worker::named(SERVER).set(VISIBLE, &theirs));
            let group = rig
                .start(builder.driver(|it| it.device_map(SERVER, [(source, first)])))
                .await;
            exchange(&group, source, MIB, 0).await;
            let used = group.link(SERVER).unwrap().devices.remove(0);
            let expected = rig.cell.path(rig.cell.link, source, rig.cell.device(1));
            assert_eq!(used.path, expected.name(), "with {theirs}: {used:?}");
        }
    }
}
