//! The pieces of work that streams run.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::{Access, Buffer, Footprint};

/// How far a piece of work got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// It has finished.
    Done,
    /// It waits for something outside the engine. It holds its stream and is run again later.
    Blocked,
}

pub(crate) type Body = Box<dyn FnMut(&mut Footprint) -> Step + Send>;

/// Something for a stream to do. It runs with no lock held, and must not block its thread.
pub struct Work {
    pub(crate) label: String,
    pub(crate) accesses: Vec<Access>,
    /// The buffers that it may touch beyond `accesses`.
    pub(crate) candidates: Vec<Buffer>,
    pub(crate) body: Body,
}

impl Work {
    /// Work whose accesses are known beforehand, like a copy. They are checked on submission.
    pub fn new(
        label: impl Into<String>,
        accesses: Vec<Access>,
        body: impl FnOnce() + Send + 'static,
    ) -> Self {
        let mut body = Some(body);
        let once = move |_: &mut Footprint| {
            if let Some(body) = body.take() {
                body();
            }
            Step::Done
        };
        Self {
            accesses,
            ..Self::stepwise(label, Vec::new(), once)
        }
    }

    /// Work that may block, and that learns its accesses as it runs, like a kernel.
    ///
    /// `candidates` are the buffers that it may touch. If unordered work uses one of them, this is
    /// run even though nothing depends on it, since only running it shows whether the two race.
    /// A race on any other buffer may be missed.
    pub fn stepwise(
        label: impl Into<String>,
        candidates: Vec<Buffer>,
        body: impl FnMut(&mut Footprint) -> Step + Send + 'static,
    ) -> Self {
        Self {
            label: label.into(),
            accesses: Vec::new(),
            candidates,
            body: Box::new(body),
        }
    }
}

/// Holds a stream until it is opened or dropped.
#[derive(Debug)]
#[must_use = "a dropped gate is open"]
pub struct Gate(Arc<AtomicBool>);

impl Gate {
    pub(crate) fn new() -> (Self, Work) {
        let open = Arc::new(AtomicBool::new(false));
        let gate = Self(open.clone());
        // Pairs with the store in `drop`.
        let look = move |_: &mut Footprint| match open.load(Ordering::Acquire) {
            true => Step::Done,
            false => Step::Blocked,
        };
        (gate, Work::stepwise("a gate", Vec::new(), look))
    }

    /// Lets the stream go on.
    pub fn open(self) {}
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Release);
    }
}
