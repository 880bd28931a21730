//! Dead peers, cut links and broken devices fail calls in bounded time, and spoil no tensor.

use std::time::Duration;

use rpc_core::{CallErrorKind, function};
use rpc_testkit::{MIB, Worker, fails, settled, until, within};

use super::functions::{
    assert_recovers, echo, exchange, give_back, keep, linger, make_behind, read,
};
use super::gates::RemoteGate;
use super::lifetimes::churn;
use super::tensors::{LEN, filled, is_patterned, patterned, value};
use super::{
    DRIVER, Needs, Rig, SERVER, Scope, THIRD, few_over_tcp, few_processes, simplest, takes_ipc,
};
use crate::backend::{backend, side};
use crate::matrix::Link;

scenarios! {
    a_killed_peer_fails_held_calls_and_its_tensors_live_on: Scope::ALONE.only(few_processes),
    received_tensors_outlive_the_group: Scope::ALONE.only(|cell| simplest(cell) || few_processes(cell)),
    a_cut_link_spoils_neither_kept_nor_later_tensors: Scope::ALONE.only(few_over_tcp),
    memory_that_a_cut_off_peer_has_open_is_not_freed: Scope::ALONE
        .only(|cell| few_over_tcp(cell) && takes_ipc(cell)),
    a_callees_broken_device_fails_pending_and_later_calls: BROKEN,
    a_callers_broken_device_fails_pending_and_later_calls: BROKEN,
}

const BROKEN: Scope = Scope::ALONE
    .only(|cell| simplest(cell) && cell.link != Link::Local)
    .needing(Needs::Breakable);
/// Far less than a call's deadline.
const PROMPTLY: Duration = Duration::from_secs(15);

async fn a_killed_peer_fails_held_calls_and_its_tensors_live_on(rig: &Rig) {
    let builder = rig
        .builder()
        .device_maps(&rig.cell.maps_for(&[SERVER, THIRD]));
    let (group, (source, target)) = (
        rig.start(builder.workers([SERVER, THIRD])).await,
        rig.pairs()[0],
    );
    let kept = exchange(&group, source, MIB, 0).await;
    rig.assert_paths(&group, SERVER);

    let (x, producer, remote) = (filled(source, 0), side(source), RemoteGate::new());
    let held_result = group.call(SERVER, make_behind(remote, target, LEN, 7));
    remote.is_shut(&group, SERVER).await;
    let gate = producer.gate();
    let held_argument = producer.enter(|| group.call(SERVER, echo(x)));
    linger(&group, SERVER).await;
    group.process(SERVER).kill();
    for reply in [held_argument, held_result] {
        fails!(
            within(PROMPTLY, "the call to fail", reply).await,
            CallErrorKind::PeerDead(_)
        );
    }
    drop(gate);

    for seed in 5..8 {
        let back = group.call(THIRD, echo(patterned(source, MIB, seed))).await;
        assert!(is_patterned(&back.unwrap(), MIB, seed));
    }
    assert!(is_patterned(&kept, MIB, 1));
}

async fn received_tensors_outlive_the_group(rig: &Rig) {
    let (mut kept, source) = (Vec::new(), rig.device());
    for seed in [0, 10] {
        let group = rig.pair(Worker::named(SERVER)).await;
        kept.push((exchange(&group, source, MIB, seed).await, seed + 1));
        rig.assert_paths(&group, SERVER);
        group.finish().await;
    }
    for (x, seed) in kept {
        assert!(is_patterned(&x, MIB, seed));
    }
}

async fn a_cut_link_spoils_neither_kept_nor_later_tensors(rig: &Rig) {
    let (group, (source, target)) = (
        rig.pair(Worker::named(SERVER).proxied()).await,
        rig.pairs()[0],
    );
    let kept = exchange(&group, source, MIB, 0).await;
    group
        .call(SERVER, keep(0, patterned(source, MIB, 5)))
        .await
        .unwrap();

    // Each side has a copy queued that will run after the cut, into memory of the other's.
    let (x, producer, remote) = (filled(source, 1), side(source), RemoteGate::new());
    let held_result = group.call(SERVER, make_behind(remote, target, LEN, 2));
    remote.is_shut(&group, SERVER).await;
    let gate = producer.gate();
    let held_argument = producer.enter(|| group.call(SERVER, echo(x)));
    linger(&group, SERVER).await;
    group.proxy.cut().await;
    for reply in [held_argument, held_result] {
        fails!(
            within(PROMPTLY, "the call to fail", reply).await,
            CallErrorKind::LinkBroken(_)
        );
    }
    assert_recovers(&group).await;

    let later = group.call(SERVER, echo(filled(source, 3))).await.unwrap();
    group
        .call(SERVER, keep(1, filled(source, 4)))
        .await
        .unwrap();
    drop(gate);
    remote.open(&group, SERVER).await;
    churn(&group, source).await;
    assert_eq!(value(&later), 3);
    assert_eq!(value(&group.call(SERVER, give_back(1)).await.unwrap()), 4);
    assert!(is_patterned(
        &group.call(SERVER, give_back(0)).await.unwrap(),
        MIB,
        5
    ));
    assert!(is_patterned(&kept, MIB, 1));
    rig.assert_paths(&group, SERVER);
    drop((kept, later));
    rig.assert_all_is_released(&group).await;
}

async fn memory_that_a_cut_off_peer_has_open_is_not_freed(rig: &Rig) {
    let (group, source) = (
        rig.pair(Worker::named(SERVER).proxied()).await,
        rig.device(),
    );
    exchange(&group, source, MIB, 0).await;
    // Frozen, it is alive and cannot close what it has open.
    group.process(SERVER).freeze();
    group.proxy.cut().await;
    let quarantined = || rpc_cuda::memory_stats(source).unwrap().quarantined;
    until("the arena to be set aside", || quarantined() > 0).await;
    assert!(settled(quarantined).await > 0);
    group.process(SERVER).thaw();
    assert_recovers(&group).await;
    rig.assert_all_is_released(&group).await;
}

#[function]
fn break_devices() {
    backend().break_devices();
}

async fn a_callees_broken_device_fails_pending_and_later_calls(rig: &Rig) {
    let (group, device) = (rig.pair(Worker::named(SERVER)).await, rig.device());
    let kept = exchange(&group, device, MIB, 0).await;
    let gate = RemoteGate::new();
    let pending = group.call(SERVER, make_behind(gate, device, LEN, 7));
    gate.is_shut(&group, SERVER).await;
    linger(&group, SERVER).await;
    group.call(SERVER, break_devices()).await.unwrap();
    for reply in [pending, group.call(SERVER, echo(filled(device, 0)))] {
        fails!(
            within(PROMPTLY, "the call to fail", reply).await,
            CallErrorKind::Device(_)
        );
    }
    linger(&group, SERVER).await;
    assert!(is_patterned(&kept, MIB, 1));
}

async fn a_callers_broken_device_fails_pending_and_later_calls(rig: &Rig) {
    let (group, device) = (rig.pair(Worker::named(SERVER)).await, rig.device());
    exchange(&group, device, MIB, 0).await;
    let (x, producer) = (filled(device, 0), side(device));
    let _gate = producer.gate();
    let pending = producer.enter(|| group.call(SERVER, read(x.clone())));
    linger(&group, SERVER).await;
    group.call(DRIVER, break_devices()).await.unwrap();
    for reply in [pending, group.call(SERVER, read(x))] {
        let error = fails!(
            within(PROMPTLY, "the call to fail", reply).await,
            CallErrorKind::Device(_)
        );
        assert!(!error.may_have_run());
    }
    linger(&group, SERVER).await;
}
