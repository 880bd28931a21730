//! Handing a message's gradients back to its sender, in a backward pass.
//!
//! A sender claims the gradients of all its messages as its part of the pass begins, each by a call.
//! The receiver parks those calls without the GIL, and the thread that computes a gradient answers. So
//! each crossing takes one frame, from one engine's thread straight to the other's.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use rpc_core::CallErrorKind;
use rpc_core::binding::{Duty, Raw};
use rustc_hash::FxHashMap;

use crate::codec::{self, Dialect};
use crate::interpreter::{self, python};
use crate::tensor::on_own_streams;
use crate::worker::Worker;

/// How long a claim waits for its pass to be started by that pass's leader.
const GRACE: Duration = Duration::from_millis(100);

/// A context, and a pass in it.
pub(crate) type PassKey = [u64; 2];
/// A message's sender, and its number there.
type MessageKey = (String, u64);

/// The desks of a worker's passes. Each lasts as long as Python keeps its pass.
#[derive(Default)]
pub(crate) struct Desks(Mutex<FxHashMap<PassKey, Weak<Mutex<Trays>>>>);

#[derive(Default)]
struct Trays {
    has_started: bool,
    claims: FxHashMap<MessageKey, Duty>,
    /// Gradients that came before their claim.
    ready: FxHashMap<MessageKey, Gradients>,
    /// Once the pass has ended: what further claims are told.
    ending: Option<String>,
}

struct Gradients {
    by_index: Py<PyAny>,
    /// Where the GPUs' streams were as each came.
    marks: Py<PyAny>,
}

/// Where one pass leaves its gradients. Its lock is never held while Python code runs.
#[pyclass(frozen, module = "tensor_rpc._native")]
pub(crate) struct Desk {
    worker: Arc<Worker>,
    trays: Arc<Mutex<Trays>>,
}

impl Desk {
    pub(crate) fn open(worker: &Arc<Worker>, pass: PassKey) -> Self {
        let (trays, mut desks) = (Arc::default(), worker.desks.0.lock());
        desks.retain(|_, desk| desk.strong_count() > 0);
        desks.insert(pass, Arc::downgrade(&trays));
        let worker = worker.clone();
        Self { worker, trays }
    }
}

#[pymethods]
impl Desk {
    /// True for the one thread that is to run the pass.
    fn start(&self) -> bool {
        !std::mem::replace(&mut self.trays.lock().has_started, true)
    }

    fn offer(&self, py: Python<'_>, message: MessageKey, by_index: Py<PyAny>, marks: Py<PyAny>) {
        let (gradients, mut trays) = (Gradients { by_index, marks }, self.trays.lock());
        if let Some(claim) = trays.claims.remove(&message) {
            drop(trays);
            gradients.send(py, &self.worker, claim);
        } else {
            trays.ready.insert(message, gradients);
        }
    }

    /// No more gradients come, for this reason.
    fn end(&self, why: &str) {
        let mut trays = self.trays.lock();
        trays.ending = Some(why.to_owned());
        let claims = std::mem::take(&mut trays.claims);
        drop(trays);
        (claims.into_values()).for_each(|claim| claim.reply(codec::text(why)));
    }
}

impl Gradients {
    fn send(self, py: Python<'_>, worker: &Worker, claim: Duty) {
        let encode = || {
            if worker.has_devices {
                python!(py, "tensor_rpc._cuda", "follow")?.call1((self.marks,))?;
            }
            codec::encode(worker, self.by_index.bind(py), Dialect::Python, None)
        };
        match encode() {
            Ok(gradients) => drop(gradients.send(|raw| claim.reply(raw))),
            Err(error) => claim.fail(CallErrorKind::Failed(error.to_string())),
        }
    }
}

/// The arguments of a claim. Its result is the gradients by index, or why there will be none.
pub(crate) fn claim([context, pass]: PassKey, number: u64) -> Raw {
    let mut raw = Raw::default();
    (raw.payload_mut()).extend([context, pass, number].map(u64::to_le_bytes).as_flattened());
    raw
}

pub(crate) fn serve_claim(worker: &Worker, mut claim: Duty, raw: &Raw) {
    let (&[context, pass, number], []) = raw.payload().as_chunks::<8>() else {
        return claim.fail(CallErrorKind::BadArguments("it is no claim".to_owned()));
    };
    let [context, pass, number] = [context, pass, number].map(u64::from_le_bytes);
    let desk = worker.desks.0.lock().get(&[context, pass]).cloned();
    let Some(trays) = desk.as_ref().and_then(Weak::upgrade) else {
        let why = format!("the autograd context {context} was released during its backward pass");
        return claim.reply(codec::text(&why));
    };
    let (message, mut trays) = (
        (claim.context().caller().name().to_owned(), number),
        trays.lock(),
    );
    if let Some(gradients) = trays.ready.remove(&message) {
        drop(trays);
        interpreter::attach(|py| on_own_streams(py, worker, || gradients.send(py, worker, claim)));
    } else if let Some(why) = trays.ending.as_deref().map(codec::text) {
        drop(trays);
        claim.reply(why);
    } else {
        claim.postpone();
        if !trays.has_started && trays.claims.is_empty() {
            tokio::spawn(start_if_forgotten(
                [context, pass],
                desk.unwrap_or_default(),
            ));
        }
        trays.claims.insert(message, claim);
    }
}

/// The leader's order to run the pass may have been refused, or the leader may have died before giving it.
async fn start_if_forgotten([context, pass]: PassKey, trays: Weak<Mutex<Trays>>) {
    tokio::time::sleep(GRACE).await;
    if trays
        .upgrade()
        .is_some_and(|trays| !trays.lock().has_started)
    {
        tokio::task::spawn_blocking(move || {
            interpreter::attach(|py| {
                let run = python!(py, "tensor_rpc.autograd._backward", "run_unordered");
                if let Err(error) = run.and_then(|run| interpreter::call(run, (context, pass))) {
                    error.write_unraisable(py, None);
                }
            })
        });
    }
}
