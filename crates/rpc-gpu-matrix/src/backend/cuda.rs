//! rpc-cuda as a backend, on the stand-in and on a real driver alike.
#![allow(unsafe_code, reason = "it calls the driver, as a user's kernels do")]

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use parking_lot::Mutex;
use rpc_core::{DType, Device, Storage, Tensor};
use rpc_cuda::cudarc::driver::result;
use rpc_cuda::cudarc::driver::sys::{CUdeviceptr, CUresult};
use rpc_cuda::{CudaTensor, cuda, memory_stats, storage_from_raw};
use rpc_cuda_sim::{Gates, probe};

use super::{Backend, Gate, Queue, Stream, Tracking};

const PTX: &str = concat!(include_str!("add.ptx"), "\0");
const THREADS: usize = 256;

pub(super) struct Cuda;

/// What one device needs for the scenarios. It lasts as long as the process.
struct Tools {
    gates: Gates,
    add: usize,
}

fn tools(device: Device) -> &'static Tools {
    static TOOLS: Mutex<BTreeMap<Device, &Tools>> = Mutex::new(BTreeMap::new());
    let load = || {
        // SAFETY: the text ends in a NUL, and the module is never unloaded.
        let add = unsafe {
            let module = result::module::load_data(PTX.as_ptr().cast()).unwrap();
            result::module::get_function(module, c"add".to_owned()).unwrap()
        };
        let (gates, add) = (Gates::new().unwrap(), add.expose_provenance());
        &*Box::leak(Box::new(Tools { gates, add }))
    };
    TOOLS
        .lock()
        .entry(device)
        .or_insert_with(|| in_context(device, load))
}

fn in_context<T>(device: Device, work: impl FnOnce() -> T) -> T {
    rpc_cuda::Stream::current(device)
        .unwrap()
        .with_context(work)
        .unwrap()
}

/// Memory straight from the driver. rpc-cuda drops it with its context current.
struct Allocation(CUdeviceptr);

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: it is this value's own. If a use is unfinished, the stand-in says so.
        unsafe { result::free_sync(self.0) }.unwrap();
    }
}

impl Backend for Cuda {
    fn device(&self, index: u32) -> Device {
        cuda(index)
    }

    fn device_count(&self) -> u32 {
        rpc_cuda::device_count().unwrap()
    }

    fn prepare(&self, device: Device) {
        tools(device);
    }

    fn current_stream(&self, device: Device) -> Stream {
        Box::new(rpc_cuda::Stream::current(device).unwrap())
    }

    fn new_stream(&self, device: Device) -> Stream {
        Box::new(rpc_cuda::Stream::new(device).unwrap())
    }

    fn foreign(&self, device: Device, len: usize, owner: Arc<()>) -> Storage {
        // SAFETY: the memory is new, has that size, and is freed only as its owner is dropped.
        unsafe {
            let address = in_context(device, || result::malloc_sync(len)).unwrap();
            // The owner goes first, since the free may wait for the device and hide an early release.
            storage_from_raw(device, address, len, (owner, Allocation(address))).unwrap()
        }
    }

    fn bytes_in_use(&self, device: Device) -> usize {
        let stats = memory_stats(device).unwrap();
        stats.in_use + stats.in_peers + stats.pinned + stats.quarantined
    }

    fn break_devices(&self) {
        probe::break_devices(CUresult::CUDA_ERROR_ILLEGAL_ADDRESS as u32);
    }
}

/// Gives `enqueue` the address of `x`, for work on `stream`.
fn reading(
    stream: &rpc_cuda::Stream,
    x: &Tensor,
    tracking: Tracking,
    enqueue: impl FnOnce(CUdeviceptr),
) {
    if tracking == Tracking::Full {
        return enqueue(x.read_on(stream).unwrap().ptr());
    }
    // Only a guard tells the address, so the wait that comes with one goes to a stream with no work.
    let idle = rpc_cuda::Stream::new(x.device()).unwrap();
    enqueue(x.read_on(&idle).unwrap().ptr());
    if tracking == Tracking::UseOnly {
        drop(x.read_on(stream).unwrap());
    }
}

fn set(stream: &rpc_cuda::Stream, address: CUdeviceptr, byte: u8, len: usize) {
    // SAFETY: the callers pass a tensor's address and size, and keep it until this has run.
    let set = || unsafe { result::memset_d8_async(address, byte, len, stream.raw()) };
    stream.with_context(set).unwrap().unwrap();
}

impl Queue for rpc_cuda::Stream {
    fn is(&self, other: &Stream) -> bool {
        self.raw() == other.as_kind::<Self>().raw()
    }

    fn as_current(&self, work: &mut dyn FnMut()) {
        let _guard = Self::enter(self);
        work();
    }

    fn gate(&self) -> Gate {
        // SAFETY: the stream is alive, and of the gates' context.
        Box::new(unsafe { tools(self.device()).gates.shut(self.raw()) }.unwrap())
    }

    fn wait_for(&self, other: &Stream) {
        Self::wait_for(self, other.as_kind()).unwrap();
    }

    fn fill(&self, x: &mut Tensor, byte: u8) {
        let len = x.numel();
        set(self, x.write_on(self).unwrap().ptr(), byte, len);
    }

    fn fill_untracked(&self, x: &Tensor, byte: u8) {
        reading(self, x, Tracking::UseOnly, |address| {
            set(self, address, byte, x.numel())
        });
    }

    fn add_with(&self, x: &Tensor, addend: u8, tracking: Tracking) -> Tensor {
        let (len, kernel) = (
            x.numel(),
            ptr::with_exposed_provenance_mut(tools(x.device()).add),
        );
        let _guard = Self::enter(self);
        let mut sum = Tensor::cuda_zeros(DType::U8, &[len], x.device()).unwrap();
        let target = sum.write_on(self).unwrap();
        reading(self, x, tracking, |source| {
            let mut values = [source, target.ptr(), len as u64, addend.into()];
            let mut arguments = values
                .each_mut()
                .map(|it| ptr::from_mut(it).cast::<c_void>());
            let (grid, block) = (len.div_ceil(THREADS) as u32, len.min(THREADS) as u32);
            // SAFETY: these are the kernel's four arguments, and both tensors have `len` bytes.
            let launch = || unsafe {
                result::launch_kernel(
                    kernel,
                    (grid, 1, 1),
                    (block, 1, 1),
                    0,
                    self.raw(),
                    &mut arguments,
                )
            };
            self.with_context(launch).unwrap().unwrap();
        });
        drop(target);
        sum
    }
}
