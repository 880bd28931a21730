//! Making, passing, fetching and borrowing values behind references.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, bail};
use rpc_core::{Call, CallContext, CallErrorKind, RRef, Tensor, Transport, function};
use rpc_testkit::{Group, MIB, between_processes, event, fails, on_every_link, pair, pattern};

use crate::functions::{Gate, echo, produce, refuse, wait_at};
use crate::values::*;

const GATE: Gate = Gate("gate");

on_every_link!(
    a_value_stays_with_its_owner_and_is_copied_by_each_fetch,
    a_reference_travels_at_any_depth_and_before_its_value_exists,
    a_local_value_is_wrapped_borrowed_and_changed_on_its_owner_alone,
    a_failed_creation_reaches_every_reader,
    a_creation_that_times_out_fails_its_readers,
    dropping_the_reference_does_not_cancel_its_creation,
    a_value_of_another_type_or_with_no_serde_is_a_clear_error,
    a_published_value_is_found_by_name_and_kept_until_it_is_unpublished,
);
between_processes!(
    a_reader_may_reach_the_owner_before_the_creating_call,
    a_handler_starts_without_a_word_from_the_owner_of_its_references,
    a_dead_owner_is_a_typed_error,
);

async fn trio(transport: Transport) -> Group {
    Group::on(transport)
        .workers(["owner", "third"])
        .linked()
        .await
}

async fn a_value_stays_with_its_owner_and_is_copied_by_each_fetch(transport: Transport) {
    let group = pair(transport).await;
    let x = group.remote("server", produce(3 * MIB, 7));
    assert_eq!((x.owner().name(), x.is_owner()), ("server", false));
    let mut first = x.fetch().await.unwrap();
    first.as_bytes_mut().unwrap().fill(0);
    assert!(pattern::matches(&x.fetch().await.unwrap(), 3 * MIB, 7));
    assert_eq!(event::count("produced"), 1);
    let own = group.remote("driver", produce(8, 1));
    assert!(own.is_owner() && pattern::matches(&own.fetch().wait().unwrap(), 8, 1));
    group.finish().await;
}

#[function]
async fn innermost(mut nest: Nest) -> RRef<Token> {
    loop {
        match nest {
            Nest::Leaf(token) => return token,
            Nest::Branch { mut children } => nest = children.pop().flatten().unwrap(),
        }
    }
}

async fn a_reference_travels_at_any_depth_and_before_its_value_exists(transport: Transport) {
    let group = trio(transport).await;
    let token = group.remote("owner", token_after(GATE.name(), "a".into()));
    let branch = |nest| Nest::Branch {
        children: vec![None, Some(nest)],
    };
    let nest = branch(branch(Nest::Leaf(token.clone())));
    let back = group.call("third", innermost(nest)).await.unwrap();
    assert_eq!(HashSet::from([token, back.clone()]).len(), 1);
    let name = group.call("third", name_of(back));
    GATE.open();
    assert_eq!(name.await.unwrap(), "a");
    freed("a").await;
    group.finish().await;
}

#[function]
async fn sum(numbers: RRef<Vec<u32>>) -> Result<u32> {
    Ok(numbers.fetch().await?.iter().sum())
}

#[function]
fn borrow_elsewhere(numbers: RRef<Vec<u32>>) -> bool {
    numbers.local_blocking().unwrap_err().kind() == &CallErrorKind::NotOwner
}

async fn a_local_value_is_wrapped_borrowed_and_changed_on_its_owner_alone(transport: Transport) {
    let group = pair(transport).await;
    let numbers = group.rref(vec![1u32, 2]);
    assert_eq!(group.call("server", sum(numbers.clone())).await, Ok(3));
    let mut writing = numbers.local_mut().await.unwrap();
    let later = group.call("server", sum(numbers.clone()));
    writing.push(4);
    drop(writing);
    assert_eq!(later.await, Ok(7));
    assert_eq!(*numbers.local().await.unwrap(), [1, 2, 4]);
    assert_eq!(
        group.call("server", borrow_elsewhere(numbers)).await,
        Ok(true)
    );
    group.finish().await;
}

#[function]
async fn failing_token(gate: String) -> Result<Token> {
    Gate(&gate).pass().await;
    bail!("the disk is full")
}

#[function]
fn panicking_token() -> Token {
    panic!("a bug")
}

async fn a_failed_creation_reaches_every_reader(transport: Transport) {
    let group = trio(transport).await;
    let late = group.remote("owner", failing_token(GATE.name()));
    let early_reader = group.call("third", name_of(late.clone()));
    GATE.reached(1).await;
    GATE.open();
    assert!(
        early_reader
            .await
            .unwrap_err()
            .to_string()
            .contains("the disk is full")
    );
    let by_name = |function| Call::<Token>::by_name(function, ());
    for (token, words) in [
        (
            late,
            "\"failing_token\" on \"owner\" failed: the handler failed: the disk is full",
        ),
        (group.remote("owner", panicking_token()), "a bug"),
        (
            group.remote("owner", by_name("nothing")),
            "no such function",
        ),
        (group.remote("owner", by_name("token")), "do not fit"),
        (
            group.remote("owner", Call::by_name("token", 1)),
            "must be a tuple",
        ),
        (
            group.remote("nobody", by_name("token")),
            "on \"nobody\" failed: the group has no such",
        ),
        (
            group.remote("owner/cuda:x", by_name("token")),
            "is not a device",
        ),
        (group.remote("owner/npu:0", by_name("token")), "no plug-in"),
    ] {
        let error = fails!(token.made().await, CallErrorKind::NotMade { .. });
        assert!(error.to_string().contains(words), "{error}");
        let error = group.call("third", name_of(token)).await.unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
    fails!(
        group.remote("owner", refuse()).fetch().await,
        CallErrorKind::NotMade { .. }
    );
    group.finish().await;
}

#[function]
fn blocked_token(gate: String) -> Token {
    Gate(&gate).pass_blocking();
    Token("late".to_owned())
}

async fn a_creation_that_times_out_fails_its_readers(transport: Transport) {
    let group = trio(transport).await;
    for call in [
        token_after(GATE.name(), "never".into()),
        blocked_token(GATE.name()),
    ] {
        let token = group.remote("owner", call.timeout(Duration::from_millis(500)));
        let reader = group.call("third", name_of(token.clone()));
        fails!(token.made().await, CallErrorKind::NotMade { cause, .. } if **cause == CallErrorKind::TimedOut);
        assert!(reader.await.unwrap_err().to_string().contains("never made"));
    }
    GATE.open();
    group.finish().await;
}

async fn dropping_the_reference_does_not_cancel_its_creation(transport: Transport) {
    let group = pair(transport).await;
    drop(group.remote("server", token_after(GATE.name(), "a".into())));
    GATE.reached(1).await;
    GATE.open();
    freed("a").await;
    group.finish().await;
}

async fn a_value_of_another_type_or_with_no_serde_is_a_clear_error(transport: Transport) {
    let group = pair(transport).await;
    let token = group.remote("server", token("a".into()));
    let error = group
        .call("server", Call::<u32>::by_name("sum", (token,)))
        .await
        .unwrap_err();
    assert!(
        error.to_string().contains("Token lacks Serialize"),
        "{error}"
    );
    let numbers = group.rref(vec![1u32]);
    let error = group
        .call("server", Call::<String>::by_name("name_of", (&numbers,)))
        .await
        .unwrap_err();
    assert!(error.to_string().contains("is not to a"), "{error}");
    let tensor_for_reference = Call::<u32>::by_name("sum", (Tensor::scalar(1),));
    fails!(
        group.call("server", tensor_for_reference).await,
        CallErrorKind::BadArguments(_)
    );
    fails!(
        numbers.call(echo(Tensor::scalar(1))).await,
        CallErrorKind::UnknownFunction
    );
    fails!(
        group.opaque_rref(1u8).fetch().await,
        CallErrorKind::Encode(_)
    );
    group.finish().await;
}

#[function]
async fn publish_token(cx: CallContext, name: String) {
    cx.publish(&name, &cx.opaque_rref(Token(name.clone())));
}

#[function]
async fn unpublish(cx: CallContext, name: String) -> bool {
    cx.unpublish(&name)
}

async fn a_published_value_is_found_by_name_and_kept_until_it_is_unpublished(transport: Transport) {
    let group = Group::on(transport).driver(|driver| driver.call_timeout(Duration::from_secs(3)));
    let group = group.workers(["server"]).linked().await;
    let early = group.lookup::<Token>("server", " model\n");
    group
        .call("server", publish_token("model".into()))
        .await
        .unwrap();
    assert_eq!(
        group
            .call("server", name_of(early.await.unwrap()))
            .await
            .unwrap(),
        "model"
    );
    let error = group.lookup::<Token>("server", "modle").await.unwrap_err();
    assert!(
        error
            .to_string()
            .contains("\"modle\" in time; there is [\"model\"]"),
        "{error}"
    );
    assert_eq!(times_freed("model"), 0);
    assert_eq!(
        group.call("server", unpublish("model".into())).await,
        Ok(true)
    );
    freed("model").await;
    group.finish().await;
}

async fn a_reader_may_reach_the_owner_before_the_creating_call(transport: Transport) {
    let group = Group::on(transport).driver(|driver| driver.call_window(1));
    let group = group.workers(["owner", "third"]).linked().await;
    let blocker = group.call("owner", wait_at(GATE.name()));
    let token = group.remote("owner", token("a".into()));
    let name = group.call("third", name_of(token));
    // The creating call is still queued here when the owner hears of the value.
    while group
        .call_from("third", "owner", "owns_nothing", "")
        .await
        .is_ok()
    {}
    GATE.open();
    assert_eq!(name.await.unwrap(), "a");
    blocker.await.unwrap();
    freed("a").await;
}

#[function]
async fn owns_nothing(cx: CallContext, _: String) -> Result<(), String> {
    (cx.owned_values() == 0)
        .then_some(())
        .ok_or("it owns something".into())
}

async fn a_handler_starts_without_a_word_from_the_owner_of_its_references(transport: Transport) {
    let group = trio(transport).await;
    let token = group.remote("owner", token("a".into()));
    token.made().await.unwrap();
    group.process("owner").freeze();
    group.call("third", shelve(vec![token])).await.unwrap();
    group.process("owner").thaw();
    let token = group.call("third", unshelve()).await.unwrap();
    assert_eq!(group.call("third", name_of(token)).await.unwrap(), "a");
    freed("a").await;
}

async fn a_dead_owner_is_a_typed_error(transport: Transport) {
    let group = pair(transport).await;
    let (made, unmade) = (
        group.remote("server", produce(8, 0)),
        group.remote("server", wait_at(GATE.name())),
    );
    made.made().await.unwrap();
    let waiting = unmade.fetch();
    group.process("server").kill();
    fails!(waiting.await, CallErrorKind::PeerDead(_));
    fails!(made.fetch().await, CallErrorKind::PeerDead(_));
    fails!(
        group.remote("server", produce(8, 0)).fetch().await,
        CallErrorKind::PeerDead(_)
    );
}
