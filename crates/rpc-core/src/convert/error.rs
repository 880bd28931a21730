//! What can go wrong between a tensor and another library's.

use crate::tensor::{DType, TensorError};

/// Why a tensor could not be converted.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConvertError {
    /// The other library lacks this dtype.
    #[error("{library} has no dtype for {dtype}")]
    UnsupportedDType {
        /// The other library.
        library: &'static str,
        /// The tensor's dtype.
        dtype: DType,
    },
    /// No [`DType`] matches the other library's.
    #[error("a tensor cannot hold the {library} dtype {dtype}")]
    ForeignDType {
        /// The other library.
        library: &'static str,
        /// The dtype, as that library names it.
        dtype: String,
    },
    /// The elements are on a device that the conversion does not reach.
    #[error("cannot convert a {library} tensor on {device}: move it to the CPU first")]
    UnsupportedDevice {
        /// The other library.
        library: &'static str,
        /// The device.
        device: String,
    },
    /// The input breaks the rules of its own format.
    #[error("malformed {library} data: {reason}")]
    Malformed {
        /// The other library.
        library: &'static str,
        /// Which rule it breaks.
        reason: String,
    },
    /// A file has no tensor of this name.
    #[error("the file has no tensor named {0:?}")]
    NotFound(String),
    /// The tensor is on a device, misaligned, too large, or otherwise of no use.
    #[error(transparent)]
    Tensor(#[from] TensorError),
}
