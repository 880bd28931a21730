//! Running Python's functions for the calls that come in, and answering those.

use std::sync::{Arc, Once};

use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use rpc_core::CallErrorKind;
use rpc_core::binding::{self, Duty, Raw};

use crate::codec::{self, Dialect};
use crate::contexts::Scope;
use crate::gradients;
use crate::interpreter::{self, python};
use crate::reference::Kept;
use crate::tensor::on_own_streams;
use crate::worker::{Doorway, Worker};

// The agent learns of each name apart whether its calls are quick.
pub(crate) const CALL: &str = "python.call";
pub(crate) const MAKE: &str = "python.make";
pub(crate) const METHOD: &str = "python.method";
pub(crate) const FETCH: &str = "python.fetch";
/// These two are for distributed autograd's own calls.
pub(crate) const QUICK_CONTROL: &str = "python.control";
pub(crate) const SLOW_CONTROL: &str = "python.backward";
pub(crate) const CLAIM: &str = "autograd.gradients";

pub(crate) fn register() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let python = |duty, raw| serve(duty, raw, Dialect::Python);
        for function in [CALL, MAKE] {
            binding::serve(function, python);
        }
        for method in [METHOD, FETCH] {
            binding::serve_method(method, python);
        }
        for control in [QUICK_CONTROL, SLOW_CONTROL] {
            binding::serve_unpooled(control, python);
        }
        binding::serve_unpooled(CLAIM, |duty, raw| {
            if let Some(worker) = worker_of(&duty) {
                gradients::serve_claim(&worker, duty, &raw);
            }
        });
    });
}

/// Takes calls to `name`. False if something else does.
#[pyfunction]
pub(crate) fn expose(name: &str) -> bool {
    register();
    binding::serve(name, |duty, raw| serve(duty, raw, Dialect::Rust))
}

/// What a function gives in place of a result that this future will have.
#[pyclass(frozen, module = "tensor_rpc._native")]
pub(crate) struct Postponed(Py<PyAny>);

#[pymethods]
impl Postponed {
    #[new]
    fn new(future: Py<PyAny>) -> Self {
        Self(future)
    }
}

struct Answer {
    duty: Duty,
    worker: Arc<Worker>,
    dialect: Dialect,
    /// The call's autograd context.
    context: Option<u64>,
}

#[inline]
fn worker_of(duty: &Duty) -> Option<Arc<Worker>> {
    duty.context().state::<Doorway>().ok()?.wait().upgrade()
}

#[inline]
fn serve(duty: Duty, raw: Raw, dialect: Dialect) {
    if let Some(worker) = worker_of(&duty) {
        let scope = Scope::of_handler(
            (dialect == Dialect::Python).then_some(&worker.contexts),
            &duty,
        );
        let answer = Answer {
            duty,
            worker: worker.clone(),
            dialect,
            context: scope.context,
        };
        scope.enter(|| {
            interpreter::attach(|py| on_own_streams(py, &worker, || answer.run(py, raw)))
        });
    }
}

impl Answer {
    #[inline]
    fn run(mut self, py: Python<'_>, raw: Raw) {
        let target = match self
            .duty
            .target::<Kept>()
            .map(|kept| kept.open(py))
            .transpose()
        {
            Ok(Some(Err(report))) => return self.raise(report),
            Ok(target) => target.and_then(Result::ok),
            Err(error) => return self.finish(py, Err(error)),
        };
        let outcome = self.call(py, raw, target);
        match outcome
            .as_ref()
            .map(|result| result.cast_exact::<Postponed>())
        {
            Ok(Ok(postponed)) => {
                self.duty.postpone();
                let (future, callback) =
                    (postponed.get().0.bind(py), Callback(Mutex::new(Some(self))));
                if let Err(error) =
                    future.call_method1(intern!(py, "add_done_callback"), (callback,))
                {
                    error.write_unraisable(py, None);
                }
            }
            _ => self.finish(py, outcome),
        }
    }

    #[inline]
    fn call<'py>(
        &self,
        py: Python<'py>,
        raw: Raw,
        target: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        // An earlier handler may have left it off on this thread.
        python!(py, "tensor_rpc._torch", "set_grad_enabled")?.call1((true,))?;
        let request = codec::decode(py, &self.worker, raw, self.dialect)?;
        match (self.dialect, target) {
            (Dialect::Rust, _) => {
                let run = python!(py, "tensor_rpc._by_name", "run")?;
                interpreter::call(run, (self.duty.function(), request))
            }
            (_, None) => interpreter::call(python!(py, "tensor_rpc._serving", "run")?, (request,)),
            (_, Some(value)) => {
                let run = python!(py, "tensor_rpc._serving", "run_method")?;
                interpreter::call(run, (value, request))
            }
        }
    }

    #[inline]
    fn finish<'py>(mut self, py: Python<'py>, outcome: PyResult<Bound<'py, PyAny>>) {
        let caller = self.duty.context().caller().name();
        let recording = self.context.map(|context| (context, caller, true));
        let error = match outcome {
            Ok(value) if self.duty.keeps() && self.dialect == Dialect::Python => {
                return self.keep(py, Ok(value));
            }
            Ok(value) => match codec::encode(&self.worker, &value, self.dialect, recording) {
                Ok(result) => return drop(result.send(|raw| self.duty.reply(raw))),
                Err(error) => error,
            },
            Err(error) => error,
        };
        self.duty.note_failure(|| error.to_string());
        let info = self.duty.context().info();
        let arguments = (error.into_value(py), info.name(), info.id().0);
        let report = python!(py, "tensor_rpc._exceptions", "report");
        match report.and_then(|report| interpreter::call(report, arguments)) {
            Ok(report) => self.raise(report),
            Err(error) => self.fail(error),
        }
    }

    fn raise(self, report: Bound<'_, PyAny>) {
        match self.dialect {
            Dialect::Rust => match report.get_item(0) {
                Ok(text) => self.fail(text),
                Err(error) => self.fail(error),
            },
            Dialect::Python if self.duty.keeps() => self.keep(report.py(), Err(report)),
            Dialect::Python => match codec::encode_report(&self.worker, &report) {
                Ok(report) => drop(report.send(|raw| self.duty.reply(raw))),
                Err(error) => self.fail(error),
            },
        }
    }

    fn keep(self, py: Python<'_>, outcome: Result<Bound<'_, PyAny>, Bound<'_, PyAny>>) {
        match Kept::new(py, &self.worker, outcome) {
            Ok(kept) => self.duty.keep(kept),
            Err(error) => self.fail(error),
        }
    }

    fn fail(self, why: impl ToString) {
        self.duty.fail(CallErrorKind::Failed(why.to_string()));
    }
}

/// Answers a call once its future is complete.
#[pyclass(frozen, module = "tensor_rpc._native")]
struct Callback(Mutex<Option<Answer>>);

#[pymethods]
impl Callback {
    fn __call__(&self, future: &Bound<'_, PyAny>) {
        let (py, answer) = (future.py(), self.0.lock().take());
        if let Some(answer) = answer {
            answer.finish(py, future.call_method0(intern!(py, "value")));
        }
    }
}
