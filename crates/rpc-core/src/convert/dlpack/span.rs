//! Reads DLPack's description of a tensor, and names dtypes and devices in its terms.

use dlpark::ffi::{DLDataType, DLDataTypeCode as Code, DLDevice, DLDeviceType, DLTensor};
use smallvec::SmallVec;

use super::{LIBRARY, unsupported};
use crate::convert::ConvertError;
use crate::device::Device;
use crate::tensor::{DType, Layout, Tensor, TensorError};

const CUDA: &str = "cuda";

/// Where elements lie, on the host or a CUDA device, with no claim on them. It is for bindings that keep
/// the memory alive in their own way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    /// Of the first element.
    pub address: usize,
    /// The device that the address is on.
    pub device: Device,
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each dimension.
    pub shape: SmallVec<usize, 4>,
    /// In elements.
    pub strides: SmallVec<usize, 4>,
}

impl Span {
    /// That of `tensor`, with an address that counts from the start of its storage.
    #[inline]
    pub fn of_tensor(tensor: &Tensor) -> Self {
        Self {
            address: tensor.offset() * tensor.dtype().size(),
            device: tensor.device(),
            dtype: tensor.dtype(),
            shape: tensor.shape().into(),
            strides: tensor.strides().into(),
        }
    }

    /// Checks and reads a description. A negative stride is an error.
    ///
    /// # Safety
    /// Its `shape` and `strides` must each be null or point to `ndim` numbers.
    #[inline]
    pub unsafe fn of_dlpack(tensor: &DLTensor) -> Result<Self, ConvertError> {
        // SAFETY: the caller's promise is the same.
        let (span, reversed) = unsafe { Self::forwards(tensor) }?;
        match reversed.first() {
            None => Ok(span),
            Some(dim) => {
                Err(TensorError::Shape(format!("dimension {dim} has a negative stride")).into())
            }
        }
    }

    /// The same elements from the lowest address up, and the dimensions that were reversed for that.
    ///
    /// # Safety
    /// As for [`Self::of_dlpack`].
    pub(super) unsafe fn forwards(tensor: &DLTensor) -> Result<(Self, Vec<usize>), ConvertError> {
        let (dtype, device) = (dtype_of(tensor.dtype)?, device_of(tensor.device)?);
        // SAFETY: the caller's promise, and dlpark refuses a null shape or a negative `ndim`.
        let (sizes, steps) = unsafe { (tensor.shape(), tensor.strides()) };
        let (sizes, steps) = (sizes.map_err(malformed)?, steps.map_err(malformed)?);
        if sizes.iter().any(|&size| size < 0) {
            return Err(malformed(format!("shape {sizes:?} has a negative size")));
        }
        let magnitudes = |dims: &[i64]| -> SmallVec<usize, 4> {
            dims.iter().map(|dim| dim.unsigned_abs() as usize).collect()
        };
        let shape = magnitudes(sizes);
        let layout = match steps {
            Some(steps) => Layout::new(&shape, &magnitudes(steps), 0)?,
            None => Layout::contiguous(&shape)?,
        };
        let (strides, len) = (layout.strides(), layout.span().len() * dtype.size());
        let (mut reversed, mut below) = (Vec::new(), 0);
        for (dim, &step) in steps.unwrap_or_default().iter().enumerate() {
            if step < 0 && shape[dim] > 1 && len > 0 {
                reversed.push(dim);
                below += (shape[dim] - 1) * strides[dim] * dtype.size();
            }
        }
        let (data, offset) = (tensor.data, tensor.byte_offset as usize);
        let address = (data.expose_provenance().checked_add(offset))
            .and_then(|first| first.checked_sub(below))
            .filter(|&lowest| lowest.checked_add(len).is_some())
            .filter(|&lowest| len == 0 || !data.is_null() && lowest != 0)
            .ok_or_else(|| malformed(format!("no elements can lie at {data:p} + {offset}")))?;
        let span = Self {
            address,
            device,
            dtype,
            shape,
            strides: strides.into(),
        };
        Ok((span, reversed))
    }

    /// The bytes from the first element to the end of the last.
    #[inline]
    pub fn byte_len(&self) -> usize {
        if self.shape.contains(&0) {
            return 0;
        }
        let axes = self.shape.iter().zip(&self.strides);
        let last: usize = axes.map(|(size, stride)| (size - 1) * stride).sum();
        (last + 1) * self.dtype.size()
    }
}

#[inline]
pub(super) fn data_type(dtype: DType) -> DLDataType {
    use DType::*;
    let code = match dtype {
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
    };
    let (bits, lanes) = ((dtype.size() * 8) as u8, 1);
    DLDataType { code, bits, lanes }
}

fn dtype_of(theirs: DLDataType) -> Result<DType, ConvertError> {
    let DLDataType { code, bits, lanes } = theirs;
    let ours = DType::ALL.into_iter().find(|&it| data_type(it) == theirs);
    ours.ok_or_else(|| ConvertError::ForeignDType {
        library: LIBRARY,
        dtype: format!("(code {}, bits {bits}, lanes {lanes})", code.0),
    })
}

#[inline]
pub(super) fn dl_device(device: Device) -> Result<DLDevice, ConvertError> {
    let (device_type, device_id) = match i32::try_from(device.index()) {
        _ if device == Device::CPU => (DLDeviceType::CPU, 0),
        Ok(index) if device.kind() == CUDA => (DLDeviceType::CUDA, index),
        _ => return Err(unsupported(device)),
    };
    Ok(DLDevice {
        device_type,
        device_id,
    })
}

fn device_of(theirs: DLDevice) -> Result<Device, ConvertError> {
    match (theirs.device_type, theirs.device_id) {
        (DLDeviceType::CPU | DLDeviceType::CUDAHOST | DLDeviceType::ROCMHOST, _) => Ok(Device::CPU),
        (DLDeviceType::CUDA, index @ 0..) => Ok(Device::new(CUDA, index.cast_unsigned())),
        (DLDeviceType(kind), index) => Err(unsupported(format!("device {index} of type {kind}"))),
    }
}

fn malformed(reason: impl ToString) -> ConvertError {
    ConvertError::Malformed {
        library: LIBRARY,
        reason: reason.to_string(),
    }
}
