//! Gates that a handler shuts and the driver opens.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use parking_lot::Mutex;
use rpc_core::{Agent, function};
use rpc_testkit::until;
use serde::{Deserialize, Serialize};

use super::functions::linger;
use crate::backend::{Gate, Stream};

static SHUT: Mutex<BTreeMap<u32, Gate>> = Mutex::new(BTreeMap::new());

/// Names a gate in any worker. The driver makes it, and passes it to a handler.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct RemoteGate(u32);

impl RemoteGate {
    pub(super) fn new() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }

    /// The handler's side.
    pub(super) fn shut(self, stream: &Stream) {
        let gate = stream.gate();
        SHUT.lock().insert(self.0, gate);
    }

    /// Waits until a handler of the worker `at` has shut it.
    pub(super) async fn is_shut(self, agent: &Agent, at: &str) {
        agent.call(at, await_gate(self.0)).await.unwrap();
    }

    /// Opens it, once it is shut and whatever ought to wait for it has had time not to.
    pub(super) async fn open(self, agent: &Agent, at: &str) {
        self.is_shut(agent, at).await;
        linger(agent, at).await;
        agent.call(at, open_gate(self.0)).await.unwrap();
    }
}

#[function]
async fn await_gate(name: u32) {
    until("a gate to be shut", || SHUT.lock().contains_key(&name)).await;
}

#[function]
async fn open_gate(name: u32) {
    SHUT.lock().remove(&name).expect("the gate is shut");
}
