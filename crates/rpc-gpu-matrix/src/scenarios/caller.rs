//! What a call's tensors follow on the caller's side.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::join_all;
use rpc_core::{Agent, Device, Tensor};
use rpc_testkit::{KIB, MIB};

use super::functions::{echo, linger, read};
use super::rig::prepare;
use super::tensors::{LEN, bytes_of, filled, filled_with, value};
use super::{DRIVER, Rig, SERVER, Scope, simplest};
use crate::backend::{backend, current, side};

scenarios! {
    a_call_follows_the_callers_stream_as_it_was_at_the_call: Scope::SHARED,
    a_call_follows_the_default_stream: Scope::SHARED,
    a_call_follows_the_stream_that_wrote_its_tensor: Scope::SHARED,
    a_call_follows_every_stream_that_wrote_one_of_its_tensors: Scope::SHARED,
    a_held_call_blocks_no_thread_and_no_other_call: Scope::SHARED,
    a_write_after_the_call_does_not_reach_the_callee: Scope::SHARED,
    foreign_memory_may_change_once_the_call_has_returned: Scope::SHARED,
    foreign_memory_may_change_while_its_call_waits_for_a_link: Scope::ALONE.only(simplest),
    a_strided_view_is_compacted_after_its_producer: Scope::SHARED,
    calls_from_many_streams_each_follow_their_own: Scope::SHARED,
}

async fn a_call_follows_the_callers_stream_as_it_was_at_the_call(rig: &Rig) {
    let group = rig.group().await;
    for (source, to) in itertools::iproduct!(rig.sources(), [SERVER, DRIVER]) {
        let (x, stream) = (filled(source, 0), side(source));
        let before = stream.gate();
        stream.fill_untracked(&x, 7);
        let reply = stream.enter(|| group.call(to, read(x)));
        let _after = stream.gate();
        linger(group, to).await;
        drop(before);
        assert_eq!(reply.await.unwrap(), 7);
    }
}

async fn a_call_follows_the_default_stream(rig: &Rig) {
    let group = rig.group().await;
    for source in rig.sources() {
        let (x, stream) = (filled(source, 0), current(source));
        let gate = stream.gate();
        stream.fill_untracked(&x, 7);
        let reply = group.call(SERVER, read(x));
        linger(group, SERVER).await;
        drop(gate);
        assert_eq!(reply.await.unwrap(), 7);
    }
}

async fn a_call_follows_the_stream_that_wrote_its_tensor(rig: &Rig) {
    let group = rig.group().await;
    for (source, len) in itertools::iproduct!(rig.sources(), [LEN, MIB]) {
        let (mut x, producer) = (filled_with(len, source, 0), side(source));
        let gate = producer.gate();
        producer.fill(&mut x, 7);
        let reply = group.call(SERVER, read(x));
        linger(group, SERVER).await;
        drop(gate);
        assert_eq!(reply.await.unwrap(), 7);
    }
}

#[rpc_core::function]
fn read_all(xs: Vec<Tensor>) -> Vec<u8> {
    xs.iter().map(value).collect()
}

async fn a_call_follows_every_stream_that_wrote_one_of_its_tensors(rig: &Rig) {
    let group = rig.group().await;
    let sources = rig.sources().repeat(2);
    let mut xs: Vec<_> = sources.iter().map(|&source| filled(source, 0)).collect();
    let producers: Vec<_> = sources.into_iter().map(side).collect();
    let gates: Vec<_> = producers.iter().map(|producer| producer.gate()).collect();
    for ((producer, x), byte) in producers.iter().zip(&mut xs).zip(1..) {
        producer.fill(x, byte);
    }
    let reply = group.call(SERVER, read_all(xs));
    for gate in gates {
        linger(group, SERVER).await;
        drop(gate);
    }
    assert_eq!(
        reply.await.unwrap(),
        Vec::from_iter(1..=producers.len() as u8)
    );
}

async fn a_held_call_blocks_no_thread_and_no_other_call(rig: &Rig) {
    let group = rig.group().await;
    for source in rig.sources() {
        let (mut x, free, producer) = (filled(source, 0), filled(source, 1), side(source));
        let gate = producer.gate();
        producer.fill(&mut x, 7);
        let mut held = producer.enter(|| group.call(SERVER, read(x)));
        linger(group, SERVER).await;
        assert_eq!(value(&group.call(SERVER, echo(free)).await.unwrap()), 1);
        assert!((&mut held).now_or_never().is_none());
        drop(gate);
        assert_eq!(held.await.unwrap(), 7);
    }
}

async fn a_write_after_the_call_does_not_reach_the_callee(rig: &Rig) {
    let group = rig.group().await;
    for (source, same_stream) in itertools::iproduct!(rig.sources(), [true, false]) {
        let (mut x, producer, other) = (filled(source, 0), side(source), side(source));
        let gate = producer.gate();
        producer.fill(&mut x, 7);
        let reply = group.call(SERVER, read(x.clone()));
        if same_stream { &producer } else { &other }.fill(&mut x, 9);
        linger(group, SERVER).await;
        drop(gate);
        assert_eq!((reply.await.unwrap(), value(&x)), (7, 9));
    }
}

async fn overwrite_foreign_memory_after_a_call(agent: &Agent, source: Device, len: usize) {
    let (x, stream) = (
        bytes_of(backend().foreign(source, len, Arc::default())),
        side(source),
    );
    let gate = stream.gate();
    stream.fill_untracked(&x, 7);
    let reply = stream.enter(|| agent.call(SERVER, read(x.clone())));
    stream.fill_untracked(&x, 9);
    linger(agent, SERVER).await;
    drop(gate);
    assert_eq!(stream.enter(|| value(&x)), 9);
    assert_eq!(reply.await.unwrap(), 7);
}

async fn foreign_memory_may_change_once_the_call_has_returned(rig: &Rig) {
    for (source, len) in itertools::iproduct!(rig.sources(), [LEN, MIB]) {
        overwrite_foreign_memory_after_a_call(rig.group().await, source, len).await;
    }
}

async fn foreign_memory_may_change_while_its_call_waits_for_a_link(rig: &Rig) {
    let builder = rig.builder().device_maps(&rig.cell.maps_for(&[SERVER]));
    let group = builder.workers([SERVER]).start().await;
    group.call(DRIVER, prepare(rig.sources())).await.unwrap();
    overwrite_foreign_memory_after_a_call(&group, rig.device(), LEN).await;
    assert_eq!(rig.assert_paths(&group, SERVER), rig.pairs());
}

async fn a_strided_view_is_compacted_after_its_producer(rig: &Rig) {
    let group = rig.group().await;
    for (source, tracked) in itertools::iproduct!(rig.sources(), [true, false]) {
        let (mut x, stream) = (filled_with(64 * KIB, source, 0), side(source));
        let gate = stream.gate();
        let send = |x: &Tensor| group.call(SERVER, read(x.step(0, KIB).unwrap()));
        let reply = if tracked {
            stream.fill(&mut x, 7);
            send(&x)
        } else {
            stream.fill_untracked(&x, 7);
            stream.enter(|| send(&x))
        };
        linger(group, SERVER).await;
        drop(gate);
        assert_eq!(reply.await.unwrap(), 7);
    }
}

async fn calls_from_many_streams_each_follow_their_own(rig: &Rig) {
    let (group, sources) = (rig.group().await, rig.sources());
    let lanes = sources.iter().cycle().take(20);
    let lanes: Vec<_> = lanes.map(|&on| (filled(on, 0), side(on))).collect();
    let (mut gates, mut replies) = (Vec::new(), Vec::new());
    for ((x, stream), byte) in lanes.into_iter().zip(1..) {
        gates.push(stream.gate());
        stream.fill_untracked(&x, byte);
        replies.push(stream.enter(|| group.call(SERVER, read(x))));
    }
    linger(group, SERVER).await;
    gates.into_iter().rev().for_each(drop);
    let bytes: Vec<_> = join_all(replies)
        .await
        .into_iter()
        .map(Result::unwrap)
        .collect();
    assert_eq!(bytes, Vec::from_iter(1..=20));
}
