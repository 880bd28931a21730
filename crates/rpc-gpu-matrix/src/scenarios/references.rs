//! Values that stay with their owner while their kernels run: every use of one follows those.

use anyhow::Result;
use futures::future::join_all;
use rpc_core::{CallContext, CallErrorKind, Device, RRef, Tensor, function, object};
use rpc_testkit::{MIB, Worker, fails};

use super::functions::{echo, exchange, linger, make};
use super::gates::RemoteGate;
use super::tensors::{filled, is_patterned, patterned, place_and_value, value};
use super::{DRIVER, Rig, SERVER, Scope, THIRD, few_processes, simplest, takes_ipc};
use crate::backend::{current, side};
use crate::matrix::Link;

scenarios! {
    a_value_is_made_on_the_target_and_fetched_to_the_source: Scope::SHARED,
    a_fetch_follows_the_kernel_that_makes_the_value: Scope::SHARED,
    a_callee_or_a_third_worker_may_fetch_a_value_that_is_still_running: Scope::SHARED,
    an_owner_may_use_a_value_that_is_still_running: Scope::SHARED,
    changes_to_a_value_take_effect_in_the_order_sent: Scope::SHARED,
    a_change_in_place_waits_for_an_earlier_fetch_and_reader: Scope::SHARED,
    a_fetch_takes_the_fetchers_map_and_fails_without_one: Scope::ALONE
        .only(|cell| simplest(cell) && cell.link != Link::Local),
    references_that_fill_the_arena_stall_nobody: Scope::ALONE
        .only(|cell| few_processes(cell) && takes_ipc(cell))
        .with(&[("TENSOR_RPC_CUDA_ARENA_SIZE", "32MiB")]),
}

/// Returns while the result's kernel is held.
#[function]
fn increment_behind(gate: RemoteGate, x: Tensor) -> Tensor {
    let stream = current(x.device());
    gate.shut(&stream);
    stream.add(&x, 1)
}

/// Where the value arrives when this worker fetches it.
#[function]
fn inspect_fetched(x: RRef<Tensor>) -> Result<(Device, u8)> {
    Ok(place_and_value(&x.fetch().wait()?))
}

#[function]
fn inspect_local(x: RRef<Tensor>) -> Result<(Device, u8)> {
    Ok(place_and_value(&*x.local_blocking()?))
}

async fn a_value_is_made_on_the_target_and_fetched_to_the_source(rig: &Rig) {
    let group = rig.group().await;
    for ((source, target), owner) in itertools::iproduct!(rig.pairs(), [SERVER, DRIVER]) {
        let x = group.remote(owner, echo(filled(source, 7)));
        assert_eq!(
            group.call(owner, inspect_local(x.clone())).await.unwrap(),
            (target, 7)
        );
        assert_eq!(place_and_value(&x.fetch().await.unwrap()), (source, 7));
    }
}

async fn a_fetch_follows_the_kernel_that_makes_the_value(rig: &Rig) {
    let group = rig.group().await;
    for (source, _) in rig.pairs_to_devices() {
        let (gate, consumer) = (RemoteGate::new(), side(source));
        let x = group.remote(SERVER, increment_behind(gate, filled(source, 7)));
        let consume = async { consumer.add_untracked(&x.fetch().await.unwrap(), 1) };
        let (sum, ()) = tokio::join!(consumer.awaiting(consume), gate.open(group, SERVER));
        assert_eq!(place_and_value(&sum), (source, 9));
    }
}

async fn a_callee_or_a_third_worker_may_fetch_a_value_that_is_still_running(rig: &Rig) {
    let (group, back) = (rig.group().await, rig.cell.device_map().inverse());
    for (source, _) in rig.pairs_to_devices() {
        let gate = RemoteGate::new();
        let x = group.remote(SERVER, increment_behind(gate, filled(source, 7)));
        let relayed = group.call(THIRD, inspect_fetched(x));
        gate.open(group, SERVER).await;
        assert_eq!(relayed.await.unwrap(), (source, 8));
    }
    for device in rig.sources() {
        let (mut x, producer) = (filled(device, 0), side(device));
        let gate = producer.gate();
        producer.fill(&mut x, 7);
        let fetched = group.call(SERVER, inspect_fetched(group.rref(x)));
        linger(group, SERVER).await;
        drop(gate);
        assert_eq!(fetched.await.unwrap(), (back.get(device).unwrap(), 7));
    }
}

/// It has no serde, so nothing can find its tensor by serializing it.
struct Register(Tensor);

#[function]
fn new_register(x: Tensor) -> Register {
    Register(x)
}

#[object]
impl Register {
    /// Each change is held by its own gate, on its own call's stream.
    fn set_behind(&mut self, gate: RemoteGate, byte: u8) {
        let stream = current(self.0.device());
        gate.shut(&stream);
        stream.fill(&mut self.0, byte);
    }

    fn set(&mut self, byte: u8) {
        current(self.0.device()).fill(&mut self.0, byte);
    }

    async fn add_after_a_wait(&mut self, addend: u8) {
        tokio::task::yield_now().await;
        self.0 = current(self.0.device()).add(&self.0, addend);
    }

    fn get(&self) -> Tensor {
        self.0.clone()
    }

    fn increment_behind(&self, gate: RemoteGate) -> Tensor {
        let stream = current(self.0.device());
        gate.shut(&stream);
        stream.add(&self.0, 1)
    }
}

#[function]
async fn wrap_running(cx: CallContext, gate: RemoteGate, x: Tensor) -> RRef<Register> {
    let stream = current(x.device());
    gate.shut(&stream);
    cx.opaque_rref(Register(stream.add(&x, 1)))
}

#[function]
async fn increment_local(register: RRef<Register>) -> Result<Tensor> {
    let register = register.local().await?;
    Ok(current(register.0.device()).add(&register.0, 1))
}

async fn an_owner_may_use_a_value_that_is_still_running(rig: &Rig) {
    let group = rig.group().await;
    for (source, _) in rig.pairs_to_devices() {
        let gate = RemoteGate::new();
        let register = group
            .call(SERVER, wrap_running(gate, filled(source, 7)))
            .await
            .unwrap();
        let sum = group.call(SERVER, increment_local(register));
        gate.open(group, SERVER).await;
        assert_eq!(place_and_value(&sum.await.unwrap()), (source, 9));
    }
}

async fn changes_to_a_value_take_effect_in_the_order_sent(rig: &Rig) {
    let group = rig.group().await;
    for (source, _) in rig.pairs_to_devices() {
        let register = group.remote(SERVER, new_register(filled(source, 0)));
        let gates = [RemoteGate::new(), RemoteGate::new()];
        let changes = [
            register.set_behind(gates[0], 10),
            register.set_behind(gates[1], 20),
            register.add_after_a_wait(3),
        ];
        join_all(changes).await.into_iter().for_each(Result::unwrap);
        let result = register.get();
        for gate in gates.into_iter().rev() {
            gate.open(group, SERVER).await;
        }
        assert_eq!(value(&result.await.unwrap()), 23);
    }
}

async fn a_change_in_place_waits_for_an_earlier_fetch_and_reader(rig: &Rig) {
    let group = rig.group().await;
    for (source, _) in rig.pairs_to_devices() {
        let register = group.remote(SERVER, new_register(filled(source, 0)));
        let gates = [RemoteGate::new(), RemoteGate::new()];
        register.set_behind(gates[0], 7).await.unwrap();
        let fetched = register.get();
        register.set(10).await.unwrap();
        gates[0].open(group, SERVER).await;
        assert_eq!(value(&fetched.await.unwrap()), 7);

        let read = register.remote().increment_behind(gates[1]);
        register.set(20).await.unwrap();
        let last = register.get();
        gates[1].open(group, SERVER).await;
        assert_eq!(value(&last.await.unwrap()), 20);
        assert_eq!(value(&read.fetch().await.unwrap()), 11);
    }
}

async fn a_fetch_takes_the_fetchers_map_and_fails_without_one(rig: &Rig) {
    let (device, cpu) = (rig.device(), Device::CPU);
    let third =
        Worker::named(THIRD).set("TENSOR_RPC_DEVICE_MAPS", format!("cpu={SERVER}/{device}"));
    let group = rig
        .start(rig.builder().workers([SERVER]).worker(third))
        .await;
    let x = group.remote(SERVER, make(device, 7));
    fails!(
        x.fetch().await,
        CallErrorKind::Unmapped {
            in_result: true,
            ..
        }
    );
    assert_eq!(
        group.call(THIRD, inspect_fetched(x)).await.unwrap(),
        (cpu, 7)
    );

    let unsent = group.remote(SERVER, echo(filled(device, 7)));
    let error = fails!(unsent.fetch().await, CallErrorKind::NotMade { .. });
    assert!(
        error
            .to_string()
            .contains(&format!("cannot send a {device} tensor")),
        "{error}"
    );
    exchange(&group, cpu, MIB, 0).await;
}

async fn references_that_fill_the_arena_stall_nobody(rig: &Rig) {
    const LARGE: usize = 4 * MIB;
    let (group, source) = (rig.pair(Worker::named(SERVER)).await, rig.device());
    let keep = |seed| group.remote(SERVER, echo(patterned(source, LARGE, seed)));
    let kept: Vec<_> = (0..16).map(keep).collect();
    join_all(kept.iter().map(RRef::made))
        .await
        .into_iter()
        .for_each(Result::unwrap);
    exchange(&group, source, LARGE, 99).await;
    for (seed, x) in kept.into_iter().enumerate() {
        assert!(is_patterned(&x.fetch().await.unwrap(), LARGE, seed));
    }
    rig.assert_all_is_released(&group).await;
}
