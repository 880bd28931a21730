//! One worker's watch on one call, from its start to its outcome.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tracing::Span;

use super::record::{Side, Step};
use super::{CALLS, Observer};
use crate::clock::Moment;
use crate::error::CallErrorKind;
use crate::tensor::Tensor;
use crate::wire::Lineage;

const MOST_TENSORS: usize = 8;
const LONGEST_ERROR: usize = 300;

/// What a call is.
pub(crate) struct Subject<'a> {
    pub(crate) side: Side,
    pub(crate) function: &'a str,
    pub(crate) peer: &'a str,
    pub(crate) lineage: Lineage,
    /// The number of the call that it is nested in.
    pub(crate) parent: Option<u64>,
    pub(crate) tensors: &'a [Tensor],
}

pub(crate) struct Track {
    observer: Arc<Observer>,
    side: Side,
    call: u64,
    began: Moment,
    is_detached: AtomicBool,
    /// The function and the peer, if there are metrics.
    labels: Option<[Arc<str>; 2]>,
    pub(crate) span: Span,
}

struct Hex(u64);

impl fmt::Debug for Hex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// Prints the first tensors, and never their contents.
struct Glimpse<'a>(&'a [Tensor]);

impl fmt::Debug for Glimpse<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut list = f.debug_list();
        list.entries(self.0.iter().take(MOST_TENSORS));
        if self.0.len() > MOST_TENSORS {
            list.entry(&format_args!("{} more", self.0.len() - MOST_TENSORS));
        }
        list.finish()
    }
}

impl Track {
    pub(crate) fn begin(observer: &Arc<Observer>, subject: Subject<'_>) -> Self {
        let Subject {
            side,
            function,
            peer,
            lineage: Lineage { root, call },
            parent,
            tensors,
        } = subject;
        let (worker, began) = (observer.worker.name(), Moment::now());
        let (trace, id, tensors) = (Hex(root), Hex(call), Glimpse(tensors));
        let span = match side {
            Side::Caller => {
                tracing::debug_span!(target: CALLS, "call", worker, to = peer, function, ?trace, ?id)
            }
            // Whichever thread has read the request, it has nothing to do with that thread's span.
            Side::Callee => tracing::debug_span!(
                target: CALLS, parent: None, "serve", worker, from = peer, function, ?trace, ?id
            ),
        };
        if side == Side::Caller {
            tracing::debug!(target: CALLS, parent: &span, ?tensors, "calling");
        }
        if let Some(recorder) = &observer.recorder {
            let step = Step::Began {
                function: function.to_owned(),
                peer: peer.to_owned(),
                parent,
                tensors: match tensors.0 {
                    [] => String::new(),
                    _ => format!("{tensors:?}"),
                },
            };
            recorder.note(began, call, side, step);
        }
        Self {
            labels: (observer.meters.is_some()).then(|| [function, peer].map(Arc::from)),
            observer: observer.clone(),
            side,
            call,
            began,
            is_detached: AtomicBool::new(false),
            span,
        }
    }

    pub(crate) fn note(&self, step: Step) {
        if let Some(recorder) = &self.observer.recorder {
            recorder.note(Moment::now(), self.call, self.side, step);
        }
    }

    /// Its caller gives up the result, so the callee answers as if it had been cancelled.
    pub(crate) fn detach(&self) {
        self.is_detached.store(true, Relaxed);
    }

    /// The call ended `at` that moment, with these tensors or this error.
    pub(crate) fn end(&self, at: Moment, outcome: Result<&[Tensor], &CallErrorKind>) {
        let outcome = match outcome {
            Err(CallErrorKind::Cancelled) if self.is_detached.load(Relaxed) => Ok(&[][..]),
            outcome => outcome,
        };
        let took = at.since(self.began);
        match outcome {
            Ok(_) if self.side == Side::Callee => {
                tracing::debug!(target: CALLS, parent: &self.span, ?took, "answered");
            }
            Ok(tensors) => {
                let tensors = Glimpse(tensors);
                tracing::debug!(target: CALLS, parent: &self.span, ?took, ?tensors, "returned");
            }
            Err(error) => {
                tracing::debug!(target: CALLS, parent: &self.span, ?took, error = error.to_string(), "failed");
            }
        }
        if let Some((meters, labels)) = self.observer.meters.as_ref().zip(self.labels.as_ref()) {
            meters.count_call(self.side, labels, took, outcome.err());
        }
        if let Some(recorder) = &self.observer.recorder {
            let error = outcome.err().map(|error| {
                let mut text = error.to_string();
                text.truncate(text.floor_char_boundary(LONGEST_ERROR));
                text
            });
            recorder.note(at, self.call, self.side, Step::Ended(error));
        }
    }
}
