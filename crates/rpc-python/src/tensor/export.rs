//! Gathers the tensors of a message that is to be sent.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::sync::{Arc, OnceLock};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rpc_core::{DType, Device, Storage, Tensor};
use rpc_cuda::StreamGuard;
use smallvec::SmallVec;

use super::{Span, cuda, dlpack, numpy, torch_class};
use crate::completers::{Completers, Keeper};
use crate::errors::runtime;
use crate::worker::Worker;

/// Memory of Python's that can travel as it is.
pub(crate) struct Source<'py> {
    span: Span,
    /// Keeps the memory alive.
    owner: Bound<'py, PyAny>,
    /// If it is torch's.
    pub(crate) tensor: Option<Bound<'py, PyAny>>,
}

impl<'py> Source<'py> {
    pub(crate) fn of(object: &Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        let source = if object.get_type().is(torch_class(object.py())?) {
            dlpack::export(object)?.map(|(span, owner)| (span, owner, Some(object.clone())))
        } else if numpy::is_array(object)? {
            numpy::export(object)?.map(|span| (span, object.clone(), None))
        } else {
            None
        };
        let source = source.map(|(span, owner, tensor)| Self {
            span,
            owner,
            tensor,
        });
        Ok(source.filter(|source| source.is_usable()))
    }

    pub(crate) fn of_bytes(bytes: &Bound<'py, PyBytes>) -> Self {
        let slice = bytes.as_bytes();
        let span = Span {
            address: slice.as_ptr().expose_provenance(),
            device: Device::CPU,
            dtype: DType::U8,
            shape: [slice.len()].into(),
            strides: [1].into(),
        };
        Self {
            span,
            owner: bytes.clone().into_any(),
            tensor: None,
        }
    }

    fn is_usable(&self) -> bool {
        let Span { address, dtype, .. } = self.span;
        self.span.byte_len() == 0 || address != 0 && address.is_multiple_of(dtype.size())
    }

    /// Where its storage starts, if other tensors may be views of that too.
    fn storage_start(&self) -> PyResult<Option<usize>> {
        let Some(tensor) = self.tensor.as_ref().filter(|_| self.span.byte_len() > 0) else {
            return Ok(None);
        };
        let offset: usize = tensor
            .call_method0(intern!(tensor.py(), "storage_offset"))?
            .extract()?;
        Ok(Some(self.span.address - offset * self.span.dtype.size()))
    }
}

/// By index.
#[derive(Default)]
pub(crate) struct Exports<'py>(SmallVec<Source<'py>, 2>);

/// What a message's tensors need while it is sent: their memory, and torch's streams as the current ones.
#[derive(Default)]
pub(crate) struct Loan<'py> {
    sources: Exports<'py>,
    /// The owner of every storage on the host. If any outlives the loan, it gets the sources.
    owner: Option<(Arc<OnceLock<Keeper>>, Arc<Completers>)>,
    streams: SmallVec<(Device, StreamGuard), 1>,
    /// The size of the tensors.
    pub(crate) bytes: usize,
}

impl Drop for Loan<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some((owner, completers)) = &mut self.owner
            && Arc::get_mut(owner).is_none()
        {
            let objects = self.sources.0.drain(..).map(|source| source.owner.unbind());
            owner.get_or_init(|| Keeper::new(objects.collect(), completers));
        }
    }
}

impl<'py> Exports<'py> {
    /// Gives its index.
    #[inline]
    pub(crate) fn push(&mut self, source: Source<'py>) -> usize {
        self.0.push(source);
        self.0.len() - 1
    }

    /// Fills `tensors`. Views of one storage of torch's become views of one of ours.
    #[inline]
    pub(crate) fn lend(self, worker: &Worker, tensors: &mut Vec<Tensor>) -> PyResult<Loan<'py>> {
        let mut loan = Loan::default();
        if self.0.is_empty() {
            return Ok(loan);
        }
        let start = |source: &Source<'_>| match self.0.len() {
            1 => Ok(None),
            _ => source.storage_start(),
        };
        let mut order = SmallVec::<_, 2>::new();
        for (index, source) in self.0.iter().enumerate() {
            order.push((start(source)?, source.span.device, index));
        }
        order.sort_unstable();
        let (host_owner, _) = loan
            .owner
            .insert((Arc::default(), worker.completers.clone()));
        let host_owner = host_owner.clone();
        let mut made: SmallVec<Option<Tensor>, 2> = self.0.iter().map(|_| None).collect();
        for group in order.chunk_by(|a, b| a.0.is_some() && (a.0, a.1) == (b.0, b.1)) {
            let (start, device, first) = group[0];
            let Source { span, owner, .. } = &self.0[first];
            let spans = || {
                group
                    .iter()
                    .map(|&(.., index)| (index, &self.0[index].span))
            };
            let start = start.unwrap_or(span.address);
            let ends = spans().map(|(_, span)| span.address + span.byte_len());
            let len = ends.max().unwrap_or(start) - start;
            loan.bytes += spans().map(|(_, span)| span.byte_len()).sum::<usize>();
            let storage = if device == Device::CPU {
                let start = NonNull::new(ptr::with_exposed_provenance_mut(start));
                // SAFETY: the bytes lie in one allocation, which the loan or its owner keeps alive. Like any reader
                // of a tensor, this relies on the user's other threads to leave it alone meanwhile.
                unsafe {
                    Storage::from_raw_parts(
                        start.unwrap_or(NonNull::dangling()),
                        len,
                        host_owner.clone(),
                    )
                }
            } else {
                if loan.streams.iter().all(|(entered, _)| *entered != device) {
                    loan.streams
                        .push((device, cuda::current_stream(owner.py(), device)?.enter()));
                }
                // SAFETY: any view keeps all of its storage alive.
                unsafe { cuda::storage(worker, device, (start, len), owner) }?
            };
            for (
                index,
                Span {
                    address,
                    dtype,
                    shape,
                    strides,
                    ..
                },
            ) in spans()
            {
                let offset = (address - start) / dtype.size();
                let tensor = Tensor::from_storage(storage.clone(), *dtype, shape, strides, offset);
                made[index] = Some(tensor.map_err(runtime)?);
            }
        }
        tensors.extend(made.into_iter().flatten());
        loan.sources = self;
        drop(host_owner);
        Ok(loan)
    }
}
