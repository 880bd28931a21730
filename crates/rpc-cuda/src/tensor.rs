//! Making GPU tensors, and reaching their memory from kernels.

use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaSlice, CudaStream, DeviceRepr};
use rpc_core::device::DeviceError;
use rpc_core::{DType, Device, Element, Storage, Tensor, TensorError};

use crate::copy::Work;
use crate::driver::is_forked;
use crate::gpu::Gpu;
use crate::memory::{Block, Memory};
use crate::stream::current_work;
use crate::{Result, Stream, slice};

/// What a [`Tensor`] can do on a GPU. [`Tensor::to_device`] copies one there and back.
///
/// ```no_run
/// use rpc_core::Tensor;
/// use rpc_cuda::{CudaTensor, Stream};
/// # fn launch(_: rpc_cuda::cudarc::driver::sys::CUstream, _: u64, _: u64) {}
///
/// fn apply(x: &Tensor) -> anyhow::Result<Tensor> {
///     let (x, stream) = (x.contiguous()?, Stream::current(x.device())?);
///     let mut y = Tensor::cuda_zeros(x.dtype(), x.shape(), x.device())?;
///     let (input, output) = (x.read_on(&stream)?, y.write_on(&stream)?);
///     stream.with_context(|| launch(stream.raw(), input.ptr(), output.ptr()))?;
///     drop(output);
///     Ok(y)
/// }
/// ```
pub trait CudaTensor: sealed::Sealed {
    /// A tensor whose bytes are all zero, written on the current stream.
    fn cuda_zeros(dtype: DType, shape: &[usize], device: Device) -> Result<Tensor, TensorError>;

    /// Makes `stream` follow the tensor, for work that reads it. Enqueue that work before the guard is
    /// dropped: the memory is then neither reused nor written until the work has run.
    fn read_on(&self, stream: &Stream) -> Result<Reading<'_>, TensorError>;

    /// Makes `stream` follow the tensor and its earlier readers, for work that changes it. Enqueue that
    /// work before the guard is dropped: later uses of the tensor follow it.
    ///
    /// If the storage is shared or foreign, or the tensor is not contiguous, this tensor first becomes a
    /// contiguous copy.
    fn write_on(&mut self, stream: &Stream) -> Result<Writing<'_>, TensorError>;

    /// Takes over `slice`, in row-major order, with no copy. The tensor follows the slice's own stream,
    /// and the uses that cudarc has tracked.
    fn from_cuda_slice<T: Element + DeviceRepr>(
        slice: CudaSlice<T>,
        shape: &[usize],
    ) -> Result<Tensor, TensorError>;

    /// Copies the elements, in row-major order, into a new slice on `stream`.
    fn to_cuda_slice<T: Element + DeviceRepr>(
        &self,
        stream: &Arc<CudaStream>,
    ) -> Result<CudaSlice<T>, TensorError>;
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for rpc_core::Tensor {}
}

impl CudaTensor for Tensor {
    fn cuda_zeros(dtype: DType, shape: &[usize], device: Device) -> Result<Tensor, TensorError> {
        let len = Self::size_for(dtype, shape)?;
        let block = Gpu::get(device)?.memory.allocate(len)?;
        let ready = Work::on(&Stream::current(device)?, |work| work.zero(&block))?;
        Self::filling(Memory::storage(block, ready), dtype, shape)
    }

    fn read_on(&self, stream: &Stream) -> Result<Reading<'_>, TensorError> {
        let memory = memory_for(self, stream)?;
        stream.queue.follow(&memory.ready)?;
        Ok(Reading {
            block: &memory.block,
            stream: stream.clone(),
            address: first_element(self, memory),
        })
    }

    fn write_on(&mut self, stream: &Stream) -> Result<Writing<'_>, TensorError> {
        memory_for(self, stream)?;
        let is_ours =
            |memory: &mut Memory| !memory.foreign && Arc::get_mut(&mut memory.block).is_some();
        if !self.is_contiguous() || !self.device_memory_mut().is_some_and(is_ours) {
            *self = self.copy()?;
        }
        let address = first_element(self, Memory::of(self.storage())?);
        let memory: &mut Memory = self.device_memory_mut().expect(ALONE);
        let mut earlier = memory.ready.clone();
        earlier.add(Arc::get_mut(&mut memory.block).expect(ALONE).uses()?);
        stream.queue.follow(&earlier)?;
        Ok(Writing {
            memory,
            stream: stream.clone(),
            address,
        })
    }

    fn from_cuda_slice<T: Element + DeviceRepr>(
        slice: CudaSlice<T>,
        shape: &[usize],
    ) -> Result<Tensor, TensorError> {
        Self::filling(slice::into_storage(slice)?, T::DTYPE, shape)
    }

    fn to_cuda_slice<T: Element + DeviceRepr>(
        &self,
        stream: &Arc<CudaStream>,
    ) -> Result<CudaSlice<T>, TensorError> {
        match (self.dtype(), T::DTYPE) {
            (actual, requested) if actual == requested => slice::copy_of(self, stream),
            (actual, requested) => Err(TensorError::DType { actual, requested }),
        }
    }
}

const ALONE: &str = "the memory is this tensor's alone";

/// The tensor's memory, if `stream` can work on it.
fn memory_for<'a>(tensor: &'a Tensor, stream: &Stream) -> Result<&'a Memory> {
    let (here, there) = (tensor.device(), stream.device());
    if here != there {
        return Err(DeviceError::Failed(format!(
            "the tensor is on {here}, but the stream is on {there}: call to_device() first"
        )));
    }
    stream.queue.ensure_not_capturing()?;
    Memory::of(tensor.storage())
}

fn first_element(tensor: &Tensor, memory: &Memory) -> CUdeviceptr {
    // An empty view may start anywhere.
    let start = match tensor.numel() {
        0 => 0,
        _ => tensor.offset() * tensor.dtype().size(),
    };
    memory.block.address_of(start..start)
}

/// Lets work on one stream read a tensor. See [`CudaTensor::read_on`].
#[must_use = "work must be enqueued before this is dropped"]
pub struct Reading<'a> {
    block: &'a Block,
    stream: Stream,
    address: CUdeviceptr,
}

impl Reading<'_> {
    /// The address of the first element. The others lie where the tensor's strides say.
    pub fn ptr(&self) -> CUdeviceptr {
        self.address
    }
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        if !is_forked() {
            let end = self.stream.queue.mark_use().unwrap_or_default();
            self.block.used_until(&end);
        }
    }
}

/// Lets work on one stream change a tensor. See [`CudaTensor::write_on`].
#[must_use = "work must be enqueued before this is dropped"]
pub struct Writing<'a> {
    memory: &'a mut Memory,
    stream: Stream,
    address: CUdeviceptr,
}

impl Writing<'_> {
    /// The address of the first element. The others follow in row-major order.
    pub fn ptr(&self) -> CUdeviceptr {
        self.address
    }
}

impl Drop for Writing<'_> {
    fn drop(&mut self) {
        if !is_forked() {
            self.memory.ready = self.stream.queue.mark_use().unwrap_or_default();
            self.memory.block.used_until(&self.memory.ready);
        }
    }
}

/// Wraps GPU memory that something else owns and may go on changing, such as another library's tensor.
/// It is ready once the work now on the current stream has run. See [`Tensor::from_storage`].
///
/// A call sends the bytes as they are at that point of the current stream, so later work there may
/// change them. Writing to a tensor over them makes a copy first. `owner` is dropped on a thread of this
/// crate, once the last such tensor is gone and all work that read it has run.
///
/// # Safety
/// `ptr` must point to `len` bytes that the primary context of `device` can read, for as long as `owner`
/// lives. Work on other streams must not change them while this crate's work reads them.
#[allow(unsafe_code)]
pub unsafe fn storage_from_raw(
    device: Device,
    ptr: CUdeviceptr,
    len: usize,
    owner: impl Send + Sync + 'static,
) -> Result<Storage> {
    let gpu = Gpu::get(device)?;
    if ptr == 0 && len > 0 {
        let why = format!("a null pointer cannot stand for {len} bytes on {device}");
        return Err(DeviceError::Failed(why));
    }
    let (block, ready) = (
        Block::lent(gpu.context, ptr, len, owner),
        current_work(gpu)?,
    );
    block.used_until(&ready);
    Ok(Storage::from_device(Memory {
        block,
        ready,
        foreign: true,
    }))
}
