//! The agent, as Python sees it.

use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use rpc_core::{ShutdownError, WorkerInfo, binding};

use crate::calls::{Address, Deferred, Pending, Request};
use crate::codec::{self, Dialect};
use crate::contexts::Contexts;
use crate::errors::runtime;
use crate::gradients::{self, Desk, PassKey};
use crate::interpreter::{check_signals, python};
use crate::reference::{Kept, Reference};
use crate::serve::{CALL, CLAIM, MAKE, QUICK_CONTROL, SLOW_CONTROL};
use crate::worker::{LANGUAGE, Worker};

type Object<'py> = Bound<'py, PyAny>;

#[pyclass(frozen, module = "tensor_rpc._native")]
pub(crate) struct Agent(pub(crate) Arc<Worker>);

fn pair(info: &WorkerInfo) -> (String, u32) {
    (info.name().to_owned(), info.id().0)
}

impl Agent {
    /// A `func` that is a string names a function that any language may have.
    #[inline]
    fn request<'py>(
        &self,
        mut address: Address<'_, 'py>,
        func: Object<'py>,
        (args, kwargs): (Option<Object<'py>>, Option<Object<'py>>),
        timeout: f64,
    ) -> PyResult<Request<'py>> {
        let py = func.py();
        let args = match args.map(Bound::cast_into_exact::<PyTuple>) {
            None => PyTuple::empty(py),
            Some(Ok(args)) => args,
            Some(Err(other)) => py
                .get_type::<PyTuple>()
                .call1((other.into_inner(),))?
                .cast_into()?,
        };
        let kwargs = kwargs.filter(|kwargs| !kwargs.is_empty().is_ok_and(|is_empty| is_empty));
        if let Ok(name) = func.cast::<PyString>() {
            if kwargs.is_some() || address.function == MAKE {
                let why = "a function that is called by name takes no kwargs, and gives no RRef";
                return Err(PyTypeError::new_err(why));
            }
            (address.function, address.dialect) = (name.to_str()?.to_owned().into(), Dialect::Rust);
            return Request::new(
                &self.0,
                address,
                func,
                Some(args).filter(|args| !args.is_empty()),
                timeout,
            );
        }
        if !func.is_callable() {
            return Err(PyTypeError::new_err("function should be callable."));
        }
        let callee = match codec::has_custom_pickler(py)? {
            true => func.clone(),
            false => python!(py, "tensor_rpc._names", "name_or_self")?.call1((&func,))?,
        };
        address.label = match callee.cast::<PyString>() {
            Ok(name) => Some(name.clone()),
            Err(_) => Some(
                python!(py, "tensor_rpc._names", "label")?
                    .call1((&func,))?
                    .cast_into()?,
            ),
        };
        Request::new(&self.0, address, func, (callee, args, kwargs), timeout)
    }

    /// A call of distributed autograd's own. It is in no context, and has no timeout.
    fn control<'py>(
        &self,
        (to, function): (&WorkerInfo, &'static str),
        func: Object<'py>,
        args: Object<'py>,
    ) -> PyResult<Request<'py>> {
        let address = Address {
            is_recorded: false,
            ..Address::python(to, function)
        };
        self.request(address, func, (Some(args), None), 0.0)
    }
}

#[pymethods]
impl Agent {
    /// Lets handlers run.
    fn open(&self) {
        self.0.door.0.get_or_init(|| Arc::downgrade(&self.0));
    }

    #[getter]
    fn timeout(&self) -> f64 {
        self.0.default_timeout()
    }

    #[setter]
    fn set_timeout(&self, seconds: f64) -> PyResult<()> {
        self.0.set_default_timeout(seconds)
    }

    #[getter]
    fn is_inherited(&self) -> bool {
        binding::is_inherited(&self.0.agent)
    }

    /// The name and rank of a worker, or with `None` of this one.
    fn worker(&self, which: Option<Object<'_>>) -> PyResult<(String, u32)> {
        which.map_or_else(
            || Ok(pair(self.0.agent.info())),
            |which| Ok(pair(&self.0.find(&which)?)),
        )
    }

    fn workers(&self) -> Vec<(String, u32)> {
        self.0.agent.workers().iter().map(pair).collect()
    }

    fn python_workers(&self) -> Vec<String> {
        let workers = binding::workers_in(&self.0.agent, LANGUAGE);
        workers
            .iter()
            .map(|worker| worker.name().to_owned())
            .collect()
    }

    /// The link that is open to a worker.
    fn link(&self, to: Object<'_>) -> PyResult<Option<String>> {
        Ok(self
            .0
            .agent
            .link(self.0.find(&to)?)
            .map(|link| link.transport.to_string()))
    }

    fn devices(&self) -> Vec<String> {
        let devices = self
            .0
            .agent
            .devices(self.0.agent.info())
            .unwrap_or_default();
        devices.iter().map(ToString::to_string).collect()
    }

    fn device_map(&self, to: Object<'_>) -> PyResult<Vec<(String, String)>> {
        let map = self
            .0
            .agent
            .device_map(self.0.find(&to)?)
            .unwrap_or_default();
        Ok(map
            .iter()
            .map(|(source, target)| (source.to_string(), target.to_string()))
            .collect())
    }

    /// The values that others hold, their references, the messages with references that are under way,
    /// and the references that this worker's program holds.
    fn reference_counts(&self) -> (usize, usize, usize, usize) {
        let (counts, held) = (
            binding::reference_counts(&self.0.agent),
            Arc::strong_count(&self.0.token) - 1,
        );
        (
            counts.shared_values,
            counts.foreign_references,
            counts.in_transit,
            held,
        )
    }

    #[getter]
    fn open_futures(&self) -> usize {
        binding::Chore::count(&self.0.agent)
    }

    fn call<'py>(
        &self,
        to: Object<'py>,
        func: Object<'py>,
        args: Option<Object<'py>>,
        kwargs: Option<Object<'py>>,
        timeout: f64,
    ) -> PyResult<Object<'py>> {
        let (py, to) = (to.py(), self.0.find(&to)?);
        self.request(Address::python(&to, CALL), func, (args, kwargs), timeout)?
            .wait(py, |call| self.0.agent.call(&to, call))
    }

    fn start<'py>(
        &self,
        future: Object<'py>,
        to: Object<'py>,
        func: Object<'py>,
        args: Option<Object<'py>>,
        kwargs: Option<Object<'py>>,
        timeout: f64,
    ) -> PyResult<Pending> {
        let to = self.0.find(&to)?;
        let request = self.request(Address::python(&to, CALL), func, (args, kwargs), timeout)?;
        request.start(future, |call| self.0.agent.call(&to, call))
    }

    fn remote<'py>(
        &self,
        to: Object<'py>,
        func: Object<'py>,
        args: Option<Object<'py>>,
        kwargs: Option<Object<'py>>,
        timeout: f64,
    ) -> PyResult<Reference> {
        let to = self.0.find(&to)?;
        let request = self.request(Address::python(&to, MAKE), func, (args, kwargs), timeout)?;
        let made =
            request.leave(|call, timeout| (self.0.agent.remote(&to, call.returning()), timeout))?;
        Ok(Reference::making(&self.0, made))
    }

    /// For a quick function of distributed autograd's, with no wait for a result.
    fn tell<'py>(&self, to: Object<'py>, func: Object<'py>, args: Object<'py>) -> PyResult<()> {
        let to = self.0.find(&to)?;
        let request = self.control((&to, QUICK_CONTROL), func, args)?;
        request.leave(|call, _| self.0.agent.call(&to, call).detach())
    }

    /// For a slow function of distributed autograd's. It runs whether or not its result is waited for.
    fn order<'py>(
        &self,
        to: Object<'py>,
        func: Object<'py>,
        args: Object<'py>,
    ) -> PyResult<Deferred> {
        let to = self.0.find(&to)?;
        let request = self.control((&to, SLOW_CONTROL), func, args)?;
        Ok(request.defer(|call| self.0.agent.call(&to, call.detached())))
    }

    fn open_desk(&self, pass: PassKey) -> Desk {
        Desk::open(&self.0, pass)
    }

    /// Asks for the gradients of a message that went to `to`. Those of a reply come as that worker's own
    /// arguments would.
    fn claim(
        &self,
        to: Object<'_>,
        pass: PassKey,
        number: u64,
        is_reply: bool,
    ) -> PyResult<Deferred> {
        let (py, to, agent) = (to.py(), self.0.find(&to)?, &self.0.agent);
        let map = (is_reply && self.0.has_devices)
            .then(|| binding::map_back(agent, &to))
            .flatten();
        let callee = intern!(py, "backward").clone().into_any();
        let request = Request::native(&self.0, CLAIM, callee, gradients::claim(pass, number));
        Ok(request.defer(|call| match map {
            Some(map) => agent.call(&to, binding::apart(call).device_map(map)),
            None => agent.call(&to, binding::apart(call)),
        }))
    }

    #[getter]
    fn contexts(&self) -> Contexts {
        self.0.contexts.clone()
    }

    /// A reference to a value of this worker's.
    fn keep(&self, value: Object<'_>) -> PyResult<Reference> {
        let kept = Kept::new(value.py(), &self.0, Ok(value))?;
        Ok(Reference::new(&self.0, self.0.agent.opaque_rref(kept)))
    }

    /// Each member's value by name, and the seconds that pickling and unpickling them took.
    fn all_gather<'py>(
        &self,
        value: Object<'py>,
        names: Vec<String>,
        timeout: f64,
    ) -> PyResult<(Bound<'py, PyDict>, f64)> {
        let (py, start) = (value.py(), Instant::now());
        let group = self
            .0
            .agent
            .group(&names)
            .map_err(runtime)?
            .timeout(self.0.timeout(timeout)?);
        let (round, _) = codec::encode(&self.0, &value, Dialect::Python, None)?
            .send(|raw| group.all_gather(raw));
        let sending = start.elapsed();
        let values = py.detach(|| binding::block_on_while(round, &mut check_signals))?;
        let (gathered, start) = (PyDict::new(py), Instant::now());
        for (name, raw) in values.map_err(runtime)? {
            gathered.set_item(name, codec::decode(py, &self.0, raw, Dialect::Python)?)?;
        }
        Ok((gathered, (sending + start.elapsed()).as_secs_f64()))
    }

    fn note_shutdown(&self) {
        binding::note_shutdown(&self.0.agent);
    }

    /// Serves until the group is done.
    fn shutdown(&self, py: Python<'_>, timeout: f64) -> PyResult<()> {
        let (limit, start) = (self.0.timeout(timeout)?, Instant::now());
        let mut check = || match start.elapsed() < limit {
            true => check_signals(),
            false => Err(runtime(format_args!(
                "RPC shutdown timed out after {timeout:.2} seconds: calls or workers are still busy"
            ))),
        };
        let ended: Result<(), ShutdownError> =
            py.detach(|| binding::block_on_while(pin!(self.0.agent.shutdown()), &mut check))?;
        ended.map_err(runtime)
    }

    fn shutdown_now(&self, py: Python<'_>) {
        py.detach(|| self.0.agent.shutdown_now_blocking());
        self.0.contexts.clear();
    }
}
