//! Initialization, error texts and the properties of devices.

use std::ffi::{c_char, c_int, c_uint};
use std::ptr;

use cudarc::driver::sys::{CUdevice, CUdevice_attribute, CUuuid};
use parking_lot::Mutex;

use crate::call::{Call, Out};
use crate::error::*;
use crate::state::State;

pub(crate) fn init(call: Call, flags: c_uint) -> Result {
    static STARTING: Mutex<()> = Mutex::new(());
    let (driver, _starting) = (call.driver, STARTING.lock());
    require(flags == 0, CUDA_ERROR_INVALID_VALUE)?;
    require(!driver.gpus.is_empty(), CUDA_ERROR_NO_DEVICE)?;
    let repeated = (1..driver.gpus.len()).any(|i| driver.gpus[..i].contains(&driver.gpus[i]));
    require(!repeated, CUDA_ERROR_INVALID_DEVICE)?;
    if driver.state.get().is_none() {
        let state = State::new(call.engine, driver.gpus.len())
            .map_err(|error| call.misuse(CUDA_ERROR_OPERATING_SYSTEM, error))?;
        driver.state.get_or_init(|| Mutex::new(state));
    }
    Ok(())
}

pub(crate) fn version(call: Call, out: Out<c_int>) -> Result {
    out.set(call.driver.setup.version)
}

pub(crate) fn error_name(_: Call, code: u32, out: Out<*const c_char>) -> Result {
    set_text(out, Error(code).texts().map(|(name, _)| name))
}

pub(crate) fn error_string(_: Call, code: u32, out: Out<*const c_char>) -> Result {
    set_text(out, Error(code).texts().map(|(_, text)| text))
}

fn set_text(out: Out<*const c_char>, text: Result<&'static str>) -> Result {
    out.set(text.map_or(ptr::null(), |text| text.as_ptr().cast()))?;
    text.map(drop)
}

pub(crate) fn ordinal(call: Call, device: CUdevice) -> Result<usize> {
    let count = call.state()?.contexts.len();
    let ordinal = usize::try_from(device).ok().filter(|&index| index < count);
    ordinal.ok_or(CUDA_ERROR_INVALID_DEVICE)
}

fn gpu(call: Call, device: CUdevice) -> Result<usize> {
    Ok(call.driver.gpus[ordinal(call, device)?])
}

pub(crate) fn count(call: Call, out: Out<c_int>) -> Result {
    out.set(call.state()?.contexts.len() as c_int)
}

pub(crate) fn get(call: Call, out: Out<CUdevice>, index: c_int) -> Result {
    out.set(ordinal(call, index)? as CUdevice)
}

/// # Safety
/// `out` must be null or hold `len` bytes.
pub(crate) unsafe fn name(call: Call, out: *mut c_char, len: c_int, device: CUdevice) -> Result {
    let mut name = format!("Simulated GPU {}", gpu(call, device)?).into_bytes();
    require(!out.is_null() && len > 0, CUDA_ERROR_INVALID_VALUE)?;
    name.truncate(len as usize - 1);
    name.push(0);
    // SAFETY: the name was cut to fit.
    unsafe { out.copy_from(name.as_ptr().cast(), name.len()) };
    Ok(())
}

pub(crate) fn uuid(call: Call, out: Out<CUuuid>, device: CUdevice) -> Result {
    let index = (gpu(call, device)? as u64).to_be_bytes();
    let bytes = bytemuck::cast([*b"stand-in", index]);
    out.set(CUuuid { bytes })
}

pub(crate) fn total_memory(call: Call, out: Out<usize>, device: CUdevice) -> Result {
    ordinal(call, device)?;
    out.set(call.driver.setup.memory as usize)
}

pub(crate) fn can_access_peer(call: Call, out: Out<c_int>, of: CUdevice, to: CUdevice) -> Result {
    let peers = &call.driver.setup.peers;
    out.set(peers.connects(gpu(call, of)?, gpu(call, to)?).into())
}

pub(crate) fn attribute(
    call: Call,
    out: Out<c_int>,
    attribute: CUdevice_attribute,
    device: CUdevice,
) -> Result {
    use CUdevice_attribute::*;
    let gpu = gpu(call, device)?;
    out.set(match attribute {
        CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING
        | CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
        | CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY
        | CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED
        | CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
        | CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS
        | CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED
        | CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED => 1,
        CU_DEVICE_ATTRIBUTE_COMPUTE_MODE
        | CU_DEVICE_ATTRIBUTE_INTEGRATED
        | CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY
        | CU_DEVICE_ATTRIBUTE_MPS_ENABLED
        | CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT
        | CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED
        | CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
        | CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID
        | CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID => 0,
        CU_DEVICE_ATTRIBUTE_PCI_BUS_ID => gpu as c_int + 1,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => 9,
        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => 4,
        CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT => 2,
        CU_DEVICE_ATTRIBUTE_WARP_SIZE => 32,
        CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE => 1 << 20,
        CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR => 2048,
        CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK => MAX_BLOCK[0] as c_int,
        CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X => MAX_BLOCK[0] as c_int,
        CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y => MAX_BLOCK[1] as c_int,
        CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z => MAX_BLOCK[2] as c_int,
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X => MAX_GRID[0] as c_int,
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y => MAX_GRID[1] as c_int,
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z => MAX_GRID[2] as c_int,
        CU_DEVICE_ATTRIBUTE_MAX_PITCH => MAX_PITCH as c_int,
        other => {
            let what = format_args!("the stand-in does not simulate {other:?}");
            return Err(call.misuse(CUDA_ERROR_NOT_SUPPORTED, what));
        }
    })
}

/// The first is also the limit on a block's threads.
pub(crate) const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub(crate) const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
pub(crate) const MAX_PITCH: usize = i32::MAX as usize;
