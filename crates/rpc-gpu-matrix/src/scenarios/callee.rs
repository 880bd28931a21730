//! A handler's streams: what they follow, whose they are, and what its nested calls follow.

use anyhow::Result;
use futures::future::join_all;
use rpc_core::{CallContext, CallErrorKind, Device, Tensor, function};
use rpc_testkit::{Flavor, Worker, event, fails};

use super::functions::{linger, read};
use super::gates::RemoteGate;
use super::tensors::{filled, place_and_value, value};
use super::{DRIVER, Rig, SERVER, Scope, THIRD, once};
use crate::backend::{current, side};

scenarios! {
    a_handlers_stream_follows_its_arguments: Scope::SHARED,
    a_handler_has_a_stream_of_its_own_on_every_device: Scope::SHARED,
    a_handler_keeps_its_streams_across_waits_and_threads: Scope::SHARED,
    a_handlers_streams_are_put_back_even_if_it_panics: Scope::ALONE.only(once),
    nested_calls_follow_their_handlers_streams: Scope::SHARED,
    a_side_stream_counts_once_the_handler_has_joined_it: Scope::SHARED,
    misusing_a_device_tensor_in_a_handler_is_the_callers_error: Scope::SHARED,
}

#[function]
fn increment_raw(x: Tensor) -> Tensor {
    current(x.device()).add_untracked(&x, 1)
}

#[function]
async fn increment_raw_later(x: Tensor) -> Tensor {
    tokio::task::yield_now().await;
    current(x.device()).add_untracked(&x, 1)
}

async fn a_handlers_stream_follows_its_arguments(rig: &Rig) {
    let group = rig.group().await;
    for ((source, _), to) in itertools::iproduct!(rig.pairs(), [SERVER, DRIVER]) {
        let (mut x, producer) = (filled(source, 0), side(source));
        let gate = producer.gate();
        producer.fill(&mut x, 7);
        let calls = [increment_raw(x.clone()), increment_raw_later(x)];
        let replies = calls.map(|call| group.call(to, call));
        linger(group, to).await;
        drop(gate);
        for reply in replies {
            assert_eq!(value(&reply.await.unwrap()), 8);
        }
    }
}

/// Whether the caller's stream on `device` is another than that of a thread outside any call.
fn has_own_stream(device: Device) -> bool {
    let outside = std::thread::spawn(move || current(device)).join().unwrap();
    !current(device).is(&outside)
}

#[function]
fn has_own_streams(devices: Vec<Device>) -> bool {
    devices.into_iter().all(has_own_stream)
}

async fn a_handler_has_a_stream_of_its_own_on_every_device(rig: &Rig) {
    let call = has_own_streams(rig.cell.all_devices());
    assert!(rig.group().await.call(SERVER, call).await.unwrap());
}

/// Holds its stream, and fills the result on whatever stream it has after its waits.
#[function]
async fn fill_after_waits(
    gate: RemoteGate,
    x: Tensor,
    byte: u8,
    others: usize,
    meeting: String,
) -> Tensor {
    let (stream, x) = (current(x.device()), current(x.device()).add(&x, 0));
    gate.shut(&stream);
    event::record(&meeting);
    // It starts on a handler thread, and goes on as a task, between the other handlers.
    event::seen_times(&meeting, others).await;
    for _ in 0..20 {
        tokio::task::yield_now().await;
        assert!(current(x.device()).is(&stream));
    }
    current(x.device()).fill_untracked(&x, byte);
    x
}

async fn a_handler_keeps_its_streams_across_waits_and_threads(rig: &Rig) {
    let group = rig.group().await;
    for (source, _) in rig.pairs_to_devices() {
        let (x, gates) = (
            filled(source, 0),
            [1, 2, 3].map(|byte| (RemoteGate::new(), byte)),
        );
        let call = |(gate, byte)| fill_after_waits(gate, x.clone(), byte, 3, source.to_string());
        let replies = gates.map(|it| group.call(SERVER, call(it)));
        // The last ends while the others are held, so they have no stream in common.
        for ((gate, byte), reply) in gates.into_iter().zip(replies).rev() {
            gate.open(group, SERVER).await;
            assert_eq!(value(&reply.await.unwrap()), byte);
        }
    }
}

#[function]
async fn panic_as_a_task(device: Device) {
    tokio::task::yield_now().await;
    assert!(has_own_stream(device));
    panic!("on purpose");
}

#[function]
async fn a_spawned_task_has_own_stream(device: Device) -> Result<bool> {
    Ok(tokio::spawn(async move { has_own_stream(device) }).await?)
}

async fn a_handlers_streams_are_put_back_even_if_it_panics(rig: &Rig) {
    // With one thread, the task that looks runs where the handlers did.
    let group = rig
        .pair(Worker::named(SERVER).flavor(Flavor::OneThread))
        .await;
    let panicked = group.call(SERVER, panic_as_a_task(rig.device())).await;
    fails!(panicked, CallErrorKind::Panicked(why) if why == "on purpose");
    let look = group.call(SERVER, a_spawned_task_has_own_stream(rig.device()));
    assert!(!look.await.unwrap());
}

#[function]
async fn fill_and_pass_on(cx: CallContext, gate: RemoteGate, x: Tensor, byte: u8) -> Result<u8> {
    let stream = current(x.device());
    let x = stream.add(&x, 0);
    gate.shut(&stream);
    stream.fill_untracked(&x, byte);
    Ok(cx.call(THIRD, read(x)).await?)
}

async fn nested_calls_follow_their_handlers_streams(rig: &Rig) {
    let (group, pairs) = (rig.group().await, rig.pairs_to_devices());
    let xs: Vec<_> = pairs
        .repeat(2)
        .iter()
        .map(|pair| filled(pair.0, 0))
        .collect();
    let gates: Vec<_> = xs.iter().map(|_| RemoteGate::new()).collect();
    let calls = xs.into_iter().zip(&gates).zip(1..);
    let calls = calls.map(|((x, &gate), byte)| group.call(SERVER, fill_and_pass_on(gate, x, byte)));
    let replies: Vec<_> = calls.collect();
    join_all(gates.iter().map(|gate| gate.open(group, SERVER))).await;
    for (reply, byte) in replies.into_iter().zip(1..) {
        assert_eq!(reply.await.unwrap(), byte);
    }
}

#[function]
fn fill_aside(gate: RemoteGate, device: Device, byte: u8) -> Tensor {
    let (x, aside) = (filled(device, 0), side(device));
    gate.shut(&aside);
    aside.fill_untracked(&x, byte);
    current(device).wait_for(&aside);
    x
}

async fn a_side_stream_counts_once_the_handler_has_joined_it(rig: &Rig) {
    let group = rig.group().await;
    for (source, target) in rig.pairs_to_devices() {
        let gate = RemoteGate::new();
        let reply = group.call(SERVER, fill_aside(gate, target, 7));
        gate.open(group, SERVER).await;
        assert_eq!(place_and_value(&reply.await.unwrap()), (source, 7));
    }
}

#[function]
fn read_in_place(x: Tensor) -> Result<u8> {
    Ok(x.as_bytes()?[0])
}

async fn misusing_a_device_tensor_in_a_handler_is_the_callers_error(rig: &Rig) {
    let group = rig.group().await;
    for (source, target) in rig.pairs_to_devices() {
        let outcome = group.call(SERVER, read_in_place(filled(source, 0))).await;
        fails!(outcome, CallErrorKind::Failed(why) if why.contains(&target.to_string()));
    }
}
