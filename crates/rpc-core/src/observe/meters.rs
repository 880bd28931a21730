//! An agent's metrics, through the `metrics` crate.

use std::sync::Arc;
use std::time::Duration;

use metrics::{Counter, Label, Unit, counter, gauge, histogram};
use serde::{Deserialize, Serialize};

use super::record::Side;
use crate::error::CallErrorKind;
use crate::id::Transport;

const CALLS: &str = "tensor_rpc_calls_total";
const ERRORS: &str = "tensor_rpc_errors_total";
const SECONDS: &str = "tensor_rpc_call_seconds";
const BYTES: &str = "tensor_rpc_link_bytes_total";

macro_rules! load {
    ($($(#[doc = $doc:literal])+ $name:ident,)*) => {
        /// What a worker has on its hands. Each field is also a gauge, after `tensor_rpc_`.
        #[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[non_exhaustive]
        pub struct Load {
            $($(#[doc = $doc])+ pub $name: usize,)*
        }

        impl Load {
            /// Each gauge's name, meaning and value.
            fn gauges(&self) -> impl Iterator<Item = (&'static str, &'static str, usize)> {
                [$((concat!("tensor_rpc_", stringify!($name)), concat!($($doc),+).trim(), self.$name)),*]
                    .into_iter()
            }
        }
    };
}

load! {
    /// The calls that it has made, and that have not ended.
    calls_awaited,
    /// The calls that have come to it, and that it has not answered.
    calls_owed,
    /// The calls that wait for a handler thread.
    handlers_queued,
    /// The plain handlers that have a place among the handler threads.
    handlers_running,
    /// The plain handlers that have given up their place, to wait for a call.
    handlers_waiting,
    /// The bytes of tensors in its process's pool of private memory.
    pool_used_bytes,
    /// The bytes that this pool keeps warm for later tensors.
    pool_spare_bytes,
    /// The bytes of its process's tensors in shared memory.
    shared_bytes,
    /// Its values that other workers hold references to.
    shared_values,
    /// The references that they hold to those.
    references,
}

pub(crate) struct Meters {
    worker: Label,
}

/// Counts the bytes of one link's calls and replies.
pub(crate) struct LinkMeter {
    pub(crate) sent: Counter,
    pub(crate) received: Counter,
}

impl Meters {
    pub(super) fn new(worker: &str) -> Self {
        metrics::describe_counter!(CALLS, "The calls that have ended.");
        metrics::describe_counter!(ERRORS, "Those of them that failed.");
        metrics::describe_histogram!(SECONDS, Unit::Seconds, "How long they took.");
        metrics::describe_counter!(BYTES, Unit::Bytes, "The bytes of calls and replies.");
        for (name, meaning, _) in Load::default().gauges() {
            metrics::describe_gauge!(name, meaning);
        }
        let worker = Label::new("worker", Arc::<str>::from(worker));
        Self { worker }
    }

    fn labels(&self, more: impl IntoIterator<Item = Label>) -> Vec<Label> {
        [self.worker.clone()].into_iter().chain(more).collect()
    }

    pub(super) fn count_call(
        &self,
        side: Side,
        [function, peer]: &[Arc<str>; 2],
        took: Duration,
        error: Option<&CallErrorKind>,
    ) {
        let side = match side {
            Side::Caller => "caller",
            Side::Callee => "callee",
        };
        let mut labels = self.labels([
            Label::new("side", side),
            Label::new("function", function.clone()),
        ]);
        // Not for each peer, since a histogram is many series.
        histogram!(SECONDS, labels.clone()).record(took);
        labels.push(Label::new("peer", peer.clone()));
        counter!(CALLS, labels.clone()).increment(1);
        if let Some(error) = error {
            labels.push(Label::new("kind", <&str>::from(error)));
            counter!(ERRORS, labels).increment(1);
        }
    }

    pub(crate) fn of_link(&self, peer: &str, transport: Transport) -> LinkMeter {
        let counter = |direction| {
            let labels = self.labels([
                Label::new("peer", peer.to_owned()),
                Label::new("link", transport.to_string()),
                Label::new("direction", direction),
            ]);
            counter!(BYTES, labels)
        };
        LinkMeter {
            sent: counter("sent"),
            received: counter("received"),
        }
    }

    pub(crate) fn show(&self, load: &Load) {
        for (name, _, value) in load.gauges() {
            gauge!(name, self.labels([])).set(value as f64);
        }
    }
}
