//! Conversions to and from cudarc's slices. cudarc's own stream waits are all made from this file.
#![allow(unsafe_code, reason = "it copies into a slice by its address")]

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, DevicePtrMut, DeviceRepr};
use rpc_core::device::DeviceError;
use rpc_core::{Storage, Tensor, TensorError};

use crate::memory::{Block, Memory};
use crate::{CudaTensor, Result, Stream};

struct Owner<T>(Option<CudaSlice<T>>);

impl<T> Drop for Owner<T> {
    fn drop(&mut self) {
        // The slice frees its memory in the order of its own stream.
        drop(self.0.take());
    }
}

pub(crate) fn into_storage<T: 'static>(mut slice: CudaSlice<T>) -> Result<Storage> {
    let theirs = slice.stream().clone();
    let stream = Stream::from_cudarc(theirs.clone())?;
    // Asking to write makes the slice's stream follow every use that cudarc knows of.
    let address = stream.with_context(|| slice.device_ptr_mut(&theirs).0)?;
    let ready = stream.queue.unfinished()?;
    let (context, len) = (stream.queue.context, slice.num_bytes());
    let block = Block::lent(context, address, len, Owner(Some(slice)));
    Ok(Memory::storage(block, ready))
}

/// `T` must be the type of the tensor's elements.
pub(crate) fn copy_of<T: DeviceRepr>(
    tensor: &Tensor,
    theirs: &Arc<CudaStream>,
) -> Result<CudaSlice<T>, TensorError> {
    let stream = Stream::from_cudarc(theirs.clone())?;
    let (queue, device) = (&stream.queue, stream.device());
    let source = tensor.to_device(device)?.contiguous()?;
    let (reading, bytes) = (source.read_on(&stream)?, source.numel() * size_of::<T>());
    let _entered = queue.context.enter()?;
    // SAFETY: all of it is written below, in its stream's order.
    let mut slice = unsafe { theirs.alloc::<T>(source.numel()) }.map_err(|error| {
        DeviceError::Failed(format!(
            "cannot allocate a slice of {bytes} bytes on {device}: {error}"
        ))
    })?;
    if bytes > 0 {
        let (address, _tracked) = slice.device_ptr_mut(theirs);
        // SAFETY: `reading` keeps the source, and the slice is freed in the order of this stream.
        unsafe { queue.copy(queue.context, address, reading.ptr(), bytes) }?;
    }
    Ok(slice)
}
