//! Making an agent's work visible: spans and log lines, metrics, and the records for a timeline.
//!
//! A call has a [`Track`] on each side that watches it, and nothing but one check where none does.

mod logs;
mod meters;
pub(crate) mod record;
mod recorder;
mod track;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tracing::{Level, Span};

pub use self::logs::log_to_stderr;
pub(crate) use self::logs::{enter_for_good, log_if_asked, worker_span};
pub use self::meters::Load;
pub(crate) use self::meters::{LinkMeter, Meters};
use self::recorder::Recorder;
pub(crate) use self::recorder::check_folder;
pub(crate) use self::track::{Subject, Track};
use crate::id::WorkerInfo;
use crate::settings::Settings;

/// The target of the spans and lines of single calls.
const CALLS: &str = "rpc_core::calls";

/// All that watches one agent.
pub(crate) struct Observer {
    worker: WorkerInfo,
    /// What gives the agent's log lines its name.
    pub(crate) span: Span,
    pub(crate) meters: Option<Meters>,
    recorder: Option<Recorder>,
    has_either: bool,
    /// It starts anywhere, so that no two workers' numbers meet.
    next_call: AtomicU64,
}

impl Observer {
    pub(crate) fn new(
        settings: &Settings,
        worker: WorkerInfo,
        group: u64,
        span: Span,
    ) -> io::Result<Arc<Self>> {
        let start = |folder: &_| span.in_scope(|| Recorder::start(folder, &worker, group));
        let recorder = settings.trace_folder().map(start).transpose()?;
        Ok(Arc::new(Self {
            has_either: settings.metrics || recorder.is_some(),
            meters: settings.metrics.then(|| Meters::new(worker.name())),
            next_call: AtomicU64::new(u128::from_le_bytes(rpc_store::nonce()) as u64),
            recorder,
            worker,
            span,
        }))
    }

    /// Whether calls need a [`Track`].
    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.has_either || tracing::span_enabled!(target: CALLS, Level::DEBUG)
    }

    pub(crate) fn number_a_call(&self) -> u64 {
        self.next_call.fetch_add(1, Relaxed)
    }

    /// Writes the records that have not been written.
    pub(crate) fn flush(&self) {
        self.recorder.iter().for_each(Recorder::flush);
    }
}
