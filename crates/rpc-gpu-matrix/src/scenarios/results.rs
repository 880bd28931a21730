//! What a reply follows, and what follows a reply.

use std::collections::BTreeMap;

use anyhow::Result;
use rpc_core::{CallContext, Device, Tensor, function};
use rpc_testkit::{KIB, MIB};
use serde::{Deserialize, Serialize};

use super::functions::{echo, linger, make_behind};
use super::gates::RemoteGate;
use super::tensors::{LEN, filled, filled_with, place_and_value, value};
use super::{DRIVER, Rig, SERVER, Scope, THIRD};
use crate::backend::{current, side};

scenarios! {
    a_reply_follows_its_handlers_stream: Scope::SHARED,
    a_reply_follows_the_streams_that_wrote_its_tensors_at_any_depth: Scope::SHARED,
    a_view_of_a_result_that_is_still_running_arrives_whole: Scope::SHARED,
    a_result_moved_to_another_device_follows_its_producer: Scope::SHARED,
    a_handler_may_compute_on_a_nested_result_that_is_still_running: Scope::SHARED,
    awaiting_a_reply_orders_the_consumers_stream: Scope::SHARED,
    each_consumer_of_a_result_follows_it: Scope::SHARED,
    a_host_read_waits_for_the_tensor: Scope::SHARED,
}

async fn a_reply_follows_its_handlers_stream(rig: &Rig) {
    let group = rig.group().await;
    for ((source, target), len) in itertools::iproduct!(rig.pairs_to_devices(), [LEN, MIB]) {
        let gate = RemoteGate::new();
        let reply = group.call(SERVER, make_behind(gate, target, len, 7));
        gate.open(group, SERVER).await;
        assert_eq!(place_and_value(&reply.await.unwrap()), (source, 7));
    }
}

#[derive(Serialize, Deserialize)]
struct Batch {
    alone: Tensor,
    nested: BTreeMap<String, Vec<Option<Tensor>>>,
}

/// The handler's own stream knows of neither fill.
#[function]
fn make_aside(gates: [RemoteGate; 2], device: Device) -> Batch {
    let mut parts = [(); 2].map(|()| (filled(device, 0), side(device)));
    for (((x, aside), gate), byte) in parts.iter_mut().zip(gates).zip(1..) {
        gate.shut(aside);
        aside.fill(x, byte);
    }
    let [(alone, _), (inner, _)] = parts;
    let nested = [("key".to_owned(), vec![None, Some(inner)])].into();
    Batch { alone, nested }
}

async fn a_reply_follows_the_streams_that_wrote_its_tensors_at_any_depth(rig: &Rig) {
    let group = rig.group().await;
    for (source, target) in rig.pairs_to_devices() {
        let gates = [RemoteGate::new(), RemoteGate::new()];
        let reply = group.call(SERVER, make_aside(gates, target));
        for gate in gates {
            gate.open(group, SERVER).await;
        }
        let Batch { alone, nested } = reply.await.unwrap();
        assert_eq!(place_and_value(&alone), (source, 1));
        assert_eq!(
            place_and_value(nested["key"][1].as_ref().unwrap()),
            (source, 2)
        );
    }
}

#[function]
fn make_views_behind(gate: RemoteGate, device: Device) -> Result<[Tensor; 2]> {
    let ([x, y], stream) = (
        [(); 2].map(|()| filled_with(64 * KIB, device, 0)),
        current(device),
    );
    gate.shut(&stream);
    stream.fill_untracked(&x, 7);
    stream.fill_untracked(&y, 8);
    Ok([x.narrow(0, 1001, LEN)?, y.step(0, KIB)?])
}

async fn a_view_of_a_result_that_is_still_running_arrives_whole(rig: &Rig) {
    let group = rig.group().await;
    for (_, target) in rig.pairs_to_devices() {
        let gate = RemoteGate::new();
        let reply = group.call(SERVER, make_views_behind(gate, target));
        gate.open(group, SERVER).await;
        assert_eq!(reply.await.unwrap().each_ref().map(value), [7, 8]);
    }
}

#[function]
fn make_and_move(gate: RemoteGate, from: Device, to: Device) -> Result<Tensor> {
    let (x, stream) = (filled(from, 0), current(from));
    gate.shut(&stream);
    stream.fill_untracked(&x, 7);
    Ok(x.to_device(to)?)
}

async fn a_result_moved_to_another_device_follows_its_producer(rig: &Rig) {
    let group = rig.group().await;
    for (source, target) in rig.pairs() {
        let gate = RemoteGate::new();
        let reply = group.call(SERVER, make_and_move(gate, rig.device(), target));
        gate.open(group, SERVER).await;
        assert_eq!(place_and_value(&reply.await.unwrap()), (source, 7));
    }
}

#[function]
async fn increment_thirds(cx: CallContext, gate: RemoteGate, device: Device) -> Result<Tensor> {
    let x = cx.call(THIRD, make_behind(gate, device, LEN, 7)).await?;
    Ok(current(x.device()).add_untracked(&x, 1))
}

async fn a_handler_may_compute_on_a_nested_result_that_is_still_running(rig: &Rig) {
    let group = rig.group().await;
    for device in rig.cell.all_devices() {
        let gate = RemoteGate::new();
        let reply = group.call(SERVER, increment_thirds(gate, device));
        gate.open(group, THIRD).await;
        assert_eq!(value(&reply.await.unwrap()), 8);
    }
}

async fn awaiting_a_reply_orders_the_consumers_stream(rig: &Rig) {
    let group = rig.group().await;
    for ((source, target), to) in itertools::iproduct!(rig.pairs_to_devices(), [SERVER, DRIVER]) {
        let consumer = side(source);
        let consume = |x: Result<Tensor, _>| consumer.add_untracked(&x.unwrap(), 1);

        let gate = RemoteGate::new();
        let reply = group.call(to, make_behind(gate, target, LEN, 7));
        let (sum, ()) = tokio::join!(
            consumer.awaiting(async { consume(reply.await) }),
            gate.open(group, to)
        );
        assert_eq!(value(&sum), 8);

        // This one is there before anybody waits for it.
        let reply = group.call(to, echo(filled(source, 3)));
        linger(group, to).await;
        assert_eq!(value(&consume(consumer.enter(|| reply.wait()))), 4);
    }
}

async fn each_consumer_of_a_result_follows_it(rig: &Rig) {
    let group = rig.group().await;
    for (source, target) in rig.pairs_to_devices() {
        let (gate, consumers) = (RemoteGate::new(), [(side(source), 1), (side(source), 2)]);
        let reply = group.call(SERVER, make_behind(gate, target, LEN, 7));
        let consume = async {
            let x = reply.await.unwrap();
            consumers.map(|(stream, addend)| stream.add(&x, addend))
        };
        let (sums, ()) = tokio::join!(consume, gate.open(group, SERVER));
        assert_eq!(sums.each_ref().map(value), [8, 9]);
    }
}

async fn a_host_read_waits_for_the_tensor(rig: &Rig) {
    let group = rig.group().await;
    for source in rig.sources() {
        let (mut x, producer) = (filled(source, 0), side(source));
        let gate = producer.gate();
        producer.fill(&mut x, 7);
        let reader = tokio::task::spawn_blocking(move || value(&x));
        linger(group, SERVER).await;
        assert!(!reader.is_finished());
        drop(gate);
        assert_eq!(reader.await.unwrap(), 7);
    }
}
