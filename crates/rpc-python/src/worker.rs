//! What one Python worker's calls, handlers and references share.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyString;
use rpc_core::{Agent, WorkerInfo};

use crate::completers::Completers;
use crate::contexts::Contexts;
use crate::errors::runtime;
use crate::gradients::Desks;
use crate::interpreter::python;

pub(crate) const LANGUAGE: &str = "python";
/// In place of a timeout, it stands for the worker's default.
const UNSET: f64 = -1.0;

pub(crate) struct Worker {
    pub(crate) agent: Agent,
    pub(crate) completers: Arc<Completers>,
    pub(crate) contexts: Contexts,
    pub(crate) desks: Desks,
    pub(crate) has_devices: bool,
    /// Each reference that Python holds has a clone, so that they can be counted.
    pub(crate) token: Arc<()>,
    /// The bits of the default timeout, in seconds.
    timeout: AtomicU64,
    pub(crate) door: Door,
}

/// How handlers find their worker. Calls can come before `init_rpc` has made it the current one.
pub(crate) type Doorway = Arc<OnceLock<Weak<Worker>>>;

/// If it is dropped unopened, the handlers that wait find nobody.
#[derive(Default)]
pub(crate) struct Door(pub(crate) Doorway);

impl Drop for Door {
    fn drop(&mut self) {
        self.0.get_or_init(Weak::new);
    }
}

impl Worker {
    pub(crate) fn new(agent: Agent, door: Door) -> Self {
        Self {
            has_devices: agent
                .devices(agent.info())
                .is_some_and(|devices| !devices.is_empty()),
            contexts: Contexts::new(agent.info().id().0),
            desks: Desks::default(),
            agent,
            completers: Arc::default(),
            token: Arc::default(),
            timeout: AtomicU64::default(),
            door,
        }
    }

    pub(crate) fn default_timeout(&self) -> f64 {
        f64::from_bits(self.timeout.load(Relaxed))
    }

    pub(crate) fn set_default_timeout(&self, seconds: f64) -> PyResult<()> {
        duration(seconds).map(|_| self.timeout.store(seconds.to_bits(), Relaxed))
    }

    #[inline]
    pub(crate) fn timeout(&self, seconds: f64) -> PyResult<Duration> {
        duration(if seconds == UNSET {
            self.default_timeout()
        } else {
            seconds
        })
    }

    /// The worker that a name, a rank or a `WorkerInfo` stands for.
    #[inline]
    pub(crate) fn find(&self, to: &Bound<'_, PyAny>) -> PyResult<WorkerInfo> {
        let found = if let Ok(name) = to.cast::<PyString>() {
            self.agent.worker(name.to_str()?)
        } else if to.hasattr(pyo3::intern!(to.py(), "__index__"))? {
            to.extract::<u32>()
                .ok()
                .and_then(|id| self.agent.worker(id))
        } else if to.is_instance(python!(to.py(), "tensor_rpc._workers", "WorkerInfo")?)? {
            return self.find(&to.getattr(pyo3::intern!(to.py(), "name"))?);
        } else {
            return Err(PyValueError::new_err(format!(
                "Cannot get WorkerInfo from name {to}"
            )));
        };
        found.ok_or_else(|| {
            runtime(format_args!(
                "could not find destination {to:?}: the group has no such worker"
            ))
        })
    }
}

/// Zero means no limit.
#[inline]
fn duration(seconds: f64) -> PyResult<Duration> {
    match seconds {
        0.0 => Ok(Duration::MAX),
        0.0.. => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        _ => Err(PyValueError::new_err(format!(
            "a timeout cannot be {seconds}: give seconds, or 0 for no limit"
        ))),
    }
}
