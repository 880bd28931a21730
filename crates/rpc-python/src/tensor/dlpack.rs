//! Torch's tensors, through DLPack capsules.
#![allow(unsafe_code)]

use std::ffi::CStr;

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use pyo3::{ffi, intern};
use rpc_core::convert::dlpark::ffi::{DLDataTypeCode as Code, DLManagedTensor};
use rpc_core::convert::dlpark::{DlpackFlags, legacy};

use super::Span;
use crate::errors::runtime;
use crate::interpreter::python;

/// A consumer renames the capsule once the tensor is its own.
const UNUSED: &CStr = c"dltensor";

/// Where a tensor's elements lie, and the capsule that keeps them there. `None` if those bytes alone are
/// not its value, or have no dtype of ours.
pub(super) fn export<'py>(
    tensor: &Bound<'py, PyAny>,
) -> PyResult<Option<(Span, Bound<'py, PyAny>)>> {
    let py = tensor.py();
    // DLPack takes some dtypes, such as `uint4`, for others.
    let dtypes = python!(py, "tensor_rpc._torch", "PLAIN_DTYPES")?;
    if !dtypes.contains(tensor.getattr(intern!(py, "dtype"))?)?
        || !tensor
            .getattr(intern!(py, "layout"))?
            .is(python!(py, "torch", "strided")?)
        || tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?
    {
        return Ok(None);
    }
    // It refuses what has no memory, such as a nested tensor.
    let Ok(capsule) = python!(py, "torch._C", "_to_dlpack")?.call1((tensor,)) else {
        return Ok(None);
    };
    let managed = capsule.cast::<PyCapsule>()?.pointer_checked(Some(UNUSED))?;
    // SAFETY: a capsule of that name holds such a tensor, for as long as the capsule lives.
    let described = unsafe { &managed.cast::<DLManagedTensor>().as_ref().dl_tensor };
    if described.dtype.code == Code::COMPLEX
        && tensor.call_method0(intern!(py, "is_conj"))?.is_truthy()?
    {
        return Ok(None);
    }
    // SAFETY: torch gives `ndim` sizes and as many strides.
    match unsafe { Span::of_dlpack(described) } {
        Ok(span) if !lacks_memory(tensor, &span)? => Ok(Some((span, capsule))),
        _ => Ok(None),
    }
}

/// Torch still exports a view that reaches past its storage, once that has been resized.
fn lacks_memory(tensor: &Bound<'_, PyAny>, span: &Span) -> PyResult<bool> {
    let py = tensor.py();
    let offset = tensor.call_method0(intern!(py, "storage_offset"))?;
    let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
    let room: usize = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
    let (start, len) = (
        offset.extract::<usize>()? * span.dtype.size(),
        span.byte_len(),
    );
    Ok(len > 0 && start + len > room)
}

/// A tensor of torch's over `span`. It drops `owner` on any thread, with or without the GIL.
///
/// # Safety
/// The span must stay valid while torch uses it, which may be for as long as `owner` lives. Unless the result
/// is only read, it must be writable memory that nothing else uses.
pub(super) unsafe fn import<'py, O: Send + 'static>(
    py: Python<'py>,
    span: Span,
    owner: O,
) -> PyResult<Bound<'py, PyAny>> {
    let from_dlpack = python!(py, "torch._C", "_from_dlpack")?;
    // SAFETY: the caller's promise is the same.
    let managed = unsafe { span.into_managed(owner, DlpackFlags::empty()) };
    let managed: legacy::Dlpack = managed.map_err(runtime)?;
    // SAFETY: the capsule has no destructor, so the tensor is ours until torch renames it.
    unsafe {
        let capsule = ffi::PyCapsule_New(managed.as_ptr().cast(), UNUSED.as_ptr(), None);
        let capsule = Bound::from_owned_ptr_or_err(py, capsule)?;
        let tensor = from_dlpack.call1((&capsule,));
        if ffi::PyCapsule_IsValid(capsule.as_ptr(), UNUSED.as_ptr()) == 0 {
            std::mem::forget(managed);
        }
        tensor
    }
}
