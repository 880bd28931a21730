//! Functions that return streams: their items, backpressure, errors and ends.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use rpc_core::{CallContext, CallErrorKind, RemoteStream, Tensor, Transport, function, object};
use rpc_testkit::{
    Group, MIB, Worker, between_processes, event, fails, on_every_link, pair, pattern, settled,
    within,
};

use crate::functions::Gate;
use crate::values::{Token, freed};

const GATE: Gate = Gate("gate");

on_every_link!(
    items_arrive_whole_and_in_order,
    a_stream_runs_only_a_little_ahead_of_its_reader,
    an_item_is_not_held_back_for_the_next,
    dropping_a_stream_drops_its_source_even_while_that_waits,
    an_error_or_a_panic_comes_after_the_items_before_it,
    a_stream_can_be_passed_on_until_it_is_polled,
    an_idle_stream_does_not_hold_shutdown_up,
    a_stream_outlasts_the_deadlines_of_the_calls_that_open_and_read_it,
);
between_processes!(
    items_that_are_ready_keep_to_the_limits_on_memory_and_messages,
    a_death_at_either_end_ends_the_stream
);

#[function]
fn count_to(to: u32) -> impl Stream<Item = u32> {
    stream::iter(0..to)
}

#[function]
async fn tensors(len: usize) -> Result<BoxStream<'static, Tensor>> {
    ensure!(len > 0, "no bytes");
    let next = move |seed| {
        event::record("made");
        pattern::tensor(len, seed)
    };
    Ok(stream::iter(0..).map(next).boxed())
}

/// Yields 1, waits at the gate, and yields 2.
#[function]
fn halting() -> impl Stream<Item = u32> {
    stream::unfold((1, Token("source".into())), async |(item, token)| {
        if item == 2 {
            GATE.pass().await;
        }
        (item < 3).then_some((item, (item + 1, token)))
    })
}

struct Shard(Vec<u32>);

#[function]
fn shard() -> Shard {
    Shard(vec![4, 5])
}

#[object]
impl Shard {
    fn rows(&self) -> impl Stream<Item = u32> + 'static {
        stream::iter(self.0.clone())
    }
}

async fn items_arrive_whole_and_in_order(transport: Transport) {
    let group = pair(transport).await;
    for to in [0, 1, 1024, 20_000] {
        let numbers = group.call("server", count_to(to)).await.unwrap();
        assert_eq!(
            numbers.try_collect::<Vec<_>>().await.unwrap(),
            Vec::from_iter(0..to)
        );
    }
    for len in [3, 20_000, 5 * MIB] {
        let mut items = group.call("server", tensors(len)).await.unwrap();
        for seed in 0..20 {
            assert!(pattern::matches(
                &items.next().await.unwrap().unwrap(),
                len,
                seed
            ));
        }
    }
    let mut rows = group.remote("server", shard()).rows().await.unwrap();
    assert_eq!(
        [(); 4].map(|()| rows.next_blocking()),
        [Some(Ok(4)), Some(Ok(5)), None, None]
    );
    fails!(
        group.call("server", tensors(0)).await,
        CallErrorKind::Failed(_)
    );
    group.finish().await;
}

async fn a_stream_runs_only_a_little_ahead_of_its_reader(transport: Transport) {
    let group = pair(transport).await;
    let mut items = group.call("server", tensors(MIB)).await.unwrap();
    assert_eq!(settled(|| event::count("made")).await, 0);
    for _ in 0..10 {
        items.next().await.unwrap().unwrap();
    }
    assert!((11..=26).contains(&settled(|| event::count("made")).await));
}

static COPIES: AtomicUsize = AtomicUsize::new(0);

/// Its items cost nothing to make, so batches fill.
#[function]
fn copies() -> impl Stream<Item = Tensor> {
    stream::repeat(pattern::tensor(MIB, 0)).inspect(|_| _ = COPIES.fetch_add(1, Relaxed))
}

#[function]
fn copies_made() -> usize {
    COPIES.load(Relaxed)
}

async fn items_that_are_ready_keep_to_the_limits_on_memory_and_messages(transport: Transport) {
    for limit in ["1500KiB", "1GiB"] {
        let server = Worker::named("server").set("TENSOR_RPC_MAX_MESSAGE_SIZE", limit);
        let group = Group::on(transport).worker(server).linked().await;
        let made = || group.call_blocking("server", copies_made()).unwrap();
        let (before, mut items) = (made(), group.call("server", copies()).await.unwrap());
        for _ in 0..40 {
            assert!(pattern::matches(
                &items.next().await.unwrap().unwrap(),
                MIB,
                0
            ));
        }
        let ahead = settled(made).await - before - 40;
        assert!((1..=16).contains(&ahead), "{ahead} MiB ahead");
        drop(items);
        group.finish().await;
    }
}

async fn an_item_is_not_held_back_for_the_next(transport: Transport) {
    let group = Group::on(transport).driver(|driver| driver.call_timeout(Duration::from_secs(1)));
    let group = group.workers(["server"]).linked().await;
    let mut items = group.call("server", halting().no_timeout()).await.unwrap();
    assert_eq!(items.next().await, Some(Ok(1)));
    // Past the agent's deadline for calls, and giving up loses nothing.
    assert!(
        tokio::time::timeout(Duration::from_millis(2500), items.next())
            .await
            .is_err()
    );
    GATE.open();
    assert_eq!(
        (items.next().await, items.next().await),
        (Some(Ok(2)), None)
    );
    freed("source").await;
}

async fn dropping_a_stream_drops_its_source_even_while_that_waits(transport: Transport) {
    let group = pair(transport).await;
    drop(group.call("server", halting()).await.unwrap());
    freed("source").await;
    let mut items = group.call("server", halting()).await.unwrap();
    items.next().await.unwrap().unwrap();
    GATE.reached(1).await;
    drop(items);
    event::seen_times("freed source", 2).await;
    group.finish().await;
}

#[function]
fn faulty(panics: bool) -> impl Stream<Item = Result<u32>> {
    stream::iter(0..9).map(move |item| {
        assert!(!panics || item < 3, "a bug");
        ensure!(item != 3, "a bad row");
        Ok(item)
    })
}

async fn an_error_or_a_panic_comes_after_the_items_before_it(transport: Transport) {
    let group = pair(transport).await;
    for (panics, kind) in [
        (false, CallErrorKind::Failed("a bad row".into())),
        (true, CallErrorKind::Panicked("a bug".into())),
    ] {
        let items = group.call("server", faulty(panics)).await.unwrap();
        let items: Vec<_> = items.map_err(|error| error.kind().clone()).collect().await;
        assert_eq!(items, [Ok(0), Ok(1), Ok(2), Err(kind)]);
    }
    group.finish().await;
}

#[function]
async fn total(numbers: RemoteStream<u32>) -> Result<u32> {
    Ok(numbers.try_collect::<Vec<_>>().await?.iter().sum())
}

async fn a_stream_can_be_passed_on_until_it_is_polled(transport: Transport) {
    let group = Group::on(transport)
        .workers(["server", "third"])
        .linked()
        .await;
    let numbers = group.call("server", count_to(100)).await.unwrap();
    assert_eq!(group.call("third", total(numbers)).await, Ok(4950));
    let mut numbers = group.call("server", count_to(100)).await.unwrap();
    numbers.next().await.unwrap().unwrap();
    fails!(
        group.call("third", total(numbers)).await,
        CallErrorKind::Encode(_)
    );
    group.finish().await;
}

async fn an_idle_stream_does_not_hold_shutdown_up(transport: Transport) {
    let group = pair(transport).await;
    let mut items = group.call("server", halting()).await.unwrap();
    items.next().await.unwrap().unwrap();
    within(Duration::from_secs(20), "the shutdown", group.finish()).await;
    fails!(items.next().await.unwrap(), CallErrorKind::ShutDown);
    freed("source").await;
}

#[function]
async fn read_from(cx: CallContext, worker: String) -> Result<Vec<u32>> {
    Ok(cx.call(&worker, halting()).await?.try_collect().await?)
}

async fn a_death_at_either_end_ends_the_stream(transport: Transport) {
    let group = Group::on(transport)
        .workers(["server", "reader"])
        .linked()
        .await;
    let _reading = group.call("reader", read_from("server".into()));
    GATE.reached(1).await;
    group.process("reader").kill();
    freed("source").await;
    let mut items = group.call("server", halting()).await.unwrap();
    items.next().await.unwrap().unwrap();
    group.process("server").kill();
    fails!(items.next().await.unwrap(), CallErrorKind::PeerDead(_));
    assert_eq!(items.next().await, None);
}

#[function]
fn through_calls(cx: CallContext) -> impl Stream<Item = Result<u64>> {
    stream::iter(0..3).then(move |item| {
        let cx = cx.clone();
        async move {
            if item > 0 {
                GATE.pass().await;
            }
            Ok(cx.call(cx.info(), crate::functions::add(item, 0)).await?)
        }
    })
}

static KEPT: parking_lot::Mutex<Option<RemoteStream<u64>>> = parking_lot::Mutex::new(None);

#[function]
async fn read_one(cx: CallContext) -> Result<()> {
    let mut items = cx.call("server", through_calls()).await?;
    ensure!(items.next().await == Some(Ok(0)));
    *KEPT.lock() = Some(items);
    Ok(())
}

async fn a_stream_outlasts_the_deadlines_of_the_calls_that_open_and_read_it(transport: Transport) {
    let (group, limit) = (pair(transport).await, Duration::from_millis(900));
    group
        .call("driver", read_one().timeout(limit))
        .await
        .unwrap();
    tokio::time::sleep(limit).await;
    GATE.open();
    let items = KEPT.lock().take().unwrap();
    assert_eq!(items.try_collect::<Vec<_>>().await, Ok(vec![1, 2]));
}
