//! Python's values as messages.
//!
//! Plain data travels as MessagePack, with tensors and references beside it. Between Python workers a
//! byte ahead of it gives its [`Form`], and a value that is not plain travels as its pickle and the table
//! of the tensors and references in that. Plain data may be followed by distributed autograd's record of it.

mod decode;
mod encode;

use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use rpc_core::binding::Raw;

use self::decode::Decoder;
use self::encode::{Encoder, Stop};
use crate::errors::runtime;
use crate::interpreter::{self, python};
use crate::tensor::Loan;
use crate::worker::Worker;

/// rpc-core decodes nothing deeper.
const MAX_DEPTH: usize = 128;
const SLOW_TO_SEND: usize = 256 << 10;

/// The extension types that only Python reads. The first three hold the index of a tensor.
mod extension {
    pub(super) const TENSOR_WITH_GRAD: i8 = 16;
    pub(super) const ARRAY: i8 = 17;
    pub(super) const BYTES: i8 = 18;
    /// The first item of an array that is a list. Other arrays are tuples.
    pub(super) const LIST: i8 = 19;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dialect {
    Python,
    /// That of functions which are called by name.
    Rust,
}

#[derive(Clone, Copy)]
enum Form {
    Plain,
    Pickled,
    /// The report of an exception.
    Raised,
}

/// A message whose tensors still lie in Python's memory.
pub(crate) struct Outgoing<'py> {
    py: Python<'py>,
    raw: Raw,
    loan: Loan<'py>,
}

impl<'py> Outgoing<'py> {
    /// For a message that has nothing of Python's.
    pub(crate) fn native(py: Python<'py>, raw: Raw) -> Self {
        let loan = Loan::default();
        Self { py, raw, loan }
    }

    /// Whether sending takes long enough to let other threads have the GIL.
    #[inline]
    pub(crate) fn is_large(&self) -> bool {
        self.loan.bytes + self.raw.payload().len() >= SLOW_TO_SEND
    }

    /// The loan is for a sender that goes on reading the tensors.
    #[inline]
    pub(crate) fn send<T: Send>(self, send: impl FnOnce(Raw) -> T + Send) -> (T, Loan<'py>) {
        let (is_large, Self { py, raw, loan }) = (self.is_large(), self);
        match is_large {
            false => (send(raw), loan),
            true => (py.detach(|| send(raw)), loan),
        }
    }
}

/// The autograd context in which a message is sent, its receiver, and whether it is a reply.
pub(crate) type Recording<'a> = (u64, &'a str, bool);

/// Whether a pickler of the user's must see every value.
#[inline]
pub(crate) fn has_custom_pickler(py: Python<'_>) -> PyResult<bool> {
    let (api, internal) = (
        python!(py, "tensor_rpc", "api")?,
        python!(py, "tensor_rpc", "internal")?,
    );
    let ours = python!(py, "tensor_rpc.internal", "_internal_rpc_pickler")?;
    Ok(!api.getattr(intern!(py, "_default_pickler"))?.is(ours)
        || !internal
            .getattr(intern!(py, "_pickler"))?
            .is(python!(py, "pickle", "Pickler")?))
}

#[inline]
pub(crate) fn encode<'py>(
    worker: &Worker,
    value: &Bound<'py, PyAny>,
    dialect: Dialect,
    recording: Option<Recording<'_>>,
) -> PyResult<Outgoing<'py>> {
    let py = value.py();
    if dialect == Dialect::Rust {
        return Ok(Encoder::encode(worker, value, None, recording)?);
    }
    if !has_custom_pickler(py)? {
        match Encoder::encode(worker, value, Some(Form::Plain), recording) {
            Err(Stop::NotPlain) => {}
            encoded => return Ok(encoded?),
        }
    }
    let packed = interpreter::call(
        python!(py, "tensor_rpc._pickling", "pack")?,
        (value, recording),
    )?;
    match Encoder::encode(worker, &packed, Some(Form::Pickled), None) {
        // A table can hold what only our own pickler takes apart, such as a sparse tensor.
        Err(Stop::NotPlain) => {
            let nested =
                interpreter::call(python!(py, "tensor_rpc._pickling", "nest")?, (packed,))?;
            Ok(Encoder::encode(worker, &nested, Some(Form::Pickled), None)?)
        }
        encoded => Ok(encoded?),
    }
}

/// A message that is decoded as this string. It takes no GIL.
pub(crate) fn text(text: &str) -> Raw {
    let mut raw = Raw::default();
    raw.payload_mut().push(Form::Plain as u8);
    _ = rmp::encode::write_str(raw.payload_mut(), text);
    raw
}

/// A message that raises the reported exception where it is decoded.
pub(crate) fn encode_report<'py>(
    worker: &Worker,
    report: &Bound<'py, PyAny>,
) -> PyResult<Outgoing<'py>> {
    Ok(Encoder::encode(worker, report, Some(Form::Raised), None)?)
}

/// The exception that a report stands for.
pub(crate) fn raised(report: &Bound<'_, PyAny>) -> PyErr {
    let rebuild = python!(report.py(), "tensor_rpc._exceptions", "rebuild");
    let exception = rebuild.and_then(|rebuild| interpreter::call(rebuild, (report,)));
    exception.map_or_else(|error| error, PyErr::from_value)
}

#[inline]
pub(crate) fn decode<'py>(
    py: Python<'py>,
    worker: &Arc<Worker>,
    mut raw: Raw,
    dialect: Dialect,
) -> PyResult<Bound<'py, PyAny>> {
    let mut decoder = Decoder::new(py, worker, &mut raw, dialect);
    if dialect == Dialect::Rust {
        return decoder.decode(raw.payload());
    }
    let (&form, payload) = raw.payload().split_first().ok_or_else(malformed)?;
    let value = decoder.decode(payload)?;
    match [Form::Plain, Form::Pickled, Form::Raised].get(usize::from(form)) {
        Some(Form::Plain) => Ok(value),
        Some(Form::Pickled) => {
            interpreter::call(python!(py, "tensor_rpc._pickling", "unpack")?, (value,))
        }
        Some(Form::Raised) => Err(raised(&value)),
        None => Err(malformed()),
    }
}

#[cold]
fn malformed() -> PyErr {
    runtime("a message is not one that this version of tensor_rpc can read")
}
