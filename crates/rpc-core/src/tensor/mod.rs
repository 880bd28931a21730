//! A typed, strided view of a storage.

mod dtype;
mod error;
mod handle;
mod layout;
mod views;

use std::fmt;

pub use dtype::{DType, Element};
pub use error::TensorError;
use error::ensure_shape;
pub(crate) use handle::Handle;
pub(crate) use layout::Layout;

use crate::device::{self, Device, Extent, Storage};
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
    /// Behind a pointer, since a call moves its tensors many times.
    pub(crate) view: Handle,
}

#[derive(Clone)]
pub(crate) struct View {
    pub(crate) storage: Storage,
    pub(crate) dtype: DType,
    /// Lies within `storage`.
    pub(crate) layout: Layout,
}

impl View {
    /// Whether the layout lies within the storage, at addresses that suit the dtype.
    #[inline]
    fn check(&self) -> Result<(), TensorError> {
        let (needed, len) = (self.byte_span().end, self.storage.len());
        ensure_shape!(
            needed <= len,
            "the view needs {needed} bytes, and its storage has {len}"
        );
        let address = self
            .storage
            .as_bytes()
            .map_or(0, |bytes| bytes.as_ptr().addr());
        match needed == 0 || address & (self.dtype.alignment() - 1) == 0 {
            true => Ok(()),
            false => Err(TensorError::Misaligned(self.dtype)),
        }
    }

    /// All of the storage.
    #[inline]
    pub(crate) fn host_bytes(&self) -> Result<&[u8], TensorError> {
        self.storage
            .as_bytes()
            .ok_or_else(|| TensorError::NotOnHost(self.storage.device()))
    }

    #[inline]
    pub(crate) fn byte_span(&self) -> std::ops::Range<usize> {
        let (span, size) = (self.layout.span(), self.dtype.size());
        span.start * size..span.end * size
    }
}

impl Tensor {
    /// Takes over `values`, in row-major order, with no copy.
    pub fn from_vec<T: Element>(values: Vec<T>, shape: &[usize]) -> Result<Self, TensorError> {
        Self::filling(Storage::host(Buffer::from_vec(values)), T::DTYPE, shape)
    }

    /// Copies `values`, in row-major order.
    pub fn from_slice<T: Element>(values: &[T], shape: &[usize]) -> Result<Self, TensorError> {
        Self::from_bytes(bytemuck::cast_slice(values), T::DTYPE, shape)
    }

    /// Copies the bytes of elements in row-major order.
    pub fn from_bytes(bytes: &[u8], dtype: DType, shape: &[usize]) -> Result<Self, TensorError> {
        Self::filling(Storage::copy_of(bytes)?, dtype, shape)
    }

    /// A tensor of no dimensions.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self::from_slice(&[value], &[]).expect("one element fills a scalar")
    }

    /// A tensor whose bytes are all zero.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self, TensorError> {
        Self::filling(
            Storage::host(Buffer::zeros(Self::size_for(dtype, shape)?)?),
            dtype,
            shape,
        )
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

    pub(crate) fn new(storage: Storage, dtype: DType, layout: Layout) -> Result<Self, TensorError> {
        let view = Handle::new(storage, dtype, layout);
        view.check().map(|()| Self { view })
    }

    /// Gives a new handle its layout, from the bytes of [`Layout::dims`], if that fits its storage.
    #[inline]
    pub(crate) fn from_wire(mut view: Handle, dims: &[u8], offset: usize) -> Option<Self> {
        (view.make_mut().layout.read(dims, offset) && view.check().is_ok()).then_some(Self { view })
    }

    /// The bytes that a contiguous tensor of this dtype and shape takes.
    pub fn size_for(dtype: DType, shape: &[usize]) -> Result<usize, TensorError> {
        Ok(Layout::contiguous(shape)?.numel() * dtype.size())
    }

    /// A contiguous tensor over all of `storage`.
    pub fn filling(storage: Storage, dtype: DType, shape: &[usize]) -> Result<Self, TensorError> {
        let layout = Layout::contiguous(shape)?;
        let (wanted, given) = (layout.numel(), storage.len() as f64 / dtype.size() as f64);
        ensure_shape!(
            wanted * dtype.size() == storage.len(),
            "shape {shape:?} has {wanted} elements, but {given} were given"
        );
        Self::new(storage, dtype, layout)
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.view.dtype
    }

    /// The size of each dimension.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.view.layout.shape()
    }

    /// How many elements apart neighbours lie, in each dimension.
    #[inline]
    pub fn strides(&self) -> &[usize] {
        self.view.layout.strides()
    }

    /// Where in the storage the first element lies, in elements.
    #[inline]
    pub fn offset(&self) -> usize {
        self.view.layout.offset()
    }

    /// The number of elements.
    #[inline]
    pub fn numel(&self) -> usize {
        self.view.layout.numel()
    }

    /// The device that holds the elements.
    pub fn device(&self) -> Device {
        self.view.storage.device()
    }

    /// The bytes that this tensor is a view of.
    #[inline]
    pub fn storage(&self) -> &Storage {
        &self.view.storage
    }

    /// As [`Self::storage`], giving up this handle to it.
    pub fn into_storage(self) -> Storage {
        self.view.storage.clone()
    }

    /// Whether the elements lie in row-major order with no gaps.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.view.layout.is_contiguous()
    }

    /// Whether both are views of one storage.
    pub fn shares_storage(&self, other: &Self) -> bool {
        self.view.storage.identity() == other.view.storage.identity()
    }

    /// Borrows the bytes of a contiguous tensor.
    #[inline]
    pub fn as_bytes(&self) -> Result<&[u8], TensorError> {
        let storage = self.view.host_bytes()?;
        match self.is_contiguous() {
            true => Ok(&storage[self.view.byte_span()]),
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
    #[inline]
    pub fn as_bytes_mut(&mut self) -> Result<&mut [u8], TensorError> {
        if self.sole_bytes().is_none() || !self.is_contiguous() {
            self.view.host_bytes()?;
            *self = self.copy()?;
        }
        let view = self.view.make_mut();
        let span = view.byte_span();
        Ok(&mut view
            .storage
            .bytes_mut()
            .expect("the storage is this tensor's alone")[span])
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
        self.view.host_bytes()?;
        Ok(self.contiguous()?.as_slice()?.to_vec())
    }

    /// As [`Self::to_vec`], but with no copy if this is the only handle to all of a vector that
    /// [`Self::from_vec`] took over.
    pub fn into_vec<T: Element>(mut self) -> Result<Vec<T>, TensorError> {
        self.check_dtype::<T>()?;
        let is_whole = self.is_contiguous() && self.view.byte_span() == (0..self.storage().len());
        let view = self.view.get_mut().filter(|_| is_whole);
        let taken = view.and_then(|view| view.storage.buffer_mut()?.take_vec());
        taken.map_or_else(|| self.to_vec(), Ok)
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

    /// This tensor on `device`. If it lies elsewhere it is copied, and the copy is contiguous. A copy to
    /// or from the host blocks this thread until the tensor is ready and the copy is done.
    pub fn to_device(&self, device: Device) -> Result<Self, TensorError> {
        if self.device() == device {
            return Ok(self.clone());
        }
        let source = self.contiguous()?;
        let (storage, range) = (source.storage().clone(), source.view.byte_span());
        let copy = device::transfer(Extent { storage, range }, device)?;
        Self::filling(copy, self.view.dtype, self.shape())
    }

    /// A plug-in's memory, if it is of type `M` and this is the only tensor that is a view of it.
    pub fn device_memory_mut<M: device::DeviceMemory>(&mut self) -> Option<&mut M> {
        self.view.get_mut()?.storage.device_memory_mut()
    }

    /// A contiguous tensor of the same elements on the same device, in a storage of its own.
    pub fn copy(&self) -> Result<Self, TensorError> {
        let (size, dtype) = (self.view.dtype.size(), self.view.dtype);
        let steps = (self.numel() > 0).then(|| self.view.layout.step(size, 0, true));
        let copy = self
            .storage()
            .gather(steps.as_slice(), self.numel() * size)?;
        Self::filling(copy, dtype, self.shape())
    }

    /// All of the storage, if this is the only handle to host memory that is ours to write.
    #[inline]
    pub(crate) fn sole_bytes(&mut self) -> Option<&mut [u8]> {
        self.view.get_mut()?.storage.bytes_mut()
    }

    pub(crate) fn check_dtype<T: Element>(&self) -> Result<(), TensorError> {
        let (actual, requested) = (self.view.dtype, T::DTYPE);
        (actual == requested)
            .then_some(())
            .ok_or(TensorError::DType { actual, requested })
    }
}

/// Tensors are equal if their dtypes, shapes, devices and the bits of their elements are.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        let on_host = |tensor: &Self| tensor.to_device(Device::CPU)?.contiguous();
        (self.view.dtype, self.shape(), self.device())
            == (other.view.dtype, other.shape(), other.device())
            && matches!((on_host(self), on_host(other)), (Ok(a), Ok(b)) if a.as_bytes() == b.as_bytes())
    }
}

/// Shows the dtype, shape and device, and never the contents.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Tensor({}{:?}, {})",
            self.view.dtype,
            self.shape(),
            self.device()
        )
    }
}
