//! Memory is reused only once it is dropped and every stream has passed its uses.

use std::sync::Arc;

use rpc_core::{Agent, Device, Tensor, function};
use rpc_testkit::{MIB, until};

use super::functions::{echo, give_back, linger, put, read};
use super::gates::RemoteGate;
use super::tensors::{LEN, bytes_of, filled, filled_with, value};
use super::{Needs, Rig, SERVER, Scope};
use crate::backend::{Tracking, backend, current, side};

scenarios! {
    a_dropped_tensor_waits_for_all_its_readers: Scope::SHARED,
    a_dropped_result_waits_for_the_stream_that_awaited_it: Scope::SHARED,
    a_dropped_argument_waits_for_its_handlers_stream: Scope::SHARED,
    a_tensor_moved_into_a_call_waits_for_its_transfer: Scope::SHARED,
    a_write_in_place_waits_for_earlier_readers: Scope::SHARED,
    foreign_memory_is_released_only_after_its_last_use: Scope::SHARED,
    foreign_memory_that_is_never_used_waits_for_its_producer: Scope::SHARED.needing(Needs::Cuda),
}

/// Overwrites whatever small blocks are free, here and at the server, on and from `source`.
pub(super) async fn churn(agent: &Agent, source: Device) {
    let mut kept = Vec::new();
    for _ in 0..4 {
        let x = filled(source, 0xEE);
        kept.push(side(source).add(&x, 0));
        kept.push(agent.call(SERVER, echo(x.clone())).await.unwrap());
        kept.push(x);
    }
    kept.iter().for_each(|x| assert_eq!(value(x), 0xEE));
}

async fn a_dropped_tensor_waits_for_all_its_readers(rig: &Rig) {
    let group = rig.group().await;
    for (source, received) in itertools::iproduct!(rig.sources(), [false, true]) {
        let mut x = filled(source, 7);
        if received {
            x = group.call(SERVER, echo(x)).await.unwrap();
        }
        let readers = [side(source), side(source)];
        let reads = readers.each_ref().map(|it| (it.gate(), it.add(&x, 1)));
        drop(x);
        // The later reader ends first, so a record of the last use alone would not do.
        for (gate, sum) in reads.into_iter().rev() {
            churn(group, source).await;
            drop(gate);
            assert_eq!(value(&sum), 8);
        }
    }
}

async fn a_dropped_result_waits_for_the_stream_that_awaited_it(rig: &Rig) {
    let group = rig.group().await;
    for source in rig.sources() {
        let reply = group.call(SERVER, echo(filled_with(MIB, source, 7)));
        let consumer = side(source);
        let x = consumer
            .awaiting(reply)
            .await
            .unwrap()
            .narrow(0, 0, LEN)
            .unwrap();
        let (gate, sum) = (consumer.gate(), consumer.add_with(&x, 1, Tracking::None));
        drop(x);
        churn(group, source).await;
        assert!(backend().bytes_in_use(source) >= MIB);
        drop(gate);
        assert_eq!(value(&sum), 8);
    }
}

#[function]
fn keep_sum_behind(gate: RemoteGate, x: Tensor) {
    let stream = current(x.device());
    gate.shut(&stream);
    put(0, stream.add(&x, 1));
}

async fn a_dropped_argument_waits_for_its_handlers_stream(rig: &Rig) {
    let group = rig.group().await;
    for (source, _) in rig.pairs_to_devices() {
        let gate = RemoteGate::new();
        group
            .call(SERVER, keep_sum_behind(gate, filled(source, 7)))
            .await
            .unwrap();
        churn(group, source).await;
        gate.open(group, SERVER).await;
        assert_eq!(value(&group.call(SERVER, give_back(0)).await.unwrap()), 8);
    }
}

async fn a_tensor_moved_into_a_call_waits_for_its_transfer(rig: &Rig) {
    let group = rig.group().await;
    for source in rig.sources() {
        let (x, stream) = (filled(source, 7), side(source));
        let gate = stream.gate();
        let reply = stream.enter(|| group.call(SERVER, read(x)));
        churn(group, source).await;
        drop(gate);
        assert_eq!(reply.await.unwrap(), 7);
    }
}

async fn a_write_in_place_waits_for_earlier_readers(rig: &Rig) {
    let group = rig.group().await;
    for source in rig.sources() {
        let mut x = group.call(SERVER, echo(filled(source, 7))).await.unwrap();
        let (reader, writer) = (side(source), side(source));
        let (gate, sum) = (reader.gate(), reader.add(&x, 1));
        writer.fill(&mut x, 9);
        let reply = group.call(SERVER, read(x));
        linger(group, SERVER).await;
        drop(gate);
        assert_eq!((reply.await.unwrap(), value(&sum)), (9, 8));
    }
}

async fn foreign_memory_is_released_only_after_its_last_use(rig: &Rig) {
    let group = rig.group().await;
    for (source, by_a_call) in itertools::iproduct!(rig.sources(), [false, true]) {
        let (owner, stream) = (Arc::new(()), side(source));
        let x = bytes_of(backend().foreign(source, LEN, owner.clone()));
        stream.fill_untracked(&x, 7);
        let gate = stream.gate();
        let argument = if by_a_call { x } else { stream.add(&{ x }, 0) };
        let reply = stream.enter(|| group.call(SERVER, read(argument)));
        linger(group, SERVER).await;
        assert_eq!(Arc::strong_count(&owner), 2);
        drop(gate);
        assert_eq!(reply.await.unwrap(), 7);
        until("the owner to be dropped", || Arc::strong_count(&owner) == 1).await;
    }
}

async fn foreign_memory_that_is_never_used_waits_for_its_producer(rig: &Rig) {
    let group = rig.group().await;
    for source in rig.sources() {
        let (owner, producer) = (Arc::new(()), side(source));
        let gate = producer.gate();
        drop(producer.enter(|| backend().foreign(source, LEN, owner.clone())));
        linger(group, SERVER).await;
        assert_eq!(Arc::strong_count(&owner), 2);
        drop(gate);
        until("the owner to be dropped", || Arc::strong_count(&owner) == 1).await;
    }
}
