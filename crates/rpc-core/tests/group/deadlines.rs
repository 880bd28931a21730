//! Invariant 3: deadlines travel, expiry or a drop cancels nested work, and `detach` opts out.

use std::time::{Duration, Instant};

use anyhow::Result;
use rpc_core::{CallContext, CallErrorKind, Transport, function};
use rpc_testkit::{
    Group, Worker, as_between_hosts, between_processes, event, fails, on_every_link, pair, settled,
    until_blocking, within,
};

use crate::functions::{Gate, add, assert_answers, block_at, wait_at, wait_through};

on_every_link!(
    the_time_remaining_reaches_nested_handlers,
    expiry_cancels_the_handler_and_its_nested_calls,
    dropping_the_reply_cancels_the_handler_and_its_nested_calls,
    a_detached_call_outlives_its_deadline,
    a_blocking_handler_can_see_that_it_was_cancelled,
    a_call_built_detached_has_no_deadline_and_survives_its_reply,
    a_reply_arrives_under_an_executor_that_blocks_a_tokio_worker,
);
between_processes!(
    a_call_expires_even_if_its_peer_is_frozen,
    a_call_that_expires_in_the_handler_queue_never_runs,
);
as_between_hosts!(
    dropping_the_reply_cancels_the_handler_and_its_nested_calls,
    a_call_expires_even_if_its_peer_is_frozen
);

const fn seconds(n: u64) -> Duration {
    Duration::from_secs(n)
}

/// The time left after one nested call for each of `timeouts`.
#[function]
async fn time_left(
    cx: CallContext,
    mut timeouts: Vec<Option<Duration>>,
) -> Result<Option<Duration>> {
    let call = match timeouts.pop() {
        None => return Ok(cx.deadline().map(|deadline| deadline - Instant::now())),
        Some(None) => time_left(timeouts),
        Some(Some(timeout)) => time_left(timeouts).timeout(timeout),
    };
    Ok(cx.call(cx.caller(), call).await?)
}

async fn the_time_remaining_reaches_nested_handlers(transport: Transport) {
    let group = pair(transport).await;
    for (call, expected) in [
        (time_left(vec![]), 60),
        (time_left(vec![]).timeout(seconds(500)), 500),
        (time_left(vec![None, None]).timeout(seconds(30)), 30),
        (time_left(vec![Some(seconds(500))]).timeout(seconds(30)), 30),
        (time_left(vec![Some(seconds(20))]).timeout(seconds(500)), 20),
    ] {
        let start = Instant::now();
        let left = group.call("server", call).await.unwrap().unwrap();
        let range = seconds(expected - 1) - start.elapsed()..=seconds(expected) + start.elapsed();
        assert!(range.contains(&left), "{left:?} left of {expected} s");
    }
    let endless = time_left(vec![]).no_timeout();
    assert_eq!(group.call("server", endless).await.unwrap(), None);
    let huge = add(1, 2).timeout(Duration::MAX);
    assert_eq!(group.call("server", huge).await.unwrap(), 3);
}

async fn expiry_cancels_the_handler_and_its_nested_calls(transport: Transport) {
    let builder = Group::on(transport).driver(|driver| driver.call_timeout(seconds(2)));
    let group = builder.workers(["server", "inner"]).start().await;
    let start = Instant::now();
    let reply = group.call("server", wait_through("inner".into(), "gate".into()));
    // The handlers are cancelled whether or not anyone polls the reply.
    Gate("gate").abandoned().await;
    assert!(start.elapsed() > Duration::from_millis(1900));
    fails!(reply.await, CallErrorKind::TimedOut);
    assert_answers(&group, "server").await;
    group.finish().await;
}

async fn dropping_the_reply_cancels_the_handler_and_its_nested_calls(transport: Transport) {
    let group = Group::on(transport)
        .workers(["server", "inner"])
        .linked()
        .await;
    let gate = Gate("gate");
    let call = wait_through("inner".into(), gate.name()).no_timeout();
    drop(gate.hold_call(&group, "server", call).await);
    gate.abandoned().await;
    group.finish().await;
}

async fn a_detached_call_outlives_its_deadline(transport: Transport) {
    let group = pair(transport).await;
    let call = |gate: Gate| wait_at(gate.name()).timeout(seconds(1));
    let (detached, control) = (Gate("detached"), Gate("control"));
    group.call("server", call(detached)).detach();
    detached.reached(1).await;
    // A later call with the same timeout shows that the deadline has passed.
    fails!(
        group.call("server", call(control)).await,
        CallErrorKind::TimedOut
    );
    assert_answers(&group, "server").await;
    detached.open();
    detached.passed().await;
}

#[function]
fn work_until_cancelled(cx: CallContext) {
    assert!(!cx.is_cancelled());
    event::record("working");
    until_blocking("the cancellation", || cx.is_cancelled());
    event::record("stopped");
}

async fn a_blocking_handler_can_see_that_it_was_cancelled(transport: Transport) {
    let group = pair(transport).await;
    let reply = group.call("server", work_until_cancelled().no_timeout());
    event::seen("working").await;
    drop(reply);
    event::seen("stopped").await;
}

async fn a_call_expires_even_if_its_peer_is_frozen(transport: Transport) {
    let group = pair(transport).await;
    group.process("server").freeze();
    let reply = group.call("server", add(1, 2).timeout(Duration::from_millis(200)));
    fails!(
        within(seconds(10), "the expiry", reply).await,
        CallErrorKind::TimedOut
    );
    group.process("server").thaw();
    assert_answers(&group, "server").await;
}

async fn a_call_that_expires_in_the_handler_queue_never_runs(transport: Transport) {
    let server = Worker::named("server").set("TENSOR_RPC_HANDLER_THREADS", 1);
    let group = Group::on(transport).worker(server).linked().await;
    let (first, late) = (Gate("first"), Gate("late"));
    let busy = first
        .hold_call(&group, "server", block_at(first.name()))
        .await;
    let call = block_at(late.name()).timeout(Duration::from_millis(100));
    fails!(group.call("server", call).await, CallErrorKind::TimedOut);
    assert_eq!(settled(|| late.arrivals()).await, 0);
    first.open();
    busy.await.unwrap();
    assert_eq!(settled(|| late.arrivals()).await, 0);
}

#[function]
async fn has_deadline(cx: CallContext) -> bool {
    cx.deadline().is_some()
}

#[function]
async fn clean_up_after_the_deadline(cx: CallContext, gate: String) {
    until_blocking("the deadline", || cx.deadline() < Some(Instant::now()));
    let late = fails_at_once(cx.call(cx.info(), add(1, 2)));
    assert!(late.kind() == &CallErrorKind::TimedOut && !late.may_have_run());
    drop(cx.call(cx.info(), wait_at(gate).detached()));
}

fn fails_at_once(reply: rpc_core::Reply<u64>) -> rpc_core::CallError {
    futures::FutureExt::now_or_never(reply)
        .unwrap()
        .unwrap_err()
}

async fn a_call_built_detached_has_no_deadline_and_survives_its_reply(transport: Transport) {
    let group = pair(transport).await;
    assert_eq!(
        group.call("server", has_deadline().detached()).await,
        Ok(false)
    );
    let gate = Gate("cleanup");
    let call = clean_up_after_the_deadline(gate.name()).timeout(seconds(1));
    // It ends at its deadline, so either outcome can come first.
    let _ = group.call("server", call).await;
    gate.reached(1).await;
    gate.open();
    gate.passed().await;
}

async fn a_reply_arrives_under_an_executor_that_blocks_a_tokio_worker(transport: Transport) {
    let group = pair(transport).await;
    let agent = rpc_core::Agent::clone(&group);
    // Enough calls that some of them yield.
    let calls = move || {
        (0..3000).all(|n| futures::executor::block_on(agent.call("server", add(n, 1))) == Ok(n + 1))
    };
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let task = runtime.spawn(async move { calls() });
    std::mem::forget(runtime);
    assert!(within(seconds(30), "the calls", task).await.unwrap());
}
