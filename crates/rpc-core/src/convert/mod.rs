//! Conversions to and from other libraries' tensors, each behind a cargo feature.
//!
//! | feature | methods of [`Tensor`](crate::Tensor) | here |
//! | --- | --- | --- |
//! | `ndarray` | `from_array`, `from_shared_array`, `as_array`, `as_array_mut`, `into_array` | |
//! | `candle` | `from_candle`, `from_candle_shared`, `into_candle` | |
//! | `safetensors` | `to_safetensors` | `TensorFile` |
//! | `dlpack` | `from_dlpack`, `into_dlpack`, `to_dlpack_read_only` | `Span` |
//!
//! Each feature also re-exports its library here, in the version that these methods take.

#[cfg(feature = "ndarray")]
mod array;
#[cfg(feature = "candle")]
mod candle;
#[cfg(feature = "dlpack")]
mod dlpack;
mod error;
#[cfg(any(feature = "candle", feature = "ndarray"))]
mod order;
#[cfg(feature = "safetensors")]
mod tensor_file;

#[cfg(feature = "candle")]
pub use candle_core;
pub use error::ConvertError;
#[cfg(feature = "ndarray")]
pub use ndarray;
#[cfg(feature = "dlpack")]
pub use {dlpack::Span, dlpark};
#[cfg(feature = "safetensors")]
pub use {safetensors, tensor_file::TensorFile};
