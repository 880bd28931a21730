//! Reads plain data, tensors and references.

use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyTuple};
use rmpv::ValueRef;
use rpc_core::RRef;
use rpc_core::binding::Raw;
use smallvec::SmallVec;

use super::{Dialect, MAX_DEPTH, extension, malformed};
use crate::interpreter::{self, python};
use crate::reference::{Kept, Reference};
use crate::tensor::Imports;
use crate::worker::Worker;

pub(super) struct Decoder<'a, 'py> {
    py: Python<'py>,
    worker: &'a Arc<Worker>,
    dialect: Dialect,
    imports: Imports<'py>,
    /// By index, the tensors that have been read.
    tensors: SmallVec<Option<Bound<'py, PyAny>>, 2>,
    /// Each with its object, once it has been read.
    references: Vec<(RRef<Kept>, Option<Bound<'py, PyAny>>)>,
}

impl<'a, 'py> Decoder<'a, 'py> {
    /// Takes the message's tensors and references.
    #[inline]
    pub(super) fn new(
        py: Python<'py>,
        worker: &'a Arc<Worker>,
        raw: &mut Raw,
        dialect: Dialect,
    ) -> Self {
        Self {
            py,
            worker,
            dialect,
            tensors: raw.tensors().iter().map(|_| None).collect(),
            imports: Imports::new(py, raw.tensors()),
            references: raw.take_references().map(|rref| (rref, None)).collect(),
        }
    }

    #[inline]
    pub(super) fn decode(&mut self, mut payload: &[u8]) -> PyResult<Bound<'py, PyAny>> {
        let value = read(&mut payload)?;
        if !payload.is_empty() {
            let recorded = self.value(&read(&mut payload)?, false)?;
            self.join_graph(recorded.extract()?)?;
        }
        self.value(&value, false)
    }

    /// Reads the tensors of these indices, as outputs of the sender's graph.
    fn join_graph(&mut self, (indices, stamp): (Vec<usize>, Bound<'py, PyAny>)) -> PyResult<()> {
        let tensors = indices.iter().map(|&index| self.imports.tensor(index));
        let tensors = PyTuple::new(self.py, tensors.collect::<PyResult<Vec<_>>>()?)?;
        let enter = python!(self.py, "tensor_rpc.autograd._boundary", "enter")?;
        let joined = interpreter::call(enter, (tensors, stamp))?.cast_into::<PyTuple>()?;
        for (index, tensor) in indices.into_iter().zip(joined) {
            self.tensors[index] = Some(tensor);
        }
        Ok(())
    }

    /// A key must be hashable, so Rust's sequences are tuples there. Elsewhere they are lists.
    fn value(&mut self, value: &ValueRef<'_>, is_key: bool) -> PyResult<Bound<'py, PyAny>> {
        let py = self.py;
        match value {
            ValueRef::Nil => Ok(py.None().into_bound(py)),
            ValueRef::Boolean(truth) => truth.into_bound_py_any(py),
            ValueRef::Integer(number) => match number.as_i64() {
                Some(number) => number.into_bound_py_any(py),
                None => number.as_u64().into_bound_py_any(py),
            },
            ValueRef::F32(number) => number.into_bound_py_any(py),
            ValueRef::F64(number) => number.into_bound_py_any(py),
            ValueRef::String(text) => text.as_str().ok_or_else(malformed)?.into_bound_py_any(py),
            ValueRef::Binary(bytes) => Ok(PyBytes::new(py, bytes).into_any()),
            ValueRef::Array(items) => {
                let (is_list, items) = match &items[..] {
                    [ValueRef::Ext(extension::LIST, _), items @ ..] => (true, items),
                    items => (self.dialect == Dialect::Rust && !is_key, items),
                };
                let items = items.iter().map(|item| self.value(item, is_key));
                let items = items.collect::<PyResult<SmallVec<_, 4>>>()?;
                Ok(match is_list {
                    true => PyList::new(py, items)?.into_any(),
                    false => PyTuple::new(py, items)?.into_any(),
                })
            }
            ValueRef::Map(pairs) => {
                let dict = PyDict::new(py);
                for (key, item) in pairs {
                    dict.set_item(self.value(key, true)?, self.value(item, false)?)?;
                }
                Ok(dict.into_any())
            }
            ValueRef::Ext(kind, index) => {
                let index = u32::from_le_bytes((*index).try_into().map_err(|_| malformed())?);
                self.extension(*kind, index as usize)
            }
        }
    }

    fn extension(&mut self, kind: i8, index: usize) -> PyResult<Bound<'py, PyAny>> {
        let py = self.py;
        if kind == Raw::REFERENCE {
            if self.dialect == Dialect::Rust {
                return Err(PyTypeError::new_err(
                    "a reference cannot pass from Rust to Python",
                ));
            }
            let (rref, read) = self.references.get_mut(index).ok_or_else(malformed)?;
            if let Some(read) = read {
                return Ok(read.clone());
            }
            let reference = Reference::new(self.worker, rref.clone());
            let object = python!(py, "tensor_rpc._rref", "around")?.call1((reference,))?;
            return Ok(read.insert(object).clone());
        }
        if let Some(read) = self.tensors.get(index).ok_or_else(malformed)? {
            return Ok(read.clone());
        }
        let read = match kind {
            Raw::TENSOR => self.imports.tensor(index)?,
            extension::TENSOR_WITH_GRAD => {
                let tensor = self.imports.tensor(index)?;
                python!(py, "tensor_rpc._torch", "with_grad")?.call1((tensor,))?
            }
            extension::ARRAY => self.imports.array(index)?,
            extension::BYTES => self.imports.bytes(index)?,
            _ => return Err(malformed()),
        };
        Ok(self.tensors[index].insert(read).clone())
    }
}

#[inline]
fn read<'a>(payload: &mut &'a [u8]) -> PyResult<ValueRef<'a>> {
    // It counts up to three levels for each of ours.
    rmpv::decode::read_value_ref_with_max_depth(payload, 3 * MAX_DEPTH).map_err(|_| malformed())
}
