//! The functions and checked calls that several topics use.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use rpc_core::{Agent, CallErrorKind, Device, Tensor, function};
use rpc_testkit::fails;

use super::SERVER;
use super::gates::RemoteGate;
use super::tensors::{filled, filled_with, is_patterned, patterned, place_and_value, value};
use crate::backend::current;

/// What workers keep between calls. Only the server does.
static KEPT: Mutex<BTreeMap<usize, Tensor>> = Mutex::new(BTreeMap::new());

#[function]
pub(super) async fn ping() {}

#[function]
pub(super) async fn echo(x: Tensor) -> Tensor {
    x
}

#[function]
pub(super) async fn echo_all(xs: Vec<Tensor>) -> Vec<Tensor> {
    xs
}

/// The byte that fills `x`.
#[function]
pub(super) fn read(x: Tensor) -> u8 {
    value(&x)
}

#[function]
pub(super) fn inspect(x: Tensor) -> (Device, u8) {
    place_and_value(&x)
}

#[function]
pub(super) fn make(device: Device, byte: u8) -> Tensor {
    filled(device, byte)
}

/// Returns while the result's fill is held, and only the handler's stream knows of it.
#[function]
pub(super) fn make_behind(gate: RemoteGate, device: Device, len: usize, byte: u8) -> Tensor {
    let (x, stream) = (filled_with(len, device, 0), current(device));
    gate.shut(&stream);
    stream.fill_untracked(&x, byte);
    x
}

/// Checks that `x` is the pattern `seed`, and answers with the next pattern.
#[function]
pub(super) fn successor(x: Tensor, len: usize, seed: usize) -> Result<Tensor> {
    ensure!(is_patterned(&x, len, seed), "{len} bytes came damaged");
    Ok(patterned(x.device(), len, seed + 1))
}

#[function]
pub(super) async fn keep(key: usize, x: Tensor) {
    put(key, x);
}

pub(super) fn put(key: usize, x: Tensor) {
    KEPT.lock().insert(key, x);
}

#[function]
pub(super) async fn give_back(key: usize) -> Tensor {
    KEPT.lock().remove(&key).expect("it was kept")
}

/// Sends `len` bytes from `source` to the server and gets others back, checking both.
pub(super) async fn exchange(agent: &Agent, source: Device, len: usize, seed: usize) -> Tensor {
    let call = successor(patterned(source, len, seed), len, seed);
    let reply = agent.call(SERVER, call).await.unwrap();
    assert_eq!(reply.device(), source);
    assert!(
        is_patterned(&reply, len, seed + 1),
        "{len} bytes came back damaged"
    );
    reply
}

/// Makes a few calls that involve no device. A transfer that ignored a gate would pass it meanwhile.
pub(super) async fn linger(agent: &Agent, to: &str) {
    for _ in 0..4 {
        agent.call(to, ping()).await.unwrap();
    }
}

/// Panics unless the server answers again. One call may still meet the link that broke.
pub(super) async fn assert_recovers(agent: &Agent) {
    let first = agent.call(SERVER, ping()).await;
    if first.is_err() {
        fails!(first, CallErrorKind::LinkBroken(_));
    }
    agent.call(SERVER, ping()).await.unwrap();
}
