//! What can go wrong when a tensor is made, viewed or read.

use super::DType;
use crate::device::{Device, DeviceError};
use crate::memory::OutOfMemory;

/// Why a tensor could not be made, viewed or read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TensorError {
    /// A shape, stride, index or size does not fit, as the text says.
    #[error("{0}")]
    Shape(String),
    /// The elements are of another type.
    #[error("the tensor holds {actual}, not {requested}")]
    DType {
        /// The tensor's dtype.
        actual: DType,
        /// The dtype asked for.
        requested: DType,
    },
    /// The elements do not lie in order in memory.
    #[error("the tensor is not contiguous: call contiguous() first, or use to_vec()")]
    NotContiguous,
    /// The bytes are not in host memory.
    #[error("the tensor is on {0}: call to_device(Device::CPU) first")]
    NotOnHost(Device),
    /// The storage does not start at an address that suits the dtype.
    #[error("the storage is not aligned for {0}")]
    Misaligned(DType),
    /// A `bool` tensor holds other bytes than 0 and 1.
    #[error("the tensor holds a byte that is neither true nor false: read it with as_bytes()")]
    NotBool,
    /// There is no memory for this many bytes.
    #[error("cannot allocate {0} bytes for a tensor")]
    OutOfMemory(usize),
    /// A device could not be used.
    #[error(transparent)]
    Device(DeviceError),
}

impl From<DeviceError> for TensorError {
    fn from(error: DeviceError) -> Self {
        match error {
            DeviceError::OutOfMemory { device, bytes } if device == Device::CPU => {
                Self::OutOfMemory(bytes)
            }
            error => Self::Device(error),
        }
    }
}

impl From<OutOfMemory> for TensorError {
    fn from(OutOfMemory(bytes): OutOfMemory) -> Self {
        Self::OutOfMemory(bytes)
    }
}

/// Returns [`TensorError::Shape`] with this text unless the condition holds.
macro_rules! ensure_shape {
    ($condition:expr, $($text:tt)*) => {
        if !$condition {
            return Err($crate::tensor::TensorError::Shape(format!($($text)*)));
        }
    };
}
pub(super) use ensure_shape;
