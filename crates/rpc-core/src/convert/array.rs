//! ndarray's arrays.

use std::ptr::NonNull;

use ndarray::{
    ArcArray, ArrayBase, ArrayD, ArrayRef, ArrayViewD, ArrayViewMutD, Data, Dimension, ShapeBuilder,
};

use super::order::untransposed;
use crate::device::Storage;
use crate::memory::Buffer;
use crate::tensor::{Element, Layout, Tensor, TensorError};

const FITS: &str = "a tensor's layout lies within its storage, and within ndarray's limits";

impl Tensor {
    /// Takes over an array that owns its elements, with its strides and no copy.
    ///
    /// A view is copied. So is an array with a negative stride, which no tensor has.
    pub fn from_array<T: Element, D: Dimension>(
        array: ArrayBase<impl Data<Elem = T>, D>,
    ) -> Result<Self, TensorError> {
        if runs_backwards(&array) {
            return Self::from_vec(array.iter().copied().collect(), array.shape());
        }
        let array = array.into_owned();
        let (shape, strides) = (array.shape().to_vec(), strides_of(&array));
        let (values, offset) = array.into_raw_vec_and_offset();
        let storage = Storage::host(Buffer::from_vec(values));
        Self::from_storage(storage, T::DTYPE, &shape, &strides, offset.unwrap_or(0))
    }

    /// Shares the elements of `array`, unless it has a negative stride. Whichever side writes copies
    /// them first.
    #[allow(unsafe_code)]
    pub fn from_shared_array<T: Element, D: Dimension + 'static>(
        array: ArcArray<T, D>,
    ) -> Result<Self, TensorError> {
        if runs_backwards(&array) {
            return Self::from_array(array);
        }
        let layout = Layout::new(array.shape(), &strides_of(&array), 0)?;
        let start = NonNull::new(array.as_ptr().cast_mut()).expect("an array is never null");
        let len = layout.span().len() * size_of::<T>();
        // SAFETY: the span lies in the array's vector, which ndarray never writes while it is shared.
        let storage = unsafe { Storage::from_raw_parts(start.cast(), len, array) };
        Self::new(storage, T::DTYPE, layout)
    }

    /// Borrows the elements with no copy, whatever the strides.
    pub fn as_array<T: Element>(&self) -> Result<ArrayViewD<'_, T>, TensorError> {
        if self.is_contiguous() {
            return Ok(ArrayViewD::from_shape(self.shape(), self.as_slice()?).expect(FITS));
        }
        self.check_dtype::<T>()?;
        let span = &self.view.host_bytes()?[self.view.byte_span()];
        let span = T::cast(span).ok_or(TensorError::NotBool)?;
        Ok(ArrayViewD::from_shape(self.shape().strides(self.strides()), span).expect(FITS))
    }

    /// Borrows the elements for writing. It copies when [`Self::as_mut_slice`] does.
    pub fn as_array_mut<T: Element>(&mut self) -> Result<ArrayViewMutD<'_, T>, TensorError> {
        let shape = self.shape().to_vec();
        Ok(ArrayViewMutD::from_shape(shape, self.as_mut_slice()?).expect(FITS))
    }

    /// An array that owns the elements. It copies when [`Self::into_vec`] does, but not for a transpose.
    pub fn into_array<T: Element>(self) -> Result<ArrayD<T>, TensorError> {
        let (tensor, back) = untransposed(self)?;
        let shape = tensor.shape().to_vec();
        let array = ArrayD::from_shape_vec(shape, tensor.into_vec()?).expect(FITS);
        Ok(array.permuted_axes(back))
    }
}

fn runs_backwards<T, D: Dimension>(array: &ArrayRef<T, D>) -> bool {
    array.axes().any(|axis| axis.len > 1 && axis.stride < 0)
}

/// Of an array that does not run backwards, where only a stride that is never taken can be negative.
fn strides_of<T, D: Dimension>(array: &ArrayRef<T, D>) -> Vec<usize> {
    let strides = array.strides().iter();
    strides.map(|stride| stride.unsigned_abs()).collect()
}
