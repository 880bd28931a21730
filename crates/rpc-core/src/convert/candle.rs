//! candle's tensors.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use candle_core::CpuStorage;
use candle_core::op::BackpropOp;

use super::ConvertError;
use super::order::untransposed;
use crate::device::Storage;
use crate::tensor::{DType, Tensor};

const LIBRARY: &str = "candle";

impl Tensor {
    /// Copies the elements of a tensor on candle's CPU device.
    ///
    /// Any handle to a candle tensor can write to it in place, and candle does not say whether there are
    /// others. So sharing takes a promise: see [`Self::from_candle_shared`].
    pub fn from_candle(tensor: &candle_core::Tensor) -> Result<Self, ConvertError> {
        let (locked, _) = tensor.storage_and_layout();
        // SAFETY: the view is gone before the lock, which keeps writers out.
        let view = unsafe { view_of(tensor, &locked) }?;
        Ok(view.copy()?)
    }

    /// Shares the elements of a tensor on candle's CPU device, with its strides and no copy. Writing to
    /// the result copies them first.
    ///
    /// # Safety
    /// Nothing may write to `tensor`'s storage in place, as `Var::set` and `slice_set` do, while the
    /// result or a clone or view of it lives. A call keeps none once it has been made.
    pub unsafe fn from_candle_shared(tensor: &candle_core::Tensor) -> Result<Self, ConvertError> {
        // SAFETY: the caller's promise is the same.
        unsafe { view_of(tensor, &tensor.storage_and_layout().0) }
    }

    /// A tensor on candle's CPU device, which keeps its elements in a vector of its own. So this copies
    /// when [`Self::into_vec`] does, but not for a transpose.
    pub fn into_candle(self) -> Result<candle_core::Tensor, ConvertError> {
        let (tensor, back) = untransposed(self)?;
        let shape = tensor.shape().to_vec();
        let storage = candle_core::Storage::Cpu(into_storage(tensor)?);
        let tensor = candle_core::Tensor::from_storage(storage, shape, BackpropOp::none(), false);
        Ok(tensor.permute(back).expect("an order of its dimensions"))
    }
}

/// # Safety
/// `storage` must be that of `tensor`, and must not be written while the result or a view of it lives.
unsafe fn view_of(
    tensor: &candle_core::Tensor,
    storage: &candle_core::Storage,
) -> Result<Tensor, ConvertError> {
    let candle_core::Storage::Cpu(storage) = storage else {
        return Err(ConvertError::UnsupportedDevice {
            library: LIBRARY,
            device: format!("{:?}", tensor.device().location()),
        });
    };
    let (dtype, bytes) = bytes_of(storage).ok_or_else(|| ConvertError::ForeignDType {
        library: LIBRARY,
        dtype: tensor.dtype().as_str().to_owned(),
    })?;
    // Detached, so that it keeps no graph alive.
    let (start, owner) = (NonNull::from(bytes).cast(), tensor.detach());
    // SAFETY: the owner keeps the vector alive, and the caller keeps it as it is.
    let storage = unsafe { Storage::from_raw_parts(start, bytes.len(), owner) };
    let (shape, strides) = (tensor.dims(), tensor.stride());
    let offset = tensor.layout().start_offset();
    Ok(Tensor::from_storage(
        storage, dtype, shape, strides, offset,
    )?)
}

/// The dtypes that have one name and one Rust type on both sides. `F8E8M0` has no Rust type on either.
macro_rules! shared_dtypes {
    ($($name:ident)*) => {
        fn bytes_of(storage: &CpuStorage) -> Option<(DType, &[u8])> {
            match storage {
                $(CpuStorage::$name(values) => Some((DType::$name, bytemuck::cast_slice(values))),)*
                CpuStorage::F8E8M0(bytes) => Some((DType::F8E8M0, bytes)),
                _ => None,
            }
        }

        fn into_storage(mut tensor: Tensor) -> Result<CpuStorage, ConvertError> {
            match tensor.dtype() {
                $(DType::$name => Ok(CpuStorage::$name(tensor.into_vec()?)),)*
                DType::F8E8M0 => {
                    tensor.view.make_mut().dtype = DType::U8;
                    Ok(CpuStorage::F8E8M0(tensor.into_vec()?))
                }
                dtype => Err(ConvertError::UnsupportedDType { library: LIBRARY, dtype }),
            }
        }
    };
}

shared_dtypes!(U8 U32 I16 I32 I64 F16 BF16 F32 F64 F8E4M3);
