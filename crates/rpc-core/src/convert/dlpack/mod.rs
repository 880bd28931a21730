//! DLPack's managed tensors, both legacy and versioned.
#![allow(unsafe_code)]

mod managed;
mod span;

use std::ptr::{self, NonNull};

use dlpark::{DlpackFlags, Managed, ManagedTensorBase, versioned};
pub use span::Span;

use super::ConvertError;
use crate::device::{Device, Storage};
use crate::tensor::{Tensor, TensorError};

const LIBRARY: &str = "DLPack";

impl Tensor {
    /// Takes over a tensor in host memory, with its strides and no copy. Writing to the result copies it
    /// first. One with a negative stride, which no tensor has, is copied now.
    ///
    /// The deleter runs when the last handle to the elements is dropped, or at once after an error.
    ///
    /// # Safety
    /// The bytes from its first element in memory to its last must be as [`Storage::from_raw_parts`]
    /// demands, until the deleter runs.
    pub unsafe fn from_dlpack<M: ManagedTensorBase + 'static>(
        managed: Managed<M>,
    ) -> Result<Self, ConvertError> {
        // SAFETY: a `Managed` keeps its description readable and unchanged.
        let (span, reversed) = unsafe { Span::forwards(managed.tensor()) }?;
        if span.device != Device::CPU {
            return Err(unsupported(span.device));
        }
        let start = NonNull::new(ptr::with_exposed_provenance_mut(span.address));
        let start = start.unwrap_or(NonNull::dangling());
        // SAFETY: the caller's promise. Only a span of no bytes has no address.
        let storage = unsafe { Storage::from_raw_parts(start, span.byte_len(), managed) };
        let tensor = Self::from_storage(storage, span.dtype, &span.shape, &span.strides, 0)?;
        Ok(match reversed.is_empty() {
            true => tensor,
            false => flipped(&tensor, &reversed)?,
        })
    }

    /// Hands the elements to a consumer that may write to them. `M` is `DLManagedTensorVersioned` or the
    /// legacy `DLManagedTensor`.
    ///
    /// If the storage is shared or foreign, the consumer gets a contiguous copy, flagged `IS_COPIED`.
    /// Otherwise it gets the storage itself, whatever the strides.
    pub fn into_dlpack<M: ManagedTensorBase>(mut self) -> Result<Managed<M>, ConvertError> {
        self.view.host_bytes()?;
        let mut flags = DlpackFlags::empty();
        if self.sole_bytes().is_none() {
            (self, flags) = (self.copy()?, DlpackFlags::IS_COPIED);
        }
        let bytes = self.sole_bytes().expect("a copy has one handle");
        let start = bytes.as_mut_ptr().expose_provenance();
        // SAFETY: the storage holds the span, and this last handle to it is never read.
        unsafe { span_of(&self, start).into_managed(self.into_storage(), flags) }
    }

    /// Shares the elements with no copy, flagged `READ_ONLY`. For a consumer that ignores the flag, use
    /// [`Self::into_dlpack`].
    pub fn to_dlpack_read_only(&self) -> Result<versioned::Dlpack, ConvertError> {
        let start = self.view.host_bytes()?.as_ptr().expose_provenance();
        // SAFETY: the storage holds the span, and no tensor writes to a storage that is shared.
        unsafe { span_of(self, start).into_managed(self.storage().clone(), DlpackFlags::READ_ONLY) }
    }
}

/// Of a tensor whose storage starts at `start`. DLPack asks that an empty one have no address.
fn span_of(tensor: &Tensor, start: usize) -> Span {
    let mut span = Span::of_tensor(tensor);
    span.address = match tensor.numel() {
        0 => 0,
        _ => start + span.address,
    };
    span
}

/// A copy in which the entries of each of `dims` come in reverse order.
fn flipped(tensor: &Tensor, dims: &[usize]) -> Result<Tensor, TensorError> {
    let mut copy = tensor.copy()?;
    for &dim in dims {
        let count = copy.shape()[dim];
        let entry = copy.strides()[dim] * copy.dtype().size();
        for entries in copy.as_bytes_mut()?.chunks_exact_mut(count * entry) {
            // The first pass also reverses the bytes within each entry, and the second undoes that.
            entries.reverse();
            entries.chunks_exact_mut(entry).for_each(<[u8]>::reverse);
        }
    }
    Ok(copy)
}

fn unsupported(device: impl ToString) -> ConvertError {
    ConvertError::UnsupportedDevice {
        library: LIBRARY,
        device: device.to_string(),
    }
}
