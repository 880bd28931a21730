//! Legacy interprocess memory handles.

use std::ffi::c_uint;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys::{CUdeviceptr, CUipcMem_flags, CUipcMemHandle};

use super::allocation;
use crate::call::{Call, Out};
use crate::error::*;
use crate::memory::{Import, Kind, Name};

pub(crate) fn export(call: Call, out: Out<CUipcMemHandle>, base: CUdeviceptr) -> Result {
    let (state, _) = call.in_context()?;
    require(!call.driver.setup.refuse_ipc, CUDA_ERROR_NOT_SUPPORTED)?;
    let region = state.space.regions().find(base);
    let region = region.ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let Kind::Device(name) = region.kind else {
        return Err(CUDA_ERROR_INVALID_VALUE);
    };
    if region.base != base {
        let what = "a handle names a whole allocation, but this pointer is not at its start";
        return Err(call.misuse(CUDA_ERROR_INVALID_VALUE, what));
    }
    out.set(name.handle())
}

pub(crate) fn open(
    call: Call,
    out: Out<CUdeviceptr>,
    handle: CUipcMemHandle,
    flags: c_uint,
) -> Result {
    let (mut state, ordinal) = call.in_context()?;
    let (setup, name) = (&call.driver.setup, Name::from_handle(handle));
    let lazy_peer_access = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as c_uint;
    require(flags == lazy_peer_access, CUDA_ERROR_INVALID_VALUE)?;
    require(!setup.refuse_ipc, CUDA_ERROR_NOT_SUPPORTED)?;
    let is_foreign = name.exporter != state.exporter.id;
    require(is_foreign, CUDA_ERROR_INVALID_CONTEXT)?;
    for region in state.space.regions().iter() {
        if let Kind::Imported(import) = &region.kind
            && (import.name, region.ordinal) == (name, ordinal)
        {
            import.opens.fetch_add(1, Relaxed);
            return out.set(region.base);
        }
    }
    let (import, mapping) = Import::open(name).map_err(|_| CUDA_ERROR_INVALID_HANDLE)?;
    let gpu = call.driver.gpus[ordinal];
    let reachable = gpu == name.gpu || setup.peers.connects(gpu, name.gpu);
    require(reachable, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED)?;
    let kind = Kind::Imported(import);
    out.set(allocation::add_device_region(call, &mut state, ordinal, kind, mapping)?.0)
}

pub(crate) fn close(call: Call, base: CUdeviceptr) -> Result {
    let (state, ordinal) = call.in_context()?;
    if let Some(region) = state.space.regions().find(base)
        && let Kind::Imported(import) = &region.kind
        && region.base == base
    {
        if region.ordinal != ordinal {
            let what = "the handle was opened in another context";
            return Err(call.misuse(CUDA_ERROR_INVALID_CONTEXT, what));
        }
        if import.opens.fetch_sub(1, Relaxed) > 1 {
            return Ok(());
        }
    }
    drop(state);
    allocation::release(call, base, |kind| matches!(kind, Kind::Imported(_)))
}
