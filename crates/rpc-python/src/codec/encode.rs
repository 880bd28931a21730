//! Writes plain data, tensors and references.

use pyo3::exceptions::{PyOverflowError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use rmp::encode as write;
use rpc_core::binding::Raw;
use rustc_hash::FxHashMap;

use super::{Dialect, Form, MAX_DEPTH, Outgoing, Recording, extension};
use crate::errors::runtime;
use crate::interpreter::{self, python};
use crate::reference::Reference;
use crate::tensor::{Exports, Source};
use crate::worker::Worker;

/// A string from this length up is worth a pickle's care to send only once.
const LONG: usize = 256;
/// Bytes from this length up travel beside the message.
const ATTACHED: usize = 16 << 10;

pub(super) enum Stop {
    /// Only a pickle would keep the value as it is.
    NotPlain,
    Failed(PyErr),
}

impl From<PyErr> for Stop {
    fn from(error: PyErr) -> Self {
        Self::Failed(error)
    }
}

impl From<Stop> for PyErr {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::NotPlain => runtime("a pickle's table holds what cannot be sent"),
            Stop::Failed(error) => error,
        }
    }
}

pub(super) struct Encoder<'py> {
    dialect: Dialect,
    /// In an autograd context: the tensors that require gradients, each with its index.
    recorded: Option<Vec<(usize, Bound<'py, PyAny>)>>,
    raw: Raw,
    exports: Exports<'py>,
    /// By address: the objects whose identity matters. A tensor or a reference has its extension, which may come again.
    seen: FxHashMap<usize, Option<(i8, usize)>>,
}

impl<'py> Encoder<'py> {
    /// With no `form`, it writes for Rust.
    #[inline]
    pub(super) fn encode(
        worker: &Worker,
        value: &Bound<'py, PyAny>,
        form: Option<Form>,
        recording: Option<Recording<'_>>,
    ) -> Result<Outgoing<'py>, Stop> {
        let mut encoder = Self {
            dialect: form.map_or(Dialect::Rust, |_| Dialect::Python),
            recorded: recording.map(|_| Vec::new()),
            raw: Raw::default(),
            exports: Exports::default(),
            seen: FxHashMap::default(),
        };
        encoder.out().extend(form.map(|form| form as u8));
        encoder.value(value, 0)?;
        if let (Some(tensors), Some((context, to, is_reply))) = (encoder.recorded.take(), recording)
            && !tensors.is_empty()
        {
            let (py, (indices, tensors)) = (
                value.py(),
                tensors.into_iter().unzip::<_, _, Vec<_>, Vec<_>>(),
            );
            let leave = python!(py, "tensor_rpc.autograd._boundary", "leave")?;
            let stamp = interpreter::call(leave, (tensors, context, to, is_reply))?;
            // What was seen is alive, so these new objects have other addresses.
            encoder.value((indices, stamp).into_pyobject(py)?.as_any(), 0)?;
        }
        let Self {
            mut raw, exports, ..
        } = encoder;
        let loan = exports.lend(worker, raw.tensors())?;
        Ok(Outgoing {
            py: value.py(),
            raw,
            loan,
        })
    }

    /// Writing to it cannot fail.
    #[inline]
    fn out(&mut self) -> &mut Vec<u8> {
        self.raw.payload_mut()
    }

    fn value(&mut self, value: &Bound<'py, PyAny>, depth: usize) -> Result<(), Stop> {
        if depth >= MAX_DEPTH {
            let why = format!("a value nests more than {MAX_DEPTH} deep");
            return Err(self.beyond(PyValueError::new_err(why)));
        }
        if value.is_none() {
            _ = write::write_nil(self.out());
        } else if value.is_exact_instance_of::<PyInt>() {
            match value.extract() {
                Ok(number) => _ = write::write_sint(self.out(), number),
                Err(_) => {
                    let number = value.extract().map_err(|error| self.beyond(error))?;
                    _ = write::write_uint(self.out(), number);
                }
            }
        } else if let Ok(text) = value.cast_exact::<PyString>() {
            let text = text.to_str().map_err(|error| self.beyond(error))?;
            self.length(value, text.len(), text.len() >= LONG)?;
            _ = write::write_str(self.out(), text);
        } else if let Ok(number) = value.cast_exact::<PyFloat>() {
            _ = write::write_f64(self.out(), number.value());
        } else if let Ok(truth) = value.cast_exact::<PyBool>() {
            _ = write::write_bool(self.out(), truth.is_true());
        } else if let Ok(tuple) = value.cast_exact::<PyTuple>() {
            // The outermost are a call and its arguments. Whatever they hold twice is found further in.
            let len = self.length(value, tuple.len(), depth > 1 && !tuple.is_empty())?;
            _ = write::write_array_len(self.out(), len);
            tuple
                .iter_borrowed()
                .try_for_each(|item| self.value(&item, depth + 1))?;
        } else if let Ok(list) = value.cast_exact::<PyList>() {
            // Another thread may change the list whenever torch lets go of the GIL.
            let (items, is_marked) = (list.to_tuple(), self.dialect == Dialect::Python);
            let len = self.length(value, items.len() + usize::from(is_marked), true)?;
            _ = write::write_array_len(self.out(), len);
            if is_marked {
                self.extension(extension::LIST, 0);
            }
            items
                .iter_borrowed()
                .try_for_each(|item| self.value(&item, depth + 1))?;
        } else if let Ok(dict) = value.cast_exact::<PyDict>() {
            let len = self.length(value, dict.len(), true)?;
            _ = write::write_map_len(self.out(), len);
            for (key, item) in dict.iter().collect::<Vec<_>>() {
                self.value(&key, depth + 1)?;
                self.value(&item, depth + 1)?;
            }
        } else if let Ok(bytes) = value.cast_exact::<PyBytes>() {
            self.bytes(bytes)?;
        } else {
            self.other(value, depth)?;
        }
        Ok(())
    }

    fn bytes(&mut self, bytes: &Bound<'py, PyBytes>) -> Result<(), Stop> {
        let len = bytes.as_bytes().len();
        if len >= ATTACHED && self.dialect == Dialect::Python {
            self.length(bytes, 0, true)?;
            let index = self.exports.push(Source::of_bytes(bytes));
            self.extension(extension::BYTES, index);
        } else {
            self.length(bytes, len, len >= LONG)?;
            _ = write::write_bin(self.out(), bytes.as_bytes());
        }
        Ok(())
    }

    fn other(&mut self, value: &Bound<'py, PyAny>, depth: usize) -> Result<(), Stop> {
        let (py, address) = (value.py(), value.as_ptr().addr());
        let for_python = self.dialect == Dialect::Python;
        if self.recorded.is_some()
            && !for_python
            && let Some(requires_grad) = value.getattr_opt(intern!(py, "requires_grad"))?
            && requires_grad.is_truthy()?
        {
            let why =
                "a call by name carries no gradients: detach() its tensors, or use torch.no_grad()";
            return Err(runtime(why).into());
        }
        if let Some(&Some((kind, index))) = self.seen.get(&address) {
            self.extension(kind, index);
        } else if let Some(source) = Source::of(value)? {
            let kind = match &source.tensor {
                _ if !for_python => Raw::TENSOR,
                None => extension::ARRAY,
                Some(tensor) => match tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()? {
                    true => extension::TENSOR_WITH_GRAD,
                    false => Raw::TENSOR,
                },
            };
            let index = self.exports.push(source);
            if let (extension::TENSOR_WITH_GRAD, Some(recorded)) = (kind, &mut self.recorded) {
                recorded.push((index, value.clone()));
            }
            if for_python {
                self.seen.insert(address, Some((kind, index)));
            }
            self.extension(kind, index);
        } else if !for_python {
            let plain =
                interpreter::call(python!(py, "tensor_rpc._by_name", "to_plain")?, (value,))?;
            self.value(&plain, depth + 1)?;
        } else if value.is_instance(python!(py, "tensor_rpc._rref", "PyRRef")?)? {
            let reference = value.call_method0(intern!(py, "_fork"))?;
            let reference = reference.cast::<Reference>().map_err(PyErr::from)?;
            let index = self.raw.push_reference(&reference.get().rref);
            self.seen.insert(address, Some((Raw::REFERENCE, index)));
            self.extension(Raw::REFERENCE, index);
        } else {
            return Err(Stop::NotPlain);
        }
        Ok(())
    }

    #[inline]
    fn extension(&mut self, kind: i8, index: usize) {
        _ = write::write_ext_meta(self.out(), 4, kind);
        self.out().extend((index as u32).to_le_bytes());
    }

    /// Checks a length, and that an object which must arrive as one does not come twice.
    #[inline]
    fn length(
        &mut self,
        object: &Bound<'py, PyAny>,
        len: usize,
        is_one: bool,
    ) -> Result<u32, Stop> {
        if is_one
            && self.dialect == Dialect::Python
            && self.seen.insert(object.as_ptr().addr(), None).is_some()
        {
            return Err(Stop::NotPlain);
        }
        let too_long = |_| self.beyond(PyOverflowError::new_err("a value is over 4 GiB long"));
        u32::try_from(len).map_err(too_long)
    }

    /// For what MessagePack cannot hold.
    #[cold]
    fn beyond(&self, error: PyErr) -> Stop {
        match self.dialect {
            Dialect::Python => Stop::NotPlain,
            Dialect::Rust => Stop::Failed(error),
        }
    }
}
