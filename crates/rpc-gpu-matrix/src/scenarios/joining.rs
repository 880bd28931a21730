//! Wrong maps and device lists fail the join of every worker, and say whose they are.

use std::time::Duration;

use futures::future::join_all;
use rpc_testkit::{Process, Worker, reserve_port, within};

use super::{Rig, Scope, once};
use crate::backend::backend;

scenarios! {
    an_index_beyond_its_workers_devices_fails_the_group: Scope::ALONE.only(once),
    a_map_that_is_not_one_to_one_or_names_a_stranger_fails_the_group: Scope::ALONE.only(once),
    a_device_list_that_is_wrong_or_too_short_fails_the_group: Scope::ALONE.only(once),
    a_kind_without_a_plug_in_fails_the_group: Scope::ALONE.only(once),
    a_negative_index_fails_its_worker_at_once: Scope::ALONE.only(once),
}

pub(super) const MAPS: &str = "TENSOR_RPC_DEVICE_MAPS";
const LIST: &str = "TENSOR_RPC_DEVICES";

/// The worker "a", which calls "b" by `maps`.
pub(super) fn caller(maps: impl ToString) -> Worker {
    Worker::named("a").set(MAPS, maps)
}

pub(super) fn callee() -> Worker {
    Worker::named("b")
}

/// Panics unless all of `workers` fail to join, blaming the devices of `culprit` in these words.
pub(super) async fn assert_all_refuse(workers: [Worker; 2], culprit: &str, words: &[&str]) {
    let master = reserve_port();
    let spawn = |(worker, rank): (Worker, _)| worker.ranked(rank, 2, master).spawn();
    let processes: Vec<_> = workers.into_iter().zip(0..).map(spawn).collect();
    let outcomes = join_all(processes.iter().map(Process::joined));
    for outcome in within(Duration::from_secs(30), "the joins to fail", outcomes).await {
        let failure = outcome.unwrap_err();
        failure.assert_names("Devices", words);
        failure.assert_names("Devices", &[&format!("the devices of {culprit:?}")]);
    }
}

async fn an_index_beyond_its_workers_devices_fails_the_group(rig: &Rig) {
    let (first, beyond) = (rig.device(), rig.cell.device(backend().device_count()));
    let words = [&*format!("there is no {beyond}")];
    assert_all_refuse(
        [caller(format!("{beyond}=b/{first}")), callee()],
        "a",
        &words,
    )
    .await;
    assert_all_refuse(
        [caller(format!("{first}=b/{beyond}")), callee()],
        "b",
        &words,
    )
    .await;
    assert_all_refuse([caller(""), callee().set(LIST, beyond)], "b", &words).await;
}

async fn a_map_that_is_not_one_to_one_or_names_a_stranger_fails_the_group(rig: &Rig) {
    let device = rig.device();
    for (maps, words) in [
        (format!("{device}=c/{device}"), "\"c\" names no worker"),
        (
            format!("{device}=b/{device}, cpu=b/{device}"),
            "are mapped to",
        ),
        (
            format!("{device}=b/{device}, {device}=b/cpu"),
            "is mapped to both",
        ),
    ] {
        assert_all_refuse([caller(maps), callee()], "a", &[words]).await;
    }
}

async fn a_device_list_that_is_wrong_or_too_short_fails_the_group(rig: &Rig) {
    let (first, second) = (rig.device(), rig.cell.device(1));
    let (maps, lacks) = (format!("{first}=b/{first}"), format!("lacks {first}"));
    assert_all_refuse([caller(&maps).set(LIST, second), callee()], "a", &[&lacks]).await;
    for (list, words) in [
        (second.to_string(), &*lacks),
        (format!("{first}, {first}"), "twice"),
        (format!("{first}, cpu"), "the cpu"),
    ] {
        assert_all_refuse([caller(&maps), callee().set(LIST, list)], "b", &[words]).await;
    }
}

async fn a_kind_without_a_plug_in_fails_the_group(_: &Rig) {
    assert_all_refuse(
        [caller("npu:0=b/cpu"), callee()],
        "a",
        &["no plug-in", "npu"],
    )
    .await;
    assert_all_refuse(
        [caller("cpu=b/npu:0"), callee()],
        "b",
        &["no plug-in", "npu"],
    )
    .await;
}

async fn a_negative_index_fails_its_worker_at_once(rig: &Rig) {
    let negative = format!("{}:-1", rig.device().kind());
    let worker = caller(format!("cpu=b/{negative}")).ranked(0, 2, reserve_port());
    let failure = worker.spawn().joined().await.unwrap_err();
    failure.assert_names("Setting", &[MAPS, &negative]);
}
