//! Making a call, and getting its result to a caller that waits or to a future.

use std::borrow::Cow;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyString;
use rpc_core::binding::{self, Chore, Raw};
use rpc_core::{Call, CallError, Reply, WorkerInfo};

use crate::codec::{self, Dialect, Outgoing};
use crate::completers::Task;
use crate::contexts::{self, Scope};
use crate::errors;
use crate::interpreter::{self, check_signals, python};
use crate::tensor::{Loan, on_own_streams, outside_inference_mode};
use crate::worker::Worker;

/// A call that is ready to be sent.
pub(crate) struct Request<'py> {
    /// The function of the callee's agent.
    function: Cow<'static, str>,
    label: Option<PyBackedStr>,
    arguments: Outgoing<'py>,
    /// What the call's metadata must say of the autograd context, if anything.
    context: Option<String>,
    subject: Subject,
}

/// Where a call goes, and how it is written.
pub(crate) struct Address<'a, 'py> {
    pub(crate) to: &'a WorkerInfo,
    pub(crate) function: Cow<'static, str>,
    /// What the user has called, if `function` does not say.
    pub(crate) label: Option<Bound<'py, PyString>>,
    pub(crate) dialect: Dialect,
    /// Whether it takes part in this thread's autograd context.
    pub(crate) is_recorded: bool,
}

impl<'a> Address<'a, '_> {
    /// For one of the functions of `serve`.
    #[inline]
    pub(crate) fn python(to: &'a WorkerInfo, function: &'static str) -> Self {
        Self {
            to,
            function: function.into(),
            label: None,
            dialect: Dialect::Python,
            is_recorded: true,
        }
    }
}

/// What reading a call's outcome needs.
struct Subject {
    worker: Arc<Worker>,
    /// What the user asked for, for errors.
    callee: Py<PyAny>,
    dialect: Dialect,
    timeout: Duration,
    /// For its future's callbacks.
    scope: Scope,
}

impl<'py> Request<'py> {
    #[inline]
    pub(crate) fn new(
        worker: &Arc<Worker>,
        address: Address<'_, 'py>,
        callee: Bound<'py, PyAny>,
        arguments: impl IntoPyObjectExt<'py>,
        timeout: f64,
    ) -> PyResult<Self> {
        let (py, scope, to) = (callee.py(), Scope::current(), address.to.name());
        let context = match scope.context.filter(|_| address.is_recorded) {
            Some(id)
                if python!(py, "torch", "is_grad_enabled")?
                    .call0()?
                    .is_truthy()? =>
            {
                (address.dialect == Dialect::Rust || worker.contexts.note_peer(id, to))
                    .then_some(id)
            }
            _ => None,
        };
        let (arguments, recording) = (
            arguments.into_bound_py_any(py)?,
            context.map(|id| (id, to, false)),
        );
        Ok(Self {
            function: address.function,
            label: address.label.and_then(|label| label.try_into().ok()),
            arguments: codec::encode(worker, &arguments, address.dialect, recording)?,
            context: scope.metadata(context.filter(|_| address.dialect == Dialect::Python)),
            subject: Subject {
                worker: worker.clone(),
                callee: callee.unbind(),
                dialect: address.dialect,
                timeout: worker.timeout(timeout)?,
                scope: Scope::of_callback(context, scope.depth),
            },
        })
    }

    /// For a function of this module's own. It is in no context, and has no timeout.
    pub(crate) fn native(
        worker: &Arc<Worker>,
        function: &'static str,
        callee: Bound<'py, PyAny>,
        arguments: Raw,
    ) -> Self {
        Self {
            function: function.into(),
            label: None,
            arguments: Outgoing::native(callee.py(), arguments),
            context: None,
            subject: Subject {
                worker: worker.clone(),
                callee: callee.unbind(),
                dialect: Dialect::Python,
                timeout: Duration::MAX,
                scope: Scope::current(),
            },
        }
    }

    #[inline]
    fn send<T: Send>(self, send: impl FnOnce(Call<Raw>) -> T + Send) -> ((T, Loan<'py>), Subject) {
        let label = self.label.as_deref();
        let sent = self.arguments.send(|raw| {
            let mut call = binding::call(self.function, raw, self.subject.scope.depth)
                .timeout(self.subject.timeout);
            if let Some(label) = label {
                call = binding::label(call, label);
            }
            send(match self.context {
                Some(context) => call.metadata(contexts::METADATA, context),
                None => call,
            })
        });
        (sent, self.subject)
    }

    /// For a call whose result does not come back. `send` is also given its timeout.
    pub(crate) fn leave<T: Send>(
        self,
        send: impl FnOnce(Call<Raw>, Duration) -> T + Send,
    ) -> PyResult<T> {
        let timeout = self.subject.timeout;
        let ((sent, _), subject) = self.send(|call| send(call, timeout));
        wait_for_room(&subject.worker)?;
        Ok(sent)
    }

    #[inline]
    pub(crate) fn wait(
        self,
        py: Python<'py>,
        send: impl FnOnce(Call<Raw>) -> Reply<Raw> + Send,
    ) -> PyResult<Bound<'py, PyAny>> {
        let lends = self.arguments.is_large();
        let ((mut reply, loan), subject) =
            self.send(|call| send(if lends { binding::lend(call) } else { call }));
        let outcome = py.detach(move || reply.wait_raw(&mut check_signals))?;
        drop(loan);
        subject.read(py, outcome)
    }

    /// For a result that one thread waits for later, and no future has.
    pub(crate) fn defer(self, send: impl FnOnce(Call<Raw>) -> Reply<Raw> + Send) -> Deferred {
        let ((reply, _), subject) = self.send(send);
        Deferred(Mutex::new(Some((reply, subject))))
    }

    /// Completes `future` with the result.
    pub(crate) fn start(
        self,
        future: Bound<'py, PyAny>,
        send: impl FnOnce(Call<Raw>) -> Reply<Raw> + Send,
    ) -> PyResult<Pending> {
        let chore = Chore::new(&self.subject.worker.agent);
        let ((reply, _), subject) = self.send(send);
        binding::leave_pool();
        let promise = Arc::new(Promise {
            worker: subject.worker.clone(),
            open: Mutex::default(),
        });
        promise.watch(Open {
            reply,
            outcome: None,
            subject,
            future: future.unbind(),
            _chore: chore,
        });
        wait_for_room(&promise.worker)?;
        Ok(Pending(promise))
    }
}

/// Holds back a caller that would otherwise queue calls faster than they leave.
#[inline]
fn wait_for_room(worker: &Worker) -> PyResult<()> {
    match binding::overflow() {
        None => Ok(()),
        Some(call) => Python::attach(|py| {
            py.detach(|| binding::block_on_while(call.room(&worker.agent), &mut check_signals))
        }),
    }
}

impl Subject {
    #[inline]
    fn read<'py>(
        &self,
        py: Python<'py>,
        outcome: Result<Raw, CallError>,
    ) -> PyResult<Bound<'py, PyAny>> {
        match outcome {
            Ok(mut raw) => {
                let has_tensors = !raw.tensors().is_empty();
                let decode = || codec::decode(py, &self.worker, raw, self.dialect);
                if has_tensors {
                    outside_inference_mode(py, decode)
                } else {
                    decode()
                }
            }
            Err(error) => {
                let name = python!(py, "tensor_rpc._names", "describe")?.call1((&self.callee,))?;
                Err(errors::of_call(&error, name.extract()?, self.timeout))
            }
        }
    }
}

/// Until its reply has come, that holds it through its waker.
struct Promise {
    worker: Arc<Worker>,
    /// Whoever takes this completes the future.
    open: Mutex<Option<Open>>,
}

struct Open {
    reply: Reply<Raw>,
    /// If the reply has given it out already.
    outcome: Option<Result<Raw, CallError>>,
    subject: Subject,
    future: Py<PyAny>,
    _chore: Chore,
}

impl Promise {
    /// Leaves the future to the completers.
    fn watch(self: &Arc<Self>, open: Open) {
        let mut place = self.open.lock();
        let open = place.insert(open);
        open.outcome = open.reply.poll_raw(&self.clone().into());
        if open.outcome.is_some() {
            self.clone().wake();
        }
    }
}

impl Wake for Promise {
    fn wake(self: Arc<Self>) {
        self.worker.completers.clone().push(self);
    }
}

impl Task for Promise {
    fn is_due(&self) -> bool {
        // Its holder may be about to wake it, which takes the lock that this is asked under.
        self.open.try_lock().is_none_or(|open| open.is_some())
    }

    fn run(&self, py: Python<'_>) {
        let Some(mut open) = self.open.lock().take() else {
            return;
        };
        let outcome = open
            .outcome
            .take()
            .or_else(|| open.reply.poll_raw(Waker::noop()));
        let outcome = outcome.expect("it is woken once its reply has come");
        if let Err(error) = on_own_streams(py, &self.worker, || open.complete(py, outcome)) {
            error.write_unraisable(py, None);
        }
    }
}

impl Open {
    fn complete(self, py: Python<'_>, outcome: Result<Raw, CallError>) -> PyResult<()> {
        let future = self.future.bind(py);
        let complete = || match self.subject.read(py, outcome) {
            Ok(result) => {
                let set_result = python!(py, "tensor_rpc._futures", "set_result")?;
                interpreter::call(set_result, (future, result))
            }
            Err(error) => {
                let fail = python!(py, "tensor_rpc._futures", "fail")?;
                interpreter::call(fail, (future, error.into_value(py)))
            }
        };
        self.subject.scope.enter(complete).map(drop)
    }
}

/// A call whose future may not be complete yet.
#[pyclass(frozen, module = "tensor_rpc._native")]
pub(crate) struct Pending(Arc<Promise>);

#[pymethods]
impl Pending {
    /// Whether the call is that of a parent process, so that no reply comes here.
    #[getter]
    fn is_inherited(&self) -> bool {
        binding::is_inherited(&self.0.worker.agent)
    }

    /// Waits for the reply and completes the future on this thread, unless another has taken that on.
    fn complete_here(&self, py: Python<'_>) -> PyResult<bool> {
        let Some(mut open) = self.0.open.lock().take() else {
            return Ok(false);
        };
        let outcome = match open.outcome.take() {
            Some(outcome) => Ok(outcome),
            None if open.reply.is_ready() => open.reply.wait_raw(&mut || Ok(())),
            None => py.detach(|| open.reply.wait_raw(&mut check_signals)),
        };
        match outcome {
            Ok(outcome) => open.complete(py, outcome).map(|()| true),
            Err(interruption) => {
                self.0.watch(open);
                Err(interruption)
            }
        }
    }
}

/// A call that has no future. One thread waits for it, once.
#[pyclass(frozen, module = "tensor_rpc._native")]
pub(crate) struct Deferred(Mutex<Option<(Reply<Raw>, Subject)>>);

impl Deferred {
    fn take(&self) -> PyResult<(Reply<Raw>, Subject)> {
        let taken = self.0.lock().take();
        taken.ok_or_else(|| errors::runtime("it has been waited for"))
    }
}

#[pymethods]
impl Deferred {
    fn wait<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (mut reply, subject) = self.take()?;
        let outcome = py.detach(move || reply.wait_raw(&mut check_signals))?;
        subject.read(py, outcome)
    }
}

/// Waits until one of the calls gives something other than `None`, or fails, or all have ended.
#[pyfunction]
pub(crate) fn first_result<'py>(
    py: Python<'py>,
    calls: Vec<Bound<'py, Deferred>>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let open = calls.iter().map(|call| call.get().take());
    let mut open = open.collect::<PyResult<Vec<_>>>()?;
    while !open.is_empty() {
        let ready = open.iter_mut().position(|(reply, _)| reply.is_ready());
        let next = ready.unwrap_or(0);
        // Stopping at each check lets it look at the others.
        let reply = &mut open[next].0;
        let Ok(outcome) = py.detach(|| reply.wait_raw(&mut || Err(()))) else {
            py.check_signals()?;
            continue;
        };
        let result = open.swap_remove(next).1.read(py, outcome)?;
        if !result.is_none() {
            return Ok(Some(result));
        }
    }
    Ok(None)
}
