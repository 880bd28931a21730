//! Hands the tensors of a received message to torch or NumPy.
#![allow(unsafe_code)]

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};
use rpc_core::{DType, Device, Storage, Tensor};
use rustc_hash::FxHashMap;

use super::{Span, cuda, dlpack, numpy, torch_class};
use crate::errors::runtime;
use crate::interpreter::python;

/// Torch's kernels take the alignment of their own allocations for granted in places.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(super) struct Line([u8; 64]);

/// Host memory that is Python's alone from now on.
#[expect(dead_code, reason = "held for its drop")]
pub(super) enum Memory {
    Whole(Storage),
    Copied(Vec<Line>),
}

impl Memory {
    /// With its address.
    fn take(mut storage: Storage) -> PyResult<(Self, usize)> {
        let bytes = storage
            .as_bytes()
            .ok_or_else(|| runtime("a GPU tensor needs torch"))?;
        let is_aligned =
            bytes.len() > size_of::<Line>() && bytes.as_ptr().cast::<Line>().is_aligned();
        if is_aligned && let Some(bytes) = storage.bytes_mut() {
            let address = bytes.as_mut_ptr().expose_provenance();
            return Ok((Self::Whole(storage), address));
        }
        let bytes = storage.as_bytes().unwrap_or_default();
        let mut lines = vec![Line([0; _]); bytes.len().div_ceil(size_of::<Line>())];
        for (line, bytes) in lines.iter_mut().zip(bytes.chunks(size_of::<Line>())) {
            line.0[..bytes.len()].copy_from_slice(bytes);
        }
        let address = lines.as_mut_ptr().expose_provenance();
        Ok((Self::Copied(lines), address))
    }
}

pub(super) fn unsupported(dtype: DType, library: &str) -> PyErr {
    PyTypeError::new_err(format!(
        "a tensor of {dtype} has come, and {library} has no such dtype"
    ))
}

pub(crate) struct Imports<'py> {
    py: Python<'py>,
    /// By index. A tensor that shares its storage has the index of the first that does.
    entries: Vec<(Option<Span>, usize)>,
    /// By the index of their first tensors.
    storages: Vec<Option<Held<'py>>>,
}

enum Held<'py> {
    Sole(Storage),
    Shared(Storage),
    /// All of its bytes, as one tensor of torch's.
    Imported(Bound<'py, PyAny>),
}

impl<'py> Imports<'py> {
    #[inline]
    pub(crate) fn new(py: Python<'py>, tensors: &mut Vec<Tensor>) -> Self {
        let (mut entries, mut storages) = (Vec::new(), Vec::<Option<Held<'py>>>::new());
        let (mut firsts, is_alone) = (FxHashMap::default(), tensors.len() == 1);
        for (index, tensor) in tensors.drain(..).enumerate() {
            let first = match is_alone {
                true => index,
                false => *firsts.entry(tensor.storage().identity()).or_insert(index),
            };
            entries.push((Some(Span::of_tensor(&tensor)), first));
            storages.push(None);
            let held = if first == index {
                Held::Sole
            } else {
                Held::Shared
            };
            storages[first] = Some(held(tensor.into_storage()));
        }
        Self {
            py,
            entries,
            storages,
        }
    }

    fn take(&mut self, index: usize) -> PyResult<(Span, &mut Option<Held<'py>>)> {
        let entry = self.entries.get_mut(index);
        let found = entry.and_then(|(span, first)| Some((span.take()?, *first)));
        let (span, first) =
            found.ok_or_else(|| runtime("a message names a tensor that it lacks"))?;
        Ok((span, &mut self.storages[first]))
    }

    /// For those who share no storage: each gets the bytes for itself.
    fn take_own(&mut self, index: usize) -> PyResult<(Span, Storage)> {
        let (span, held) = self.take(index)?;
        match held.take() {
            Some(Held::Sole(storage)) => Ok((span, storage)),
            Some(Held::Shared(storage)) => {
                *held = Some(Held::Shared(storage.clone()));
                Ok((span, storage))
            }
            _ => Err(runtime("an array shares its storage with a tensor")),
        }
    }

    pub(crate) fn bytes(&mut self, index: usize) -> PyResult<Bound<'py, PyAny>> {
        let (_, storage) = self.take_own(index)?;
        Ok(PyBytes::new(self.py, storage.as_bytes().unwrap_or_default()).into_any())
    }

    pub(crate) fn array(&mut self, index: usize) -> PyResult<Bound<'py, PyAny>> {
        let (mut span, storage) = self.take_own(index)?;
        let (memory, address) = Memory::take(storage)?;
        span.address += address;
        numpy::import(self.py, &span, memory)
    }

    /// Without torch it is an array.
    pub(crate) fn tensor(&mut self, index: usize) -> PyResult<Bound<'py, PyAny>> {
        let py = self.py;
        if torch_class(py)?.is_none() {
            return self.array(index);
        }
        let (span, held) = self.take(index)?;
        let bytes = match held.take().expect("only a sole tensor leaves none") {
            Held::Sole(storage) if span.device == Device::CPU => return on_host(py, span, storage),
            Held::Sole(storage) | Held::Shared(storage) => whole(py, storage)?,
            Held::Imported(bytes) => bytes,
        };
        *held = Some(Held::Imported(bytes.clone()));
        python!(py, "tensor_rpc._torch", "view_of")?.call1((
            bytes,
            span.dtype.to_string(),
            span.address / span.dtype.size(),
            PyTuple::new(py, &span.shape[..])?,
            PyTuple::new(py, &span.strides[..])?,
        ))
    }
}

fn on_host(py: Python<'_>, mut span: Span, storage: Storage) -> PyResult<Bound<'_, PyAny>> {
    let (memory, address) = Memory::take(storage)?;
    span.address += address;
    // SAFETY: the span lies in its storage, as rpc-core has checked, and the memory is ours alone.
    unsafe { dlpack::import(py, span, memory) }
}

fn whole(py: Python<'_>, storage: Storage) -> PyResult<Bound<'_, PyAny>> {
    if storage.device() != Device::CPU {
        return cuda::copy_to_torch(py, storage);
    }
    let len = storage.len();
    let bytes = Tensor::filling(storage, DType::U8, &[len]).map_err(runtime)?;
    on_host(py, Span::of_tensor(&bytes), bytes.into_storage())
}
