//! Torch's tensors, through DLPack capsules.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::ptr;

use dlpark::ffi::{
    DLDataType, DLDataTypeCode as Code, DLDevice, DLDeviceType, DLManagedTensor, DLTensor,
};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use pyo3::{ffi, intern};
use rpc_core::{DType, Device};
use smallvec::SmallVec;

use super::{Dims, Span};
use crate::interpreter::python;

/// A consumer renames the capsule once the tensor is its own.
const UNUSED: &CStr = c"dltensor";

fn code_of(dtype: DType) -> Option<Code> {
    use DType::*;
    Some(match dtype {
        Bool => Code::BOOL,
        U8 | U16 | U32 | U64 => Code::UINT,
        I8 | I16 | I32 | I64 => Code::INT,
        F16 | F32 | F64 => Code::FLOAT,
        BF16 => Code::BFLOAT,
        C32 | C64 | C128 => Code::COMPLEX,
        F8E4M3 => Code::FLOAT8_E4M3FN,
        F8E5M2 => Code::FLOAT8_E5M2,
        F8E4M3Fnuz => Code::FLOAT8_E4M3FNUZ,
        F8E5M2Fnuz => Code::FLOAT8_E5M2FNUZ,
        F8E8M0 => Code::FLOAT8_E8M0FNU,
        _ => return None,
    })
}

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
    Ok(span_of(described).map(|span| (span, capsule)))
}

fn span_of(tensor: &DLTensor) -> Option<Span> {
    let dims = |start: *mut i64| -> Option<Dims> {
        // SAFETY: torch gives `ndim` sizes and as many strides.
        let dim = |index| usize::try_from(unsafe { start.add(index).read() }).ok();
        (0..tensor.ndim as usize).map(dim).collect()
    };
    let DLDataType { code, bits, .. } = tensor.dtype;
    let matches =
        |dtype: &DType| dtype.size() * 8 == usize::from(bits) && code_of(*dtype) == Some(code);
    Some(Span {
        address: tensor.data.expose_provenance() + tensor.byte_offset as usize,
        device: match tensor.device.device_type {
            DLDeviceType::CPU | DLDeviceType::CUDAHOST => Device::CPU,
            DLDeviceType::CUDA => rpc_cuda::cuda(tensor.device.device_id.try_into().ok()?),
            _ => return None,
        },
        dtype: DType::ALL.into_iter().find(matches)?,
        shape: dims(tensor.shape)?,
        strides: dims(tensor.strides)?,
    })
}

#[repr(C)]
struct Managed<O> {
    /// First, so that the deleter's pointer to it is one to the whole.
    tensor: DLManagedTensor,
    /// The shape, and then the strides.
    dims: SmallVec<i64, 8>,
    _owner: O,
}

unsafe extern "C" fn delete<O>(tensor: *mut DLManagedTensor) {
    // SAFETY: `import` boxed it, and its one owner calls this once.
    drop(unsafe { Box::from_raw(tensor.cast::<Managed<O>>()) });
}

/// A tensor of torch's over `span`. It drops `owner` on any thread, with or without the GIL.
///
/// # Safety
/// The span must be writable memory that nothing else uses, for as long as `owner` lives.
pub(super) unsafe fn import<'py, O: Send + 'static>(
    py: Python<'py>,
    span: &Span,
    owner: O,
) -> PyResult<Bound<'py, PyAny>> {
    let from_dlpack = python!(py, "torch._C", "_from_dlpack")?;
    let code =
        code_of(span.dtype).ok_or_else(|| super::import::unsupported(span.dtype, "torch"))?;
    let dl_tensor = DLTensor {
        data: ptr::with_exposed_provenance_mut(span.address),
        device: DLDevice {
            device_type: if span.device == Device::CPU {
                DLDeviceType::CPU
            } else {
                DLDeviceType::CUDA
            },
            device_id: span.device.index() as i32,
        },
        ndim: span.shape.len() as i32,
        dtype: DLDataType {
            code,
            bits: (span.dtype.size() * 8) as u8,
            lanes: 1,
        },
        shape: ptr::null_mut(),
        strides: ptr::null_mut(),
        byte_offset: 0,
    };
    let managed = Box::into_raw(Box::new(Managed {
        tensor: DLManagedTensor {
            dl_tensor,
            manager_ctx: ptr::null_mut(),
            deleter: Some(delete::<O>),
        },
        dims: span
            .shape
            .iter()
            .chain(&span.strides)
            .map(|&dim| dim as i64)
            .collect(),
        _owner: owner,
    }));
    // SAFETY: the box is ours until torch renames the capsule, and `dims` does not move in it.
    unsafe {
        let dims = (*managed).dims.as_mut_ptr();
        (*managed).tensor.dl_tensor.shape = dims;
        (*managed).tensor.dl_tensor.strides = dims.add(span.shape.len());
        let capsule = ffi::PyCapsule_New(managed.cast(), UNUSED.as_ptr(), None);
        let capsule = Bound::from_owned_ptr_or_err(py, capsule)?;
        let tensor = from_dlpack.call1((&capsule,));
        if ffi::PyCapsule_IsValid(capsule.as_ptr(), UNUSED.as_ptr()) != 0 {
            delete::<O>(managed.cast());
        }
        tensor
    }
}
