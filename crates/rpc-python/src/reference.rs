//! References to Python values.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use rpc_core::RRef;
use rpc_core::binding;

use crate::calls::{Address, Pending, Request};
use crate::codec;
use crate::errors;
use crate::interpreter::{self, check_signals, python};
use crate::serve::{FETCH, METHOD};
use crate::worker::Worker;

/// What its owner keeps for a reference.
pub(crate) struct Kept(Option<Contents>);

struct Contents {
    /// The value, or the report of the exception that making it raised.
    outcome: Result<Py<PyAny>, Py<PyAny>>,
    /// With devices: the streams on which it was made and has been used.
    uses: Option<Py<PyAny>>,
}

impl Kept {
    pub(crate) fn new(
        py: Python<'_>,
        worker: &Worker,
        outcome: Result<Bound<'_, PyAny>, Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let uses = || {
            python!(py, "tensor_rpc._cuda", "Uses")?
                .call0()
                .map(Bound::unbind)
        };
        Ok(Self(Some(Contents {
            outcome: outcome.map(Bound::unbind).map_err(Bound::unbind),
            uses: worker.has_devices.then(uses).transpose()?,
        })))
    }

    /// Torch's current streams follow the value from here on.
    pub(crate) fn open<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<Result<Bound<'py, PyAny>, Bound<'py, PyAny>>> {
        let Contents { outcome, uses } = self.0.as_ref().expect("taken only to be dropped");
        if let Some(uses) = uses {
            uses.call_method0(py, intern!(py, "join"))?;
        }
        let bind = |object: &Py<PyAny>| object.bind(py).clone();
        Ok(outcome.as_ref().map(bind).map_err(bind))
    }
}

/// Without the GIL, the value would live on until some later call.
impl Drop for Kept {
    fn drop(&mut self) {
        let contents = self.0.take();
        interpreter::attach(|_| drop(contents));
    }
}

/// The inside of an `RRef`.
#[pyclass(frozen, module = "tensor_rpc._native")]
pub(crate) struct Reference {
    pub(crate) rref: RRef<Kept>,
    worker: Arc<Worker>,
    /// When this worker's call to make the value was sent, and its timeout.
    making: Option<(Instant, Duration)>,
    _token: Arc<()>,
}

impl Reference {
    pub(crate) fn new(worker: &Arc<Worker>, rref: RRef<Kept>) -> Self {
        Self {
            rref,
            worker: worker.clone(),
            making: None,
            _token: worker.token.clone(),
        }
    }

    /// For a value that a call with this timeout has just been sent to make.
    pub(crate) fn making(worker: &Arc<Worker>, (rref, timeout): (RRef<Kept>, Duration)) -> Self {
        Self {
            making: Some((Instant::now(), timeout)),
            ..Self::new(worker, rref)
        }
    }

    /// `method` is as `_serving.run_method` takes it.
    fn request<'py>(
        &self,
        method: Bound<'py, PyAny>,
        args: Bound<'py, PyTuple>,
        kwargs: Option<Bound<'py, PyDict>>,
        timeout: f64,
    ) -> PyResult<Request<'py>> {
        if binding::is_late(&self.rref) {
            return Err(errors::late(self.rref.owner().name()));
        }
        let (function, label) = match method.is_none() {
            true => (FETCH, Some(intern!(method.py(), "RRef.to_here"))),
            false => (METHOD, method.cast::<PyString>().ok()),
        };
        let address = Address {
            label: label.cloned(),
            ..Address::python(self.rref.owner(), function)
        };
        Request::new(
            &self.worker,
            address,
            method.clone(),
            (method, args, kwargs),
            timeout,
        )
    }
}

#[pymethods]
impl Reference {
    #[getter]
    fn owner(&self) -> (&str, u32) {
        (self.rref.owner().name(), self.rref.owner().id().0)
    }

    #[getter]
    fn is_owner(&self) -> bool {
        self.rref.is_owner()
    }

    /// Whether its agent has shut down.
    #[getter]
    fn is_deleted(&self) -> bool {
        binding::is_stopped(&self.worker.agent)
    }

    #[getter]
    fn name(&self) -> (u32, u64) {
        binding::name_of(&self.rref)
    }

    /// The seconds until the call that makes the value times out, if this worker has made that call.
    #[getter]
    fn time_left(&self) -> Option<f64> {
        let (sent, timeout) = self.making?;
        Some(timeout.saturating_sub(sent.elapsed()).as_secs_f64())
    }

    /// On the owner: the value itself, once it has been made.
    fn local<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let mut local = Box::pin(self.rref.local());
        let local = match local.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(local) => local,
            Poll::Pending => py.detach(|| binding::block_on_while(local, &mut check_signals))?,
        };
        let kept = local
            .map_err(|error| errors::of_call(&error, "RRef.local_value()", Default::default()))?;
        kept.open(py)?.map_err(|report| codec::raised(&report))
    }

    fn call<'py>(
        &self,
        method: Bound<'py, PyAny>,
        args: Bound<'py, PyTuple>,
        kwargs: Option<Bound<'py, PyDict>>,
        timeout: f64,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = method.py();
        self.request(method, args, kwargs, timeout)?
            .wait(py, |call| self.rref.call(call))
    }

    fn start<'py>(
        &self,
        future: Bound<'py, PyAny>,
        method: Bound<'py, PyAny>,
        args: Bound<'py, PyTuple>,
        kwargs: Option<Bound<'py, PyDict>>,
        timeout: f64,
    ) -> PyResult<Pending> {
        self.request(method, args, kwargs, timeout)?
            .start(future, |call| self.rref.call(call))
    }

    fn remote<'py>(
        &self,
        method: Bound<'py, PyAny>,
        args: Bound<'py, PyTuple>,
        kwargs: Option<Bound<'py, PyDict>>,
        timeout: f64,
    ) -> PyResult<Self> {
        let request = self.request(method, args, kwargs, timeout)?;
        let made = request.leave(|call, timeout| {
            let keeping = self.rref.with().timeout(timeout).remote();
            (keeping.call(call.returning()), timeout)
        })?;
        Ok(Self::making(&self.worker, made))
    }
}
