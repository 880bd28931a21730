//! Invariant 2: waiting holds no thread, so calls nest to any depth; at the thread cap they fail.

use std::time::Duration;

use anyhow::Result;
use futures::future::try_join_all;
use rpc_core::{CallContext, CallErrorKind, Tensor, Transport, function};
use rpc_testkit::{
    Flavor, Group, Worker, as_between_hosts, between_processes, on_every_link, pair, settled,
    until_within,
};

use crate::functions::{Gate, assert_answers, block_at, bounce, wait_at};

on_every_link!(calls_nest_thousands_deep);
between_processes!(
    calls_nest_between_one_thread_runtimes,
    a_thousand_concurrent_round_trips_finish_on_two_threads,
    waiting_async_handlers_hold_no_threads,
    a_blocking_handler_that_waits_gives_up_its_place,
    blocking_handlers_run_no_more_at_once_than_the_pool_allows,
    at_the_thread_cap_calls_fail_instead_of_hanging,
);
as_between_hosts!(a_thousand_concurrent_round_trips_finish_on_two_threads);

/// Workers "a" and "b", each changed by `setup`.
async fn two_workers(transport: Transport, setup: fn(Worker) -> Worker) -> Group {
    let [a, b] = ["a", "b"].map(Worker::named).map(setup);
    Group::on(transport).worker(a).worker(b).linked().await
}

fn one_handler_thread(worker: Worker) -> Worker {
    worker.set("TENSOR_RPC_HANDLER_THREADS", 1)
}

async fn calls_nest_thousands_deep(transport: Transport) {
    let group = pair(transport).await;
    let call = bounce("driver".into(), 2000, Tensor::scalar(1u8));
    assert_eq!(group.call("server", call).await.unwrap(), 2000);
}

async fn calls_nest_between_one_thread_runtimes(transport: Transport) {
    let group = two_workers(transport, |w| {
        one_handler_thread(w).flavor(Flavor::OneThread)
    })
    .await;
    let call = bounce("b".into(), 300, Tensor::scalar(1u8));
    assert_eq!(group.call("a", call).await.unwrap(), 300);
}

async fn a_thousand_concurrent_round_trips_finish_on_two_threads(transport: Transport) {
    let group = two_workers(transport, |w| w.set("TENSOR_RPC_HANDLER_THREADS", 2)).await;
    let calls = (0..1000).map(|_| group.call("a", bounce("b".into(), 2, Tensor::scalar(1u8))));
    assert_eq!(try_join_all(calls).await.unwrap(), [2; 1000]);
    let calls = (0..1000).map(|_| group.call("a", bounce_blocking("b".into(), 2)));
    assert_eq!(try_join_all(calls).await.unwrap(), [Some(2); 1000]);
}

async fn waiting_async_handlers_hold_no_threads(transport: Transport) {
    let group = two_workers(transport, one_handler_thread).await;
    let usage = group.process("a").usage();
    let idle = usage.threads();
    let replies: Vec<_> = (0..200)
        .map(|_| group.call("a", wait_at("gate".into())))
        .collect();
    Gate("gate").reached(200).await;
    // The burst may start spare threads, which end after a while. Held ones would stay.
    let few = || usage.threads() <= idle + 4;
    until_within(Duration::from_secs(30), "the threads to end", few).await;
    Gate("gate").open();
    try_join_all(replies).await.unwrap();
}

/// Like `bounce`, with a thread for each hop. Gives `None` if a hop was refused as overloaded.
#[function]
fn bounce_blocking(cx: CallContext, other: String, hops: u32) -> Result<Option<u32>> {
    if hops == 0 {
        return Ok(Some(0));
    }
    let call = bounce_blocking(cx.info().name().to_owned(), hops - 1);
    // Both ways of waiting must give up the handler's place.
    let outcome = match hops % 4 {
        0 | 1 => cx.call_blocking(&other, call),
        _ => cx.call(&other, call).wait(),
    };
    match outcome {
        Err(e) if matches!(e.kind(), CallErrorKind::Overloaded(_)) && !e.may_have_run() => Ok(None),
        outcome => Ok(outcome?.map(|hops| hops + 1)),
    }
}

async fn a_blocking_handler_that_waits_gives_up_its_place(transport: Transport) {
    let group = two_workers(transport, one_handler_thread).await;
    for other in ["b", "a"] {
        let hops = group.call("a", bounce_blocking(other.into(), 40)).await;
        assert_eq!(hops.unwrap(), Some(40));
    }
}

async fn blocking_handlers_run_no_more_at_once_than_the_pool_allows(transport: Transport) {
    let group = two_workers(transport, |w| w.set("TENSOR_RPC_HANDLER_THREADS", 3)).await;
    let gate = Gate("gate");
    let replies: Vec<_> = (0..10)
        .map(|_| group.call("a", block_at(gate.name())))
        .collect();
    gate.reached(3).await;
    assert_eq!(settled(|| gate.arrivals()).await, 3);
    gate.open();
    try_join_all(replies).await.unwrap();
}

async fn at_the_thread_cap_calls_fail_instead_of_hanging(transport: Transport) {
    let capped = |worker| one_handler_thread(worker).set("TENSOR_RPC_MAX_THREADS", 8);
    let group = two_workers(transport, capped).await;
    let nest = |hops| group.call("a", bounce_blocking("b".into(), hops));
    assert_eq!(nest(40).await.unwrap(), None);
    assert_eq!(nest(4).await.unwrap(), Some(4));
    assert_answers(&group, "b").await;
}
