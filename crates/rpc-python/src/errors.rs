//! The agent's errors as Python's, in the words that programs written for PyTorch look for.

use std::fmt::Display;
use std::time::Duration;

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use rpc_core::store::RosterError;
use rpc_core::{CallError, CallErrorKind, JoinError};

pub(crate) fn runtime(error: impl Display) -> PyErr {
    PyRuntimeError::new_err(error.to_string())
}

/// `function` is the user's name for what was called.
#[cold]
pub(crate) fn of_call(error: &CallError, function: &str, timeout: Duration) -> PyErr {
    let peer = error.peer();
    let ran = if error.may_have_run() {
        "may have run"
    } else {
        "did not run"
    };
    let text = match error.kind() {
        CallErrorKind::TimedOut => format!(
            "RPC ran for more than set timeout ({} ms): {function} on {peer:?} {ran}",
            timeout.as_millis()
        ),
        CallErrorKind::NotMade { cause, worker, .. } => match **cause {
            CallErrorKind::TimedOut => return late(worker),
            _ => format!(
                "RRef creation on {worker:?} failed: {}",
                in_python_terms(cause)
            ),
        },
        kind => format!(
            "{function} on {peer:?} failed, and {ran}: {}",
            in_python_terms(kind)
        ),
    };
    match error.kind() {
        CallErrorKind::TimedOut => typed("CallTimeoutError", text),
        CallErrorKind::LinkBroken(_) => typed("LinkBrokenError", text),
        CallErrorKind::PeerDead(_) => typed("PeerDeadError", text),
        CallErrorKind::PeerLeft => typed("PeerLeftError", text),
        _ => runtime(text),
    }
}

/// One of the package's subclasses of `RuntimeError`.
fn typed(class: &str, text: String) -> PyErr {
    Python::attach(|py| {
        let made = (py.import("tensor_rpc._exceptions"))
            .and_then(|module| module.call_method1(class, (text,)));
        made.map_or_else(|error| error, PyErr::from_value)
    })
}

/// For a use of a value that `owner` has not made in time.
pub(crate) fn late(owner: &str) -> PyErr {
    typed(
        "CallTimeoutError",
        format!(
            "RRef creation via rpc.remote() timed out on {owner:?}: RPC ran for more than set timeout"
        ),
    )
}

fn in_python_terms(text: impl Display) -> String {
    (text.to_string())
        .replace(
            "AgentBuilder::device_map",
            "TensorPipeRpcBackendOptions.set_device_map",
        )
        .replace(
            "AgentBuilder::devices",
            "TensorPipeRpcBackendOptions.set_devices",
        )
}

pub(crate) fn of_join(error: JoinError) -> PyErr {
    match error {
        JoinError::Setting { .. } | JoinError::Devices { .. } => {
            PyValueError::new_err(in_python_terms(error))
        }
        JoinError::Disagreement { .. } => runtime(
            "RPC group mixes statically and dynamically initialized members which is not supported. \
             Give every worker a world_size, or none",
        ),
        JoinError::Roster(RosterError::NameClash { .. }) => {
            runtime(format_args!("RPC worker name is not unique: {error}"))
        }
        JoinError::Roster(RosterError::IdClash { .. }) => {
            runtime(format_args!("RPC worker rank is not unique: {error}"))
        }
        error => runtime(error),
    }
}
