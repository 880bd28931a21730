//! The functions, groups and checked calls that several topics use.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use rpc_core::{
    Agent, AgentBuilder, Call, CallContext, CallErrorKind, Reply, Tensor, Transport, function,
};
use rpc_testkit::{Group, GroupBuilder, Worker, event, fails, pattern};

/// A heartbeat limit that a test can wait out, and that a loaded machine can still meet.
pub(crate) const HEARTBEAT: Duration = Duration::from_secs(2);

#[function]
pub(crate) async fn add(a: u64, b: u64) -> u64 {
    a + b
}

#[function]
pub(crate) async fn echo(x: Tensor) -> Tensor {
    x
}

#[function]
pub(crate) async fn echo_all(xs: Vec<Tensor>) -> Vec<Tensor> {
    xs
}

#[function]
pub(crate) async fn text_len(text: String) -> usize {
    text.len()
}

/// Makes a pattern, and records the event "produced".
#[function]
pub(crate) fn produce(len: usize, seed: usize) -> Tensor {
    event::record("produced");
    pattern::tensor(len, seed)
}

/// Checks that `x` is the pattern `seed`, and answers with the next pattern.
#[function]
pub(crate) fn successor(x: Tensor, len: usize, seed: usize) -> Result<Tensor> {
    ensure!(pattern::matches(&x, len, seed), "{len} bytes came damaged");
    Ok(pattern::tensor(len, seed + 1))
}

/// Records the event `name`.
#[function]
pub(crate) async fn note(name: String) {
    event::record(&name);
}

#[function]
pub(crate) async fn note_with(name: String, _load: Tensor) {
    event::record(&name);
}

#[function]
pub(crate) async fn refuse() -> Result<()> {
    Err(anyhow!("the disk is full").context("cannot save"))
}

/// Waits at the [`Gate`] `gate`.
#[function]
pub(crate) async fn wait_at(gate: String) {
    Gate(&gate).pass().await;
}

#[function]
pub(crate) async fn echo_after(gate: String, x: Tensor) -> Tensor {
    Gate(&gate).pass().await;
    x
}

/// Makes `to` wait at the gate, by a nested call.
#[function]
pub(crate) async fn wait_through(cx: CallContext, to: String, gate: String) -> Result<()> {
    Ok(cx.call(&to, wait_at(gate)).await?)
}

/// Waits at the gate, and holds its thread meanwhile.
#[function]
pub(crate) fn block_at(gate: String) {
    Gate(&gate).pass_blocking();
}

/// Calls back and forth between this worker and `other`, and gives the number of hops.
#[function]
pub(crate) async fn bounce(cx: CallContext, other: String, hops: u32, x: Tensor) -> Result<u32> {
    if hops == 0 {
        return Ok(0);
    }
    let call = bounce(cx.info().name().to_owned(), hops - 1, x);
    Ok(cx.call(&other, call).await? + 1)
}

/// A place where handlers wait until the test opens it, and which counts what became of them.
#[derive(Clone, Copy)]
pub(crate) struct Gate<'a>(pub(crate) &'a str);

impl Gate<'_> {
    fn event(self, what: &str) -> String {
        format!("{} {what}", self.0)
    }

    pub(crate) fn name(self) -> String {
        self.0.to_owned()
    }

    pub(crate) fn open(self) {
        event::record(&self.event("opened"));
    }

    /// How many handlers have arrived.
    pub(crate) fn arrivals(self) -> usize {
        event::count(&self.event("reached"))
    }

    /// Waits until this many handlers have arrived.
    pub(crate) async fn reached(self, times: usize) {
        event::seen_times(&self.event("reached"), times).await;
    }

    /// Waits until a handler has gone through.
    pub(crate) async fn passed(self) {
        event::seen(&self.event("passed")).await;
    }

    /// Waits until a handler has been dropped while it waited.
    pub(crate) async fn abandoned(self) {
        // Well short of the limit at which the handler's own wait would give up and unwind.
        let (limit, name) = (Duration::from_secs(20), self.event("abandoned"));
        rpc_testkit::within(limit, &name, event::seen(&name)).await;
    }

    /// Calls `to`, and returns once its handler waits here.
    pub(crate) async fn hold(self, agent: &Agent, to: &str) -> Reply<()> {
        self.hold_call(agent, to, wait_at(self.name())).await
    }

    /// Sends a `call` that leads here, and returns once it has arrived.
    pub(crate) async fn hold_call(self, agent: &Agent, to: &str, call: Call<()>) -> Reply<()> {
        let before = self.arrivals();
        let reply = agent.call(to, call);
        self.reached(before + 1).await;
        reply
    }

    pub(crate) async fn pass(self) {
        struct RecordOnDrop(String);
        impl Drop for RecordOnDrop {
            fn drop(&mut self) {
                event::record(&self.0);
            }
        }
        let mut outcome = RecordOnDrop(self.event("abandoned"));
        event::record(&self.event("reached"));
        event::seen(&self.event("opened")).await;
        outcome.0 = self.event("passed");
    }

    pub(crate) fn pass_blocking(self) {
        event::record(&self.event("reached"));
        event::seen_blocking(&self.event("opened"));
    }
}

/// A driver and "server" on TCP, with the proxy between them.
pub(crate) fn proxied_pair() -> GroupBuilder {
    Group::on(Transport::Tcp).worker(Worker::named("server").proxied())
}

/// The driver as rank 1 of an `env://` pair whose store is at `master`.
pub(crate) fn guest_of(master: SocketAddr) -> AgentBuilder {
    let builder = Agent::builder("driver").rank(1).world_size(2);
    builder
        .master_addr(master.ip().to_string())
        .master_port(master.port())
}

/// A worker with the short [`HEARTBEAT`] limit.
pub(crate) fn watchful(name: &str) -> Worker {
    Worker::named(name).set("TENSOR_RPC_HEARTBEAT_TIMEOUT", HEARTBEAT.as_secs())
}

/// A group whose driver has the short [`HEARTBEAT`] limit.
pub(crate) fn watchful_group(transport: Transport) -> GroupBuilder {
    Group::on(transport).driver(|driver| driver.heartbeat_timeout(HEARTBEAT))
}

/// Sends `len` bytes to `to` and gets `len` others back, checking both.
pub(crate) async fn exchange(agent: &Agent, to: &str, len: usize, seed: usize) -> Tensor {
    let call = successor(pattern::tensor(len, seed), len, seed);
    let reply = agent.call(to, call).await.unwrap();
    assert!(
        pattern::matches(&reply, len, seed + 1),
        "{len} bytes came back damaged"
    );
    reply
}

/// Panics unless `to` answers a small call.
pub(crate) async fn assert_answers(agent: &Agent, to: &str) {
    assert_eq!(agent.call(to, add(20, 22)).await.unwrap(), 42);
}

/// Panics unless `to` answers again. One call may still meet the link that was cut.
pub(crate) async fn assert_recovers(agent: &Agent, to: &str) {
    let first = agent.call(to, add(0, 0)).await;
    if first.is_err() {
        fails!(first, CallErrorKind::LinkBroken(_));
    }
    assert_answers(agent, to).await;
}
