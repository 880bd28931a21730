//! Invariant 10: dead peers are found in time, busy ones are not, and a broken link is dialled again.

use std::time::Duration;

use rpc_core::{CallErrorKind, Transport, function};
use rpc_testkit::{
    Flavor, Group, MIB, as_between_hosts, between_processes, event, fails, pair, pattern, scenario,
    until, within,
};
use tokio::time::sleep;

use crate::errors::assert_describes;
use crate::functions::{
    Gate, HEARTBEAT, add, assert_answers, assert_recovers, block_at, echo, exchange, note,
    proxied_pair, watchful, watchful_group,
};

between_processes!(
    a_killed_peer_fails_its_calls_within_a_second,
    a_peer_killed_before_the_first_call_fails_it_within_a_second,
    a_killed_callers_handlers_are_cancelled,
    a_frozen_peer_is_declared_dead_and_stays_refused,
    a_peer_that_is_only_busy_is_never_declared_dead,
    time_spent_suspended_does_not_count_against_peers,
);
as_between_hosts!(
    a_killed_peer_fails_its_calls_within_a_second,
    a_peer_killed_before_the_first_call_fails_it_within_a_second,
    a_frozen_peer_is_declared_dead_and_stays_refused
);

const GATE: Gate = Gate("gate");
const SECOND: Duration = Duration::from_secs(1);
/// What a loaded machine may add to a timer.
const SCHEDULING: Duration = Duration::from_secs(1);

async fn a_killed_peer_fails_its_calls_within_a_second(transport: Transport) {
    let group = Group::on(transport)
        .workers(["server", "other"])
        .linked()
        .await;
    let running = GATE.hold(&group, "server").await;
    group.process("server").freeze();
    let sending = group.call("server", echo(pattern::tensor(32 * MIB, 0)));
    group.process("server").kill();
    let both = async { tokio::join!(running, sending) };
    let (running, sending) = within(SECOND, "the calls to fail", both).await;
    fails!(running, CallErrorKind::PeerDead(_));
    fails!(sending, CallErrorKind::PeerDead(_));

    let error = fails!(
        group.call("server", add(1, 2)).await,
        CallErrorKind::PeerDead(_)
    );
    assert_describes(&error, "server", "add", false);
    assert_answers(&group, "other").await;
}

async fn a_peer_killed_before_the_first_call_fails_it_within_a_second(transport: Transport) {
    let group = Group::on(transport).workers(["server"]).start().await;
    group.process("server").kill();
    let outcome = within(SECOND, "the call to fail", group.call("server", add(1, 2))).await;
    let error = fails!(
        outcome,
        CallErrorKind::PeerDead(_) | CallErrorKind::Unreachable(_)
    );
    assert_describes(&error, "server", "add", false);
}

async fn a_killed_callers_handlers_are_cancelled(transport: Transport) {
    let group = pair(transport).await;
    let _never = group.call_from("server", "driver", "wait_at", GATE.0);
    GATE.reached(1).await;
    group.process("server").kill();
    GATE.abandoned().await;
}

async fn assert_freezing_is_noticed(group: &Group, limit: Duration) {
    let reply = GATE.hold(group, "server").await;
    group.process("server").freeze();
    let outcome = within(limit + SCHEDULING, "the call to fail", reply).await;
    fails!(outcome, CallErrorKind::PeerDead(_));
}

async fn a_frozen_peer_is_declared_dead_and_stays_refused(transport: Transport) {
    let group = watchful_group(transport)
        .worker(watchful("server"))
        .linked()
        .await;
    assert_freezing_is_noticed(&group, HEARTBEAT).await;
    group.process("server").thaw();
    // The first may meet the old link; the second would have to dial.
    for _ in 0..2 {
        group
            .call_from("server", "driver", "note", "ran")
            .await
            .unwrap_err();
        fails!(
            group.call("server", note("ran".into())).await,
            CallErrorKind::PeerDead(_)
        );
    }
    assert_eq!(event::count("ran"), 0);
}

#[test]
fn by_default_a_frozen_peer_is_found_within_fifteen_seconds() {
    scenario(async {
        let group = pair(Transport::SharedMemory).await;
        assert_freezing_is_noticed(&group, Duration::from_secs(15)).await;
    });
}

/// Blocks a thread of the worker's own runtime, to which a handler moves once it has waited.
#[function]
async fn block_runtime_at(gate: String) {
    sleep(Duration::from_millis(20)).await;
    Gate(&gate).pass_blocking();
}

async fn a_peer_that_is_only_busy_is_never_declared_dead(transport: Transport) {
    let server = watchful("server")
        .flavor(Flavor::OneThread)
        .set("TENSOR_RPC_HANDLER_THREADS", 1);
    let group = watchful_group(transport).worker(server).linked().await;
    let runtime = GATE
        .hold_call(&group, "server", block_runtime_at(GATE.name()))
        .await;
    let pool = GATE
        .hold_call(&group, "server", block_at(GATE.name()))
        .await;
    sleep(2 * HEARTBEAT).await;
    GATE.open();
    tokio::try_join!(runtime, pool).unwrap();
    group.finish().await;
}

async fn time_spent_suspended_does_not_count_against_peers(transport: Transport) {
    // The driver opens no link, so that only the two suspended workers judge each other.
    let group = Group::on(transport)
        .worker(watchful("a"))
        .worker(watchful("b"))
        .start()
        .await;
    let call = group.call_from("a", "b", "wait_at", GATE.0);
    GATE.reached(1).await;
    let (a, b) = (group.process("a"), group.process("b"));
    b.freeze();
    a.freeze();
    sleep(HEARTBEAT * 3 / 2).await;
    // "a" wakes to a peer that has been silent for longer than the limit.
    a.thaw();
    sleep(HEARTBEAT / 10).await;
    b.thaw();
    GATE.open();
    call.await.unwrap();
}

#[test]
fn a_broken_link_fails_its_calls_and_is_dialled_again() {
    scenario(async {
        let group = proxied_pair().linked().await;
        for _ in 0..3 {
            let running = GATE.hold(&group, "server").await;
            group.proxy.hold_after(MIB);
            let sending = group.call("server", echo(pattern::tensor(32 * MIB, 0)));
            until("the transfer to be held", || group.proxy.held() > 0).await;
            group.proxy.cut().await;
            group.proxy.heal();
            fails!(running.await, CallErrorKind::LinkBroken(_));
            fails!(sending.await, CallErrorKind::LinkBroken(_));
            assert_recovers(&group, "server").await;
            exchange(&group, "server", 8 * MIB, 0).await;
            group
                .call_from("server", "driver", "note", "ran")
                .await
                .unwrap();
        }
        GATE.open();
        group.finish().await;
    });
}

#[test]
fn a_peer_that_answers_between_cuts_is_never_declared_dead() {
    scenario(async {
        let builder = watchful_group(Transport::Tcp).worker(watchful("server").proxied());
        let group = builder.linked().await;
        // The link is down nearly all the time, but never for long.
        for _ in 0..15 {
            group.proxy.stall();
            group.proxy.cut().await;
            sleep(HEARTBEAT / 10).await;
            group.proxy.heal();
            assert_recovers(&group, "server").await;
        }
    });
}

#[test]
fn a_link_that_goes_silent_fails_its_calls_within_the_heartbeat_limit() {
    scenario(async {
        let builder = watchful_group(Transport::Tcp).worker(watchful("server").proxied());
        let group = builder.linked().await;
        let reply = GATE.hold(&group, "server").await;
        group.proxy.stall();
        let outcome = within(HEARTBEAT + SCHEDULING, "the call to fail", reply).await;
        fails!(
            outcome,
            CallErrorKind::PeerDead(_) | CallErrorKind::LinkBroken(_)
        );
    });
}

#[test]
fn a_transfer_slower_than_the_heartbeat_limit_does_not_kill_the_link() {
    scenario(async {
        let builder = watchful_group(Transport::Tcp).worker(watchful("server").proxied());
        let group = builder.linked().await;
        group.proxy.throttle(MIB);
        exchange(&group, "server", 4 * MIB, 0).await;
    });
}
