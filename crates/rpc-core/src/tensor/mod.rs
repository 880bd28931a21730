//! A typed, strided view of a storage.

mod dtype;
mod error;
mod layout;
mod views;

use std::fmt;

pub use dtype::{DType, Element};
pub use error::TensorError;
use error::ensure_shape;
pub(crate) use layout::Layout;

use crate::device::{self, Device, Storage};
use crate::memory::Buffer;

/// An n-dimensional array that can travel in calls. It carries data, and does no arithmetic.
///
/// A tensor is a value. Clones and views share its storage and cost no copy; writing to one copies
/// the storage first if it is shared, so no other tensor ever sees the write.
///
/// ```
/// # use rpc_core::Tensor;
/// let x = Tensor::from_vec(vec![1, 2, 3, 4, 5, 6], &[2, 3])?;
/// assert_eq!(x.select(1, 0)?.to_vec::<i32>()?, [1, 4]);
///
/// let mut y = x.clone();
/// y.as_mut_slice::<i32>()?[0] = 9;
/// assert_eq!(x.as_slice::<i32>()?[0], 1);
/// # Ok::<(), rpc_core::TensorError>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    pub(crate) storage: Storage,
    pub(crate) dtype: DType,
    /// Lies within `storage`.
    pub(crate) layout: Layout,
}

impl Tensor {
    /// Takes over `values`, in row-major order, with no copy.
    pub fn from_vec<T: Element>(values: Vec<T>, shape: &[usize]) -> Result<Self, TensorError> {
        Self::filling(Buffer::from_vec(values), T::DTYPE, shape)
    }

    /// Copies `values`, in row-major order.
    pub fn from_slice<T: Element>(values: &[T], shape: &[usize]) -> Result<Self, TensorError> {
        Self::from_bytes(bytemuck::cast_slice(values), T::DTYPE, shape)
    }

    /// Copies the bytes of elements in row-major order.
    pub fn from_bytes(bytes: &[u8], dtype: DType, shape: &[usize]) -> Result<Self, TensorError> {
        Self::filling(Buffer::copy_of(bytes)?, dtype, shape)
    }

    /// A tensor of no dimensions.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self::from_vec(vec![value], &[]).expect("one element fills a scalar")
    }

    /// A tensor whose bytes are all zero.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self, TensorError> {
        Self::filling(Buffer::zeros(Self::size_for(dtype, shape)?)?, dtype, shape)
    }

    /// Any view of `storage` that lies within it. `strides` and `offset` count elements.
    pub fn from_storage(
        storage: Storage,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
        offset: usize,
    ) -> Result<Self, TensorError> {
        Self::new(storage, dtype, Layout::new(shape, strides, offset)?)
    }

    #[inline]
    pub(crate) fn new(storage: Storage, dtype: DType, layout: Layout) -> Result<Self, TensorError> {
        let (needed, len) = (layout.span().end * dtype.size(), storage.len());
        ensure_shape!(
            needed <= len,
            "the view needs {needed} bytes, and its storage has {len}"
        );
        let address = storage.as_bytes().map_or(0, |bytes| bytes.as_ptr().addr());
        if needed > 0 && address & (dtype.alignment() - 1) != 0 {
            return Err(TensorError::Misaligned(dtype));
        }
        Ok(Self {
            storage,
            dtype,
            layout,
        })
    }

    pub(crate) fn size_for(dtype: DType, shape: &[usize]) -> Result<usize, TensorError> {
        Ok(Layout::contiguous(shape)?.numel() * dtype.size())
    }

    /// A contiguous tensor over all of `buffer`.
    pub(crate) fn filling(
        buffer: Buffer,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self, TensorError> {
        let layout = Layout::contiguous(shape)?;
        let (wanted, given) = (layout.numel(), buffer.len() as f64 / dtype.size() as f64);
        ensure_shape!(
            wanted * dtype.size() == buffer.len(),
            "shape {shape:?} has {wanted} elements, but {given} were given"
        );
        Self::new(Storage::host(buffer), dtype, layout)
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// How many elements apart neighbours lie, in each dimension.
    pub fn strides(&self) -> &[usize] {
        self.layout.strides()
    }

    /// Where in the storage the first element lies, in elements.
    pub fn offset(&self) -> usize {
        self.layout.offset()
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.layout.numel()
    }

    /// The device that holds the elements.
    pub fn device(&self) -> Device {
        self.storage.device()
    }

    /// The bytes that this tensor is a view of.
    pub fn storage(&self) -> &Storage {
        &self.storage
    }

    /// Whether the elements lie in row-major order with no gaps.
    pub fn is_contiguous(&self) -> bool {
        self.layout.is_contiguous()
    }

    /// Whether both are views of one storage.
    pub fn shares_storage(&self, other: &Self) -> bool {
        self.storage.identity() == other.storage.identity()
    }

    /// Borrows the bytes of a contiguous tensor.
    pub fn as_bytes(&self) -> Result<&[u8], TensorError> {
        let storage = self.host_bytes()?;
        match self.is_contiguous() {
            true => Ok(&storage[self.byte_span()]),
            false => Err(TensorError::NotContiguous),
        }
    }

    /// Borrows the elements of a contiguous tensor.
    pub fn as_slice<T: Element>(&self) -> Result<&[T], TensorError> {
        self.check_dtype::<T>()?;
        match self.as_bytes()? {
            // An empty storage need not be aligned.
            [] => Ok(&[]),
            bytes => T::cast(bytes).ok_or(TensorError::NotBool),
        }
    }

    /// Borrows the bytes for writing. If the storage is shared or foreign, or the tensor is not
    /// contiguous, this tensor first becomes a contiguous copy.
    pub fn as_bytes_mut(&mut self) -> Result<&mut [u8], TensorError> {
        if !self.is_contiguous() || self.storage.buffer_mut().is_none() {
            *self = self.copy()?;
        }
        let span = self.byte_span();
        let buffer = self
            .storage
            .buffer_mut()
            .expect("the storage is this tensor's alone");
        Ok(&mut buffer.as_mut_slice()[span])
    }

    /// Borrows the elements for writing, as [`Self::as_bytes_mut`] does the bytes.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T], TensorError> {
        self.check_dtype::<T>()?;
        match self.as_bytes_mut()? {
            [] => Ok(&mut []),
            bytes => T::cast_mut(bytes).ok_or(TensorError::NotBool),
        }
    }

    /// Copies the elements out in row-major order, whatever the strides.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>, TensorError> {
        self.check_dtype::<T>()?;
        Ok(self.contiguous()?.as_slice()?.to_vec())
    }

    /// The element of a tensor that has exactly one.
    pub fn item<T: Element>(&self) -> Result<T, TensorError> {
        ensure_shape!(
            self.numel() == 1,
            "shape {:?} is not one element",
            self.shape()
        );
        Ok(self.as_slice()?[0])
    }

    /// This tensor if it is contiguous, or else a contiguous copy.
    pub fn contiguous(&self) -> Result<Self, TensorError> {
        if self.is_contiguous() {
            Ok(self.clone())
        } else {
            self.copy()
        }
    }

    /// This tensor on `device`, with the same strides. It is copied only if it lies elsewhere.
    pub fn to_device(&self, device: Device) -> Result<Self, TensorError> {
        Self::new(
            device::transfer(&self.storage, device)?,
            self.dtype,
            self.layout.clone(),
        )
    }

    fn copy(&self) -> Result<Self, TensorError> {
        let storage = self.host_bytes()?;
        let mut buffer = Buffer::scratch(self.numel() * self.dtype.size())?;
        self.layout
            .gather(self.dtype.size(), storage, buffer.as_mut_slice());
        Self::filling(buffer, self.dtype, self.shape())
    }

    /// All of the storage.
    #[inline]
    pub(crate) fn host_bytes(&self) -> Result<&[u8], TensorError> {
        self.storage
            .as_bytes()
            .ok_or_else(|| TensorError::NotOnHost(self.device()))
    }

    #[inline]
    pub(crate) fn byte_span(&self) -> std::ops::Range<usize> {
        let (span, size) = (self.layout.span(), self.dtype.size());
        span.start * size..span.end * size
    }

    fn check_dtype<T: Element>(&self) -> Result<(), TensorError> {
        let (actual, requested) = (self.dtype, T::DTYPE);
        (actual == requested)
            .then_some(())
            .ok_or(TensorError::DType { actual, requested })
    }
}

/// Tensors are equal if their dtypes, shapes, devices and the bits of their elements are.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        let on_host = |tensor: &Self| tensor.to_device(Device::CPU)?.contiguous();
        (self.dtype, self.shape(), self.device()) == (other.dtype, other.shape(), other.device())
            && matches!((on_host(self), on_host(other)), (Ok(a), Ok(b)) if a.as_bytes() == b.as_bytes())
    }
}

/// Shows the dtype, shape and device, and never the contents.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Tensor({}{:?}, {})",
            self.dtype,
            self.shape(),
            self.device()
        )
    }
}
