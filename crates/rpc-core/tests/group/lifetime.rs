//! A value is freed once, soon after its last holder drops it or dies, and never earlier.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use rpc_core::store::MemoryStore;
use rpc_core::{Agent, Call, CallContext, CallErrorKind, RRef, Tensor, Transport, function};
use rpc_testkit::{
    Group, MIB, Worker, between_processes, event, fails, on_every_link, pair, pattern, scenario,
    settled, until,
};
use serde::{Serialize, Serializer};

use crate::functions::{Gate, add, assert_recovers, wait_at};
use crate::values::*;

const GATE: Gate = Gate("gate");

on_every_link!(
    a_value_lives_while_any_worker_holds_it,
    references_that_hop_between_workers_are_all_freed_once,
    a_message_that_is_never_read_leaves_nothing_pinned,
    a_destructor_may_take_a_users_lock_and_make_calls,
    values_in_cycles_are_freed_at_shutdown_and_later_uses_fail,
);
between_processes!(
    a_killed_holder_lets_go_and_its_earlier_release_counts_once,
    a_reference_outlives_a_forwarder_that_dies_in_mid_handoff,
    a_value_whose_creator_dies_before_asking_for_it_fails_its_readers,
    a_value_that_was_freed_with_its_last_known_holder_is_gone,
);

async fn quartet(transport: Transport) -> Group {
    Group::on(transport)
        .workers(["owner", "a", "b"])
        .linked()
        .await
}

#[function]
async fn count_owned(cx: CallContext) -> usize {
    cx.owned_values()
}

async fn a_value_lives_while_any_worker_holds_it(transport: Transport) {
    let group = quartet(transport).await;
    let token = group.remote("owner", token("x".into()));
    for holder in ["a", "b", "owner"] {
        group
            .call(holder, shelve(vec![token.clone(); 2]))
            .await
            .unwrap();
    }
    drop(token);
    for holder in ["owner", "a", "b"] {
        assert_eq!(settled(|| times_freed("x")).await, 0);
        group.call(holder, clear_shelf()).await.unwrap();
    }
    freed("x").await;
    group.finish().await;
    assert_eq!(times_freed("x"), 1);
}

/// Passes the token on without waiting, so that each worker has dropped it before the next has it.
#[function]
async fn hop(cx: CallContext, token: RRef<Token>, seed: u32, hops: u32) -> Result<()> {
    if hops == 0 {
        cx.call(cx.info(), name_of(token)).await?;
        event::record("landed");
    } else {
        let seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        cx.call(seed >> 30, hop(token, seed, hops - 1).detached())
            .detach();
    }
    Ok(())
}

async fn references_that_hop_between_workers_are_all_freed_once(transport: Transport) {
    let group = quartet(transport).await;
    for seed in 0..300 {
        let token = group.remote(seed % 4, token("x".into()));
        group
            .call(seed / 4 % 4, hop(token, seed, seed % 12))
            .await
            .unwrap();
    }
    event::seen_times("landed", 300).await;
    event::seen_times("freed x", 300).await;
    for worker in 0..4 {
        assert_eq!(group.call(worker, count_owned()).await, Ok(0));
    }
    group.finish().await;
    assert_eq!(times_freed("x"), 300);
}

struct Unwritable;

impl Serialize for Unwritable {
    fn serialize<S: Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
        Err(serde::ser::Error::custom("no"))
    }
}

#[function]
async fn return_after(gate: String, token: RRef<Token>, _load: Tensor) -> RRef<Token> {
    Gate(&gate).pass().await;
    token
}

async fn a_message_that_is_never_read_leaves_nothing_pinned(transport: Transport) {
    let group = Group::on(transport).driver(|driver| driver.max_message_size(64 * MIB));
    let group = group.workers(["owner", "a"]).linked().await;
    let token = group.remote("owner", token("x".into()));
    let error = serde_json::to_string(&token).unwrap_err();
    assert!(
        error.to_string().contains("only as part of a call"),
        "{error}"
    );
    let call = |name, rest| group.call("a", Call::<()>::by_name(name, (&token, rest)));
    fails!(
        group
            .call("a", Call::<()>::by_name("shelve", (&token, Unwritable)))
            .await,
        CallErrorKind::Encode(_)
    );
    fails!(
        call("nothing", Tensor::scalar(0)).await,
        CallErrorKind::UnknownFunction
    );
    fails!(
        call("shelve", Tensor::scalar(0)).await,
        CallErrorKind::BadArguments(_)
    );
    fails!(
        call("shelve", pattern::tensor(65 * MIB, 0)).await,
        CallErrorKind::TooLarge { .. }
    );
    let held = |len| return_after(GATE.name(), token.clone(), pattern::tensor(len, 0));
    drop(held(8));
    drop(group.call("a", held(60 * MIB)));
    fails!(
        group
            .call("a", held(8).timeout(Duration::from_millis(100)))
            .await,
        CallErrorKind::TimedOut
    );
    group.call("a", held(8)).detach();
    let unread = group.call("a", held(8));
    GATE.open();
    group.call("a", held(8)).await.unwrap();
    drop((unread, token));
    freed("x").await;
    group.finish().await;
}

static USERS_LOCK: Mutex<()> = Mutex::new(());

struct Noisy(Agent);

impl Drop for Noisy {
    fn drop(&mut self) {
        event::record("dropping");
        let _held = USERS_LOCK.lock();
        assert_eq!(self.0.call_blocking("server", add(1, 2)), Ok(3));
        drop(self.0.opaque_rref(Token("inner".into())));
    }
}

struct Panicky;

impl Drop for Panicky {
    fn drop(&mut self) {
        panic!("a bug in a destructor");
    }
}

#[expect(clippy::await_holding_lock, reason = "that is the point")]
async fn a_destructor_may_take_a_users_lock_and_make_calls(transport: Transport) {
    let group = pair(transport).await;
    drop(group.opaque_rref(Panicky));
    let held = USERS_LOCK.lock();
    drop(group.opaque_rref(Noisy(group.agent.clone())));
    event::seen("dropping").await;
    assert_eq!(group.remote("server", add(2, 2)).fetch().await, Ok(4));
    assert_eq!(group.rref(5).fetch().await, Ok(5));
    drop(held);
    freed("inner").await;
    group.finish().await;
}

struct Link(
    #[expect(dead_code, reason = "held for its drop")] Token,
    Option<RRef<Link>>,
);

#[function]
fn link(next: Option<RRef<Link>>) -> Link {
    Link(Token("link".into()), next)
}

async fn values_in_cycles_are_freed_at_shutdown_and_later_uses_fail(transport: Transport) {
    let group = pair(transport).await;
    let near = group.remote("driver", link(None));
    let far = group.remote("server", link(Some(near.clone())));
    near.local_mut().await.unwrap().1 = Some(far.clone());
    group.publish("near", &near);
    far.made().await.unwrap();
    group.finish().await;
    assert_eq!(times_freed("link"), 2);
    fails!(far.made().await, CallErrorKind::ShutDown);
    fails!(near.local().await, CallErrorKind::ShutDown);
    fails!(group.rref(1).fetch().await, CallErrorKind::ShutDown);

    let next = Agent::builder("next")
        .world_size(1)
        .store(Arc::new(MemoryStore::new()));
    let next = next.join().await.unwrap();
    let error = fails!(
        next.call("next", Call::<()>::by_name("link", (near,)))
            .await,
        CallErrorKind::Encode(_)
    );
    assert!(error.to_string().contains("another group"), "{error}");
}

async fn a_killed_holder_lets_go_and_its_earlier_release_counts_once(transport: Transport) {
    let group = quartet(transport).await;
    group
        .call("a", order("owner".into(), "own".into()))
        .await
        .unwrap();
    let [released, passed] =
        ["released", "passed"].map(|name| group.remote("owner", token(name.into())));
    group.call("a", name_of(released.clone())).await.unwrap();
    group.call("a", shelve(vec![passed])).await.unwrap();
    group.process("a").kill();
    freed("own").await;
    freed("passed").await;
    assert_eq!(settled(|| times_freed("released")).await, 0);
    drop(released);
    freed("released").await;
}

#[function]
async fn pass_and_die(cx: CallContext, to: String) {
    let token = take_shelved(cx.info().name()).unwrap();
    cx.call(&to, shelve(vec![token]).detached()).detach();
    if to == "b" {
        event::seen_blocking("shelved");
    }
    std::process::abort();
}

async fn a_reference_outlives_a_forwarder_that_dies_in_mid_handoff(transport: Transport) {
    let group = quartet(transport).await;
    group
        .call("a", order("owner".into(), "x".into()))
        .await
        .unwrap();
    fails!(
        group.call("a", pass_and_die("b".into())).await,
        CallErrorKind::PeerDead(_)
    );
    let token = group.call("b", unshelve()).await.unwrap();
    assert_eq!(
        settled(|| times_freed("x")).await + settled(|| times_freed("x")).await,
        0
    );
    assert_eq!(group.call("b", name_of(token)).await.unwrap(), "x");
    freed("x").await;
}

/// The creating call stays in this worker's queue, behind one that fills the window.
#[function]
async fn promise(cx: CallContext) -> RRef<Token> {
    cx.call("owner", wait_at(GATE.name()).detached()).detach();
    cx.remote("owner", token("x".into()))
}

async fn a_value_whose_creator_dies_before_asking_for_it_fails_its_readers(transport: Transport) {
    let creator = Worker::named("a").set("TENSOR_RPC_CALL_WINDOW", 1);
    let group = Group::on(transport)
        .workers(["owner"])
        .worker(creator)
        .linked()
        .await;
    let token = group.call("a", promise()).await.unwrap();
    let reader = token.made();
    group.process("a").kill();
    let error = fails!(reader.await, CallErrorKind::NotMade { .. });
    assert!(
        error
            .to_string()
            .contains("\"a\", which asked for it, is gone"),
        "{error}"
    );
}

async fn a_value_that_was_freed_with_its_last_known_holder_is_gone(transport: Transport) {
    let group = Group::on(transport)
        .workers(["owner", "a", "slow"])
        .linked()
        .await;
    group
        .call("a", order("owner".into(), "x".into()))
        .await
        .unwrap();
    group
        .call_from("a", "slow", "note", "linked")
        .await
        .unwrap();
    group.process("slow").freeze();
    fails!(
        group.call("a", pass_and_die("slow".into())).await,
        CallErrorKind::PeerDead(_)
    );
    freed("x").await;
    group.process("slow").thaw();
    event::seen("shelved").await;
    let token = group.call("slow", unshelve()).await.unwrap();
    fails!(token.made().await, CallErrorKind::Gone);
}

#[test]
fn broken_links_neither_free_a_value_nor_leak_one() {
    scenario(async {
        let workers = ["owner", "a"].map(|name| Worker::named(name).proxied());
        let group = workers
            .into_iter()
            .fold(Group::on(Transport::Tcp), |group, worker| {
                group.worker(worker)
            });
        let group = group.linked().await;
        let tokens: Vec<_> = (0..10)
            .map(|_| group.remote("owner", token("x".into())))
            .collect();
        tokens[9].made().await.unwrap();
        for (round, token) in tokens.iter().enumerate() {
            group.proxy.hold_after(round * 100);
            let passes: Vec<_> = (0..20)
                .map(|_| group.call("a", name_of(token.clone())))
                .collect();
            until("something to be held", || group.proxy.held() > 0).await;
            group.proxy.cut().await;
            group.proxy.heal();
            futures::future::join_all(passes).await;
            assert_recovers(&group, "a").await;
        }
        assert_eq!(settled(|| times_freed("x")).await, 0);
        drop(tokens);
        event::seen_times("freed x", 10).await;
    });
}
