//! Methods of values behind references: their turns, their order, and calls back into their object.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use rpc_core::{
    Call, CallContext, CallError, CallErrorKind, RRef, Tensor, Transport, function, object,
};
use rpc_testkit::{
    Group, KIB, MIB, Worker, event, fails, on_every_link, pair, pattern, scenario, settled, until,
};
use serde::{Deserialize, Serialize};

use crate::functions::Gate;

const GATE: Gate = Gate("gate");

on_every_link!(
    methods_are_typed_calls,
    shared_methods_run_side_by_side_and_exclusive_ones_alone,
    calls_from_one_worker_start_in_the_order_sent_whatever_their_size,
    when_the_first_of_two_calls_is_cancelled_the_second_runs,
    a_call_back_into_its_object_runs_or_fails_and_never_hangs,
    objects_may_send_each_other_detached_calls_for_ever,
    results_stay_behind_references_and_chain_without_waiting,
    a_failure_passes_down_a_long_chain,
    a_call_back_that_nothing_waits_for_is_not_lost,
    a_borrow_follows_the_owners_earlier_calls,
);

#[derive(Default, Serialize, Deserialize)]
struct Log(Vec<usize>);

#[function]
fn new_log() -> Log {
    Log::default()
}

#[object]
impl Log {
    fn push(&mut self, entry: usize) -> usize {
        self.0.push(entry);
        self.entries().len()
    }

    async fn push_with(&mut self, entry: usize, _load: Tensor) {
        self.0.push(entry);
    }

    fn entries(&self) -> Vec<usize> {
        self.0.clone()
    }

    fn doubled(&self) -> Self {
        Self(self.0.iter().map(|entry| 2 * entry).collect())
    }

    fn caller(&self, cx: CallContext) -> Result<String> {
        ensure!(!self.0.is_empty(), "the log is empty");
        Ok(format!("{} {:?}", cx.caller().name(), cx.metadata("key")))
    }

    fn crash(&mut self) {
        panic!("a bug");
    }

    async fn read_at(&self, gate: String) {
        Gate(&gate).pass().await;
    }

    async fn write_at(&mut self, gate: String) {
        Gate(&gate).pass().await;
    }

    async fn read_then(
        &self,
        cx: CallContext,
        this: RRef<Self>,
        via: String,
        inner: Inner,
    ) -> Result<Outcome> {
        GATE.pass().await;
        Ok(cx.call(&via, call_back(this, inner)).await?)
    }

    fn write_then(
        &mut self,
        cx: CallContext,
        this: RRef<Self>,
        via: String,
        inner: Inner,
    ) -> Result<Outcome> {
        Ok(cx.call_blocking(&via, call_back(this, inner))?)
    }

    async fn tell_self(&mut self, this: RRef<Self>) {
        this.push(1).detach();
        tokio::time::sleep(Duration::from_millis(20)).await;
    }

    async fn volley(&mut self, this: RRef<Self>, other: RRef<Self>, left: usize) {
        match left {
            0 => event::record("volleyed"),
            _ => other
                .with()
                .detached()
                .volley(other.clone(), this, left - 1)
                .detach(),
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Inner {
    Read,
    Write,
    Borrow,
}

/// Not spelled `Result`, so that it travels as a value.
type Outcome = std::result::Result<(), CallErrorKind>;

#[function]
async fn call_back(log: RRef<Log>, inner: Inner) -> Outcome {
    let result: Result<(), CallError> = match inner {
        Inner::Read => log.entries().await.map(drop),
        Inner::Write => log.push(0).await.map(drop),
        Inner::Borrow => log.local().await.map(drop),
    };
    result.map_err(|error| error.kind().clone())
}

async fn methods_are_typed_calls(transport: Transport) {
    let group = pair(transport).await;
    let log = group.remote("server", new_log());
    let error = fails!(log.caller().await, CallErrorKind::Failed(_));
    assert_eq!((error.peer(), error.function()), ("server", "Log.caller"));
    assert_eq!(log.push(5).await, Ok(1));
    fails!(log.crash().await, CallErrorKind::Panicked(_));
    assert_eq!(log.call(Call::by_name("Log.push", (6,))).wait(), Ok(2));
    assert_eq!(
        log.with().metadata("key", "v").caller().await.unwrap(),
        "driver Some(\"v\")"
    );
    assert_eq!(log.fetch().await.unwrap().entries(), [5, 6]);
    let without_object = Call::<usize>::by_name("Log.push", (7,));
    fails!(
        group.call("server", without_object).await,
        CallErrorKind::UnknownFunction
    );
    fails!(
        group
            .rref(1u8)
            .call(Call::<usize>::by_name("Log.push", (7,)))
            .await,
        CallErrorKind::BadArguments(_)
    );
    group.finish().await;
}

async fn shared_methods_run_side_by_side_and_exclusive_ones_alone(transport: Transport) {
    let group = pair(transport).await;
    let (log, gates) = (
        group.remote("server", new_log()),
        ["first", "writer", "last"].map(Gate),
    );
    let mut calls: Vec<_> = (0..3).map(|_| log.read_at(gates[0].name())).collect();
    calls.extend((0..2).map(|_| log.write_at(gates[1].name())));
    calls.push(log.read_at(gates[2].name()));
    let arrivals = || gates.map(|gate| gate.arrivals());
    gates[0].reached(3).await;
    assert_eq!(settled(arrivals).await, [3, 0, 0]);
    assert_eq!(group.remote("server", new_log()).push(1).await, Ok(1));
    gates[0].open();
    gates[1].reached(1).await;
    assert_eq!(settled(arrivals).await, [3, 1, 0]);
    gates[1].open();
    gates[2].open();
    try_join_all(calls).await.unwrap();
    group.finish().await;
}

async fn calls_from_one_worker_start_in_the_order_sent_whatever_their_size(transport: Transport) {
    // No link is open yet, and the window is too small for the large ones.
    let group = Group::on(transport).driver(|driver| driver.call_window(10 * MIB));
    let group = group.workers(["server"]).start().await;
    let loads = [9 * MIB, 8, 200 * KIB, 8, 5 * MIB, 20 * KIB, 8].map(|len| pattern::tensor(len, 0));
    let log = group.remote("server", new_log());
    let push = |entry: usize| log.push_with(entry, loads[entry % loads.len()].clone());
    let mut calls: Vec<_> = (0..70).map(push).collect();
    calls.pop().unwrap().await.unwrap();
    calls.extend((70..140).map(push));
    assert_eq!(log.entries().await.unwrap(), Vec::from_iter(0..140));
    try_join_all(calls).await.unwrap();
    group.finish().await;
}

async fn when_the_first_of_two_calls_is_cancelled_the_second_runs(transport: Transport) {
    let group = pair(transport).await;
    let log = group.remote("server", new_log());
    // While it runs, while it is being sent, and while it waits for its turn behind a reader.
    let (running, second) = (log.write_at(GATE.name()), log.push(1));
    GATE.reached(1).await;
    drop(running);
    assert_eq!(second.await, Ok(1));
    let (sending, second) = (
        log.push_with(1, pattern::tensor(128 * MIB, 0)),
        log.entries(),
    );
    drop(sending);
    let before = second.await.unwrap();
    let reader = log.read_at(GATE.name());
    let (queued, second) = (
        log.with().timeout(Duration::from_millis(200)).push(2),
        log.entries(),
    );
    assert_eq!(second.await.unwrap(), before);
    fails!(
        queued.await,
        CallErrorKind::TimedOut | CallErrorKind::Cancelled
    );
    GATE.open();
    reader.await.unwrap();
    group.finish().await;
}

async fn a_call_back_into_its_object_runs_or_fails_and_never_hangs(transport: Transport) {
    let group = Group::on(transport)
        .workers(["server", "third"])
        .linked()
        .await;
    let (log, refused) = (
        group.remote("server", new_log()),
        Ok(Err(CallErrorKind::Reentrant)),
    );
    // A writer waits between the two reads, and must not hold up the inner one.
    let outer = log.read_then(log.clone(), "third".into(), Inner::Read);
    let writer = log.push(1);
    GATE.reached(1).await;
    GATE.open();
    assert_eq!((outer.await, writer.await), (Ok(Ok(())), Ok(1)));
    for via in ["server", "third", "driver"] {
        assert_eq!(
            log.read_then(log.clone(), via.into(), Inner::Write).await,
            refused
        );
        assert_eq!(
            log.write_then(log.clone(), via.into(), Inner::Read).await,
            refused
        );
        assert_eq!(
            log.write_then(log.clone(), via.into(), Inner::Write).await,
            refused
        );
    }
    assert_eq!(
        log.read_then(log.clone(), "server".into(), Inner::Borrow)
            .await,
        Ok(Ok(()))
    );
    assert_eq!(
        log.write_then(log.clone(), "server".into(), Inner::Borrow)
            .await,
        refused
    );
    let other = group.remote("server", new_log());
    assert_eq!(
        log.write_then(other, "third".into(), Inner::Write).await,
        Ok(Ok(()))
    );
    group.finish().await;
}

async fn objects_may_send_each_other_detached_calls_for_ever(transport: Transport) {
    let group = pair(transport).await;
    let [near, far] = ["driver", "server"].map(|worker| group.remote(worker, new_log()));
    // Past the limit on nesting, on the link where that takes least long.
    let volleys = if transport == Transport::Local {
        66_000
    } else {
        600
    };
    near.volley(near.clone(), far, volleys).await.unwrap();
    group.finish().await;
    assert_eq!(event::count("volleyed"), 1);
}

async fn results_stay_behind_references_and_chain_without_waiting(transport: Transport) {
    let group = pair(transport).await;
    let log = group.remote("server", new_log());
    let (held, pushed) = (log.write_at(GATE.name()), log.push(3));
    let chained = log.remote().doubled().remote().doubled();
    let of_failed = log
        .remote()
        .call(Call::<Log>::by_name("Log.crash", ()))
        .remote()
        .doubled();
    GATE.open();
    assert_eq!(chained.entries().await.unwrap(), [12]);
    let error = fails!(of_failed.entries().await, CallErrorKind::NotMade { .. });
    assert!(
        error
            .to_string()
            .contains("\"Log.crash\" on \"server\" failed: the handler panicked"),
        "{error}"
    );
    tokio::try_join!(held, pushed).unwrap();
    group.finish().await;
}

#[function]
async fn push_later(log: RRef<Log>) -> Result<usize> {
    Ok(log.push(2).await?)
}

#[test]
fn a_slow_transfer_holds_up_only_its_own_callers_later_calls() {
    scenario(async {
        let group = Group::on(Transport::Tcp).worker(Worker::named("server").proxied());
        let group = group.linked().await;
        let log = group.remote("server", new_log());
        log.made().await.unwrap();
        group.proxy.throttle(4 * MIB);
        let (slow, after) = (log.push_with(0, pattern::tensor(64 * MIB, 0)), log.push(1));
        let to_server = || group.proxy.forwarded(rpc_testkit::Direction::ToWorker);
        until("the transfer to be under way", || to_server() > MIB).await;
        assert_eq!(group.call("server", push_later(log.clone())).await, Ok(1));
        group.proxy.heal();
        tokio::try_join!(slow, after).unwrap();
        assert_eq!(log.entries().await.unwrap(), [2, 0, 1]);
    });
}

#[function]
async fn failing_log() -> Result<Log> {
    GATE.pass().await;
    anyhow::bail!("the disk is full")
}

async fn a_failure_passes_down_a_long_chain(transport: Transport) {
    let group = pair(transport).await;
    let first = group.remote("server", failing_log());
    let last = (0..5000).fold(first, |log, _| log.remote().doubled());
    group.remote("server", new_log()).made().await.unwrap();
    GATE.open();
    fails!(last.made().await, CallErrorKind::NotMade { .. });
}

async fn a_call_back_that_nothing_waits_for_is_not_lost(transport: Transport) {
    let group = pair(transport).await;
    let log = group.remote("server", new_log());
    log.tell_self(log.clone()).await.unwrap();
    assert_eq!(log.entries().await.unwrap(), [1]);
}

async fn a_borrow_follows_the_owners_earlier_calls(transport: Transport) {
    let group = pair(transport).await;
    let log = group.rref(Log::default());
    for count in 1..100 {
        log.push(0).detach();
        assert_eq!(log.local().await.unwrap().0.len(), count);
    }
}
