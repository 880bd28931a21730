//! What the tests do to GPU tensors and streams, and the functions that they call.

use std::sync::LazyLock;

use rpc_core::{DType, Device, DevicePath, Tensor, function};
use rpc_cuda::cudarc::driver::sys;
use rpc_cuda::{CudaTensor, MemoryStats, Stream, cuda, memory_stats};
use rpc_cuda_sim::{Gate, Gates, Setup, with_stand_in};
use rpc_testkit::{Group, pattern};

pub(crate) const GPU: Device = cuda(0);
pub(crate) const OUT_OF_MEMORY: u32 = sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32;

pub(crate) fn on_one_gpu(body: impl FnOnce()) {
    with_stand_in(Setup::default(), body);
}

pub(crate) fn gpus(devices: usize) -> Setup {
    Setup {
        devices,
        ..Setup::default()
    }
}

/// Holds a stream of [`GPU`].
pub(crate) fn shut(stream: &Stream) -> Gate {
    static GATES: LazyLock<Gates> = LazyLock::new(|| {
        let gates = Stream::current(GPU).unwrap().with_context(Gates::new);
        gates.unwrap().unwrap()
    });
    // SAFETY: the stream is alive.
    unsafe { GATES.shut(stream.raw()) }.unwrap()
}

pub(crate) fn zeros(len: usize) -> Tensor {
    Tensor::cuda_zeros(DType::U8, &[len], GPU).unwrap()
}

pub(crate) fn patterned(len: usize, seed: usize) -> Tensor {
    pattern::tensor(len, seed).to_device(GPU).unwrap()
}

pub(crate) fn is_patterned(x: &Tensor, len: usize, seed: usize) -> bool {
    pattern::matches(&x.to_device(Device::CPU).unwrap(), len, seed)
}

/// # Safety
/// The bytes must stay valid until `stream` has set them.
pub(crate) unsafe fn set(address: u64, len: usize, value: u8, stream: &Stream) {
    // SAFETY: the caller's promise.
    let set = || unsafe { sys::cuMemsetD8Async(address, value, len, stream.raw()) };
    stream.with_context(set).unwrap().result().unwrap();
}

pub(crate) fn fill(x: &mut Tensor, value: u8, stream: &Stream) {
    let (len, writing) = (x.numel(), x.write_on(stream).unwrap());
    // SAFETY: the guard keeps the bytes.
    unsafe { set(writing.ptr(), len, value, stream) };
}

/// A copy that is made on `stream`.
pub(crate) fn copy_on(x: &Tensor, stream: &Stream) -> Tensor {
    let mut y = zeros(x.numel());
    let (from, to) = (x.read_on(stream).unwrap(), y.write_on(stream).unwrap());
    // SAFETY: the guards keep the bytes.
    let copy = || unsafe { sys::cuMemcpyAsync(to.ptr(), from.ptr(), x.numel(), stream.raw()) };
    stream.with_context(copy).unwrap().result().unwrap();
    drop(to);
    y
}

pub(crate) fn is_all(x: &Tensor, value: u8) -> bool {
    let host = x.to_device(Device::CPU).unwrap();
    host.as_bytes().unwrap() == vec![value; x.numel()]
}

pub(crate) fn address(x: &Tensor) -> u64 {
    let stream = Stream::new(x.device()).unwrap();
    x.read_on(&stream).unwrap().ptr()
}

pub(crate) fn stats() -> MemoryStats {
    memory_stats(GPU).unwrap()
}

/// How tensors last went to the server.
pub(crate) fn path(group: &Group) -> DevicePath {
    group.link("server").unwrap().devices.remove(0)
}

#[function]
pub(crate) async fn echo(xs: Vec<Tensor>) -> Vec<Tensor> {
    xs
}

#[function]
pub(crate) fn make(len: usize, seed: usize) -> Tensor {
    patterned(len, seed)
}

pub(crate) async fn round_trip(group: &Group, x: Tensor) -> Tensor {
    group.call("server", echo(vec![x])).await.unwrap().remove(0)
}
