//! Invariant 11: graceful shutdown serves until all are done, and waits for no dead worker.

use std::time::Duration;

use rpc_core::{CallContext, CallErrorKind, ShutdownError, Transport, function};
use rpc_testkit::{
    Direction, Group, Ids, KIB, MIB, Proxy, Usage, Worker, as_between_hosts, between_processes,
    event, fails, on_every_link, pair, pattern, reserve_port, scenario, scenario_within, settled,
    until, within,
};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep};

use crate::errors::assert_describes;
use crate::functions::{
    Gate, HEARTBEAT, add, assert_answers, exchange, guest_of, note_with, proxied_pair, watchful,
    watchful_group,
};

on_every_link!(
    shutdown_waits_for_a_running_call,
    shutdown_waits_for_calls_that_spawn_further_calls,
    immediate_shutdown_ends_the_calls_in_both_directions,
    a_finished_agent_leaves_no_thread_or_socket_behind,
);
between_processes!(
    workers_in_shutdown_keep_serving_until_the_last_arrives,
    a_dead_worker_is_reported_and_not_waited_for,
    the_next_worker_leads_when_the_leader_dies,
    a_frozen_leader_is_reported_and_not_waited_for,
    a_worker_that_left_at_once_fails_its_calls_and_holds_nobody_up,
    dropping_the_last_agent_shuts_it_down,
);
as_between_hosts!(
    shutdown_waits_for_a_running_call,
    shutdown_waits_for_calls_that_spawn_further_calls,
    immediate_shutdown_ends_the_calls_in_both_directions,
    a_finished_agent_leaves_no_thread_or_socket_behind,
    workers_in_shutdown_keep_serving_until_the_last_arrives,
    a_dead_worker_is_reported_and_not_waited_for,
    the_next_worker_leads_when_the_leader_dies,
    a_frozen_leader_is_reported_and_not_waited_for,
    a_worker_that_left_at_once_fails_its_calls_and_holds_nobody_up,
    dropping_the_last_agent_shuts_it_down
);

const GATE: Gate = Gate("gate");
const PROMPTLY: Duration = Duration::from_secs(10);

async fn workers_in_shutdown_keep_serving_until_the_last_arrives(transport: Transport) {
    let hasty = |name| watchful(name).set("TENSOR_RPC_CALL_TIMEOUT", "1s");
    let builder = watchful_group(transport).ids(Ids::DriverLast);
    let group = builder.worker(hasty("a")).worker(hasty("b")).start().await;
    // Longer than the timeouts that the workers have.
    assert_serves_in_shutdown_after(HEARTBEAT * 3 / 2, group).await;
}

/// <https://github.com/pytorch/pytorch/issues/63247>
#[test]
#[ignore = "it takes an hour"]
fn workers_in_shutdown_still_serve_after_an_hour() {
    scenario_within(Duration::from_mins(65), async {
        let far = Worker::named("b").set("TENSOR_RPC_TRANSPORTS", "tcp");
        let builder = Group::builder().ids(Ids::DriverLast).workers(["a"]);
        let group = builder.worker(far).start().await;
        assert_serves_in_shutdown_after(Duration::from_hours(1), group).await;
    });
}

/// No call keeps the workers busy during the `pause`.
async fn assert_serves_in_shutdown_after(pause: Duration, group: Group) {
    group.process("a").begin_shutdown();
    group.process("b").begin_shutdown();
    sleep(pause).await;
    for name in ["a", "b"] {
        exchange(&group, name, MIB, 0).await;
    }
    group.shutdown().await.unwrap();
    for name in ["a", "b"] {
        assert!(group.process(name).left().await.is_empty());
    }
}

/// Shuts the group down, and checks that this ends only after `release` has been called.
async fn assert_finishes_only_after(group: &Group, release: impl FnOnce()) {
    let finish = async {
        group.finish().await;
        event::record("finished");
    };
    tokio::join!(finish, async {
        assert_eq!(settled(|| event::count("finished")).await, 0);
        release();
    });
}

async fn shutdown_waits_for_a_running_call(transport: Transport) {
    let group = pair(transport).await;
    let reply = GATE.hold(&group, "server").await;
    assert_finishes_only_after(&group, || GATE.open()).await;
    reply.await.unwrap();
    let error = fails!(
        group.call("server", add(1, 2)).await,
        CallErrorKind::ShutDown
    );
    assert_describes(&error, "server", "add", false);
}

/// Passes a detached call around the workers, so that at times none is running.
#[function]
async fn pass_on(cx: CallContext, size: u32, hops: u32) {
    event::record("hop");
    if hops > 1 {
        cx.call((cx.info().id().0 + 1) % size, pass_on(size, hops - 1))
            .detach();
    }
}

async fn shutdown_waits_for_calls_that_spawn_further_calls(transport: Transport) {
    let group = Group::on(transport).workers(["a", "b"]).start().await;
    group.call("a", pass_on(3, 1000)).detach();
    group.finish().await;
    assert_eq!(event::count("hop"), 1000);
}

#[test]
fn shutdown_waits_for_a_call_in_transit() {
    scenario(async {
        let group = proxied_pair().linked().await;
        group.proxy.hold_after(MIB);
        let call = note_with("ran".into(), pattern::tensor(8 * MIB, 0));
        group.call("server", call).detach();
        until("the transfer to be held", || group.proxy.held() > 0).await;
        assert_finishes_only_after(&group, || group.proxy.heal()).await;
        assert_eq!(event::count("ran"), 1);
    });
}

/// Shuts the driver down, and checks that it and "survivor", which has begun, report just "victim".
async fn assert_victim_is_reported(group: &Group) {
    let outcome = within(PROMPTLY, "the shutdown", group.shutdown()).await;
    let Err(ShutdownError::Lost { workers, .. }) = outcome else {
        panic!("no loss was reported: {outcome:?}");
    };
    assert_eq!(
        workers.iter().map(|w| w.name()).collect::<Vec<_>>(),
        ["victim"]
    );
    let lost = within(PROMPTLY, "the survivor", group.process("survivor").left()).await;
    assert_eq!(lost, ["victim"]);
}

async fn a_dead_worker_is_reported_and_not_waited_for(transport: Transport) {
    // It dies unknown to all, and then with a call in flight.
    for busy in [false, true] {
        let group = Group::on(transport)
            .workers(["survivor", "victim"])
            .start()
            .await;
        if busy {
            GATE.hold(&group, "victim").await.detach();
        }
        group.process("victim").kill();
        group.process("survivor").begin_shutdown();
        assert_victim_is_reported(&group).await;
    }
}

/// A group in which "victim" leads a shutdown that only the driver has yet to enter.
async fn led_by_victim(transport: Transport) -> Group {
    let builder = watchful_group(transport).ids(Ids::DriverLast);
    let group = builder
        .worker(watchful("victim"))
        .worker(watchful("survivor"))
        .start()
        .await;
    let (victim, survivor) = (group.process("victim"), group.process("survivor"));
    victim.begin_shutdown();
    survivor.begin_shutdown();
    let links = || victim.usage().accepted() + survivor.usage().accepted();
    until("the two to meet", || links() > 0).await;
    group
}

async fn the_next_worker_leads_when_the_leader_dies(transport: Transport) {
    let group = led_by_victim(transport).await;
    group.process("victim").kill();
    assert_answers(&group, "survivor").await;
    assert_victim_is_reported(&group).await;
}

async fn a_frozen_leader_is_reported_and_not_waited_for(transport: Transport) {
    let group = led_by_victim(transport).await;
    group.process("victim").freeze();
    assert_victim_is_reported(&group).await;
}

async fn immediate_shutdown_ends_the_calls_in_both_directions(transport: Transport) {
    let group = pair(transport).await;
    let ours = GATE.hold(&group, "server").await;
    let theirs = group.call_from("server", "driver", "wait_at", "here");
    Gate("here").reached(1).await;
    within(PROMPTLY, "the shutdown", group.shutdown_now()).await;
    fails!(ours.await, CallErrorKind::ShutDown);
    theirs
        .await
        .unwrap_err()
        .assert_names("PeerLeft", &["driver"]);
    GATE.abandoned().await;
    Gate("here").abandoned().await;
    assert!(matches!(
        group.shutdown().await,
        Err(ShutdownError::Stopped)
    ));
}

async fn a_worker_that_left_at_once_fails_its_calls_and_holds_nobody_up(transport: Transport) {
    let group = pair(transport).await;
    let reply = GATE.hold(&group, "server").await;
    group.process("server").begin_shutdown_now();
    let error = fails!(reply.await, CallErrorKind::PeerLeft);
    assert_describes(&error, "server", "wait_at", true);
    fails!(
        group.call("server", add(1, 2)).await,
        CallErrorKind::PeerLeft
    );
    let outcome = within(PROMPTLY, "the shutdown", group.shutdown()).await;
    assert!(
        matches!(outcome, Err(ShutdownError::Lost { .. })),
        "{outcome:?}"
    );
}

async fn dropping_the_last_agent_shuts_it_down(transport: Transport) {
    let master = reserve_port();
    let server = Worker::named("server").ranked(0, 2, master);
    let server = server.set("TENSOR_RPC_TRANSPORTS", transport).spawn();
    let agent = guest_of(master)
        .transports([transport])
        .join()
        .await
        .unwrap();
    server.joined().await.unwrap();
    let call = server.call("driver", "wait_at", GATE.0);
    GATE.reached(1).await;
    drop(agent);
    let outcome = within(PROMPTLY, "the call to fail", call).await;
    outcome.unwrap_err().assert_names("PeerLeft", &["driver"]);
}

async fn a_finished_agent_leaves_no_thread_or_socket_behind(transport: Transport) {
    let usage = Usage::own();
    let threads = usage.threads();
    let group = pair(transport).await;
    exchange(&group, "server", 8 * MIB, 0).await;
    group.finish().await;
    drop(group);
    let idle = || usage.listeners().is_empty() && usage.accepted() == 0;
    until("the sockets to close", idle).await;
    // The buffer pool may keep one thread for the whole process.
    until("the threads to end", || usage.threads() <= threads + 1).await;
}

#[test]
fn a_client_that_sends_nothing_does_not_hold_shutdown_up() {
    scenario(async {
        let master = reserve_port();
        let host = Worker::named("host").ranked(0, 2, master).spawn();
        let agent = guest_of(master).join().await.unwrap();
        let mut silent = Vec::new();
        for address in [
            master,
            host.joined().await.unwrap().unwrap(),
            agent.address().unwrap(),
        ] {
            silent.push(TcpStream::connect(address).await.unwrap());
        }
        until("the host to accept", || host.usage().accepted() >= 2).await;
        let start = Instant::now();
        host.begin_shutdown();
        agent.shutdown().await.unwrap();
        assert!(host.left().await.is_empty());
        // Shorter than any wait for a handshake that never comes.
        assert!(
            start.elapsed() < Duration::from_secs(4),
            "{:?}",
            start.elapsed()
        );
    });
}

/// <https://github.com/pytorch/pytorch/issues/128096>
#[test]
fn rank_0_may_leave_at_once_while_a_slow_worker_still_reads_its_store() {
    scenario(async {
        let (master, proxy) = (reserve_port(), Proxy::default());
        let host = Worker::named("host").ranked(0, 2, master).spawn();
        host.begin_shutdown_now();
        proxy.throttle(4 * KIB);
        let slow = guest_of(proxy.front(master, Direction::ToWorker));
        let (agent, _) = tokio::join!(slow.join(), async { host.joined().await.unwrap() });
        assert_eq!(agent.unwrap().workers().len(), 2);
        host.left().await;
    });
}

#[test]
fn one_agent_follows_another_on_the_same_port() {
    scenario(async {
        const RUNS: usize = 8;
        let master = reserve_port();
        let host = Worker::named("host")
            .ranked(0, 2, master)
            .runs(RUNS)
            .spawn();
        for run in 0..RUNS {
            let agent = guest_of(master).join().await.unwrap();
            if run > 0 {
                assert!(host.left().await.is_empty());
            }
            host.joined().await.unwrap();
            exchange(&agent, "host", MIB, 0).await;
            host.begin_shutdown();
            // Both go straight on to the next join, without waiting for the other to be done.
            agent.shutdown().await.unwrap();
        }
    });
}
