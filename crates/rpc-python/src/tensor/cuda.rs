//! Tensors on GPUs, in the order of torch's current streams.
#![allow(unsafe_code)]

use std::ptr;

use pyo3::intern;
use pyo3::prelude::*;
use rpc_core::{DType, Device, Storage, Tensor};
use rpc_cuda::{CudaTensor, Stream};

use super::{Span, dlpack};
use crate::completers::Keeper;
use crate::errors::runtime;
use crate::interpreter::python;
use crate::worker::Worker;

/// Torch's current stream on `device`.
pub(super) fn current_stream(py: Python<'_>, device: Device) -> PyResult<Stream> {
    let handle = python!(py, "tensor_rpc._cuda", "current_stream")?.call1((device.index(),))?;
    let raw = ptr::with_exposed_provenance_mut(handle.extract()?);
    // SAFETY: torch never destroys its streams.
    unsafe { Stream::from_raw(device, raw) }.map_err(runtime)
}

/// Runs `work` with a stream of its own as torch's current one on each of the worker's devices.
#[inline]
pub(crate) fn on_own_streams<T>(py: Python<'_>, worker: &Worker, work: impl FnOnce() -> T) -> T {
    if !worker.has_devices {
        return work();
    }
    let streams = python!(py, "tensor_rpc._cuda", "OwnStreams").and_then(|class| class.call0());
    let result = work();
    if let Err(error) = streams.and_then(|streams| streams.call_method0(intern!(py, "leave"))) {
        error.write_unraisable(py, None);
    }
    result
}

/// # Safety
/// `owner` must keep `len` bytes at `address` alive on `device`.
pub(super) unsafe fn storage(
    worker: &Worker,
    device: Device,
    (address, len): (usize, usize),
    owner: &Bound<'_, PyAny>,
) -> PyResult<Storage> {
    let keeper = Keeper::new(vec![owner.clone().unbind()], &worker.completers);
    // SAFETY: the caller's promise. Work on other streams is the user's to order, as it is in torch.
    unsafe { rpc_cuda::storage_from_raw(device, address as u64, len, keeper) }.map_err(runtime)
}

/// A copy of the bytes in torch's own memory, where its rules for streams and caching hold.
pub(super) fn copy_to_torch(py: Python<'_>, storage: Storage) -> PyResult<Bound<'_, PyAny>> {
    let (device, len) = (storage.device(), storage.len());
    if len == 0 {
        return python!(py, "tensor_rpc._cuda", "no_bytes")?.call1((device.index(),));
    }
    let bytes = Tensor::filling(storage, DType::U8, &[len]).map_err(runtime)?;
    let reading = bytes
        .read_on(&current_stream(py, device)?)
        .map_err(runtime)?;
    let span = Span {
        address: reading.ptr() as usize,
        device,
        dtype: DType::U8,
        shape: [len].into(),
        strides: [1].into(),
    };
    // SAFETY: the view is only read, by a copy that is enqueued before `reading` is dropped.
    unsafe { dlpack::import(py, span, ()) }?.call_method0(intern!(py, "clone"))
}
