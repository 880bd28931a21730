//! Allocating and freeing device memory and pinned host memory.

use std::ffi::{c_uint, c_void};
use std::sync::Arc;

use cudarc::driver::sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CU_MEMHOSTALLOC_WRITECOMBINED,
    CUdeviceptr, CUstream,
};
use memmap2::{MmapMut, MmapOptions, MmapRaw};
use rpc_cuda_sim_control::POISON;
use rpc_sim_streams::{Access, Buffer, Work};

use crate::call::{Call, Out};
use crate::error::*;
use crate::memory::{Kind, Region};
use crate::state::State;

/// The host reads pinned memory directly, so its poison has to be written. This bounds the cost.
const PINNED_POISON: usize = 64 << 20;

fn available(call: Call, state: &State, ordinal: usize) -> u64 {
    let regions = state.space.regions().iter();
    let used = regions
        .filter(|region| region.ordinal == ordinal)
        .filter(|region| matches!(region.kind, Kind::Device(_) | Kind::Pool))
        .map(|region| region.len);
    call.driver.setup.memory - used.sum::<u64>()
}

fn check_room(call: Call, state: &State, ordinal: usize, len: usize) -> Result {
    require(len > 0, CUDA_ERROR_INVALID_VALUE)?;
    let fits = len as u64 <= available(call, state, ordinal);
    require(fits, CUDA_ERROR_OUT_OF_MEMORY)
}

fn sparse(len: usize) -> Result<MmapMut> {
    let mapping = MmapOptions::new().len(len).no_reserve_swap().map_anon();
    mapping.map_err(|_| CUDA_ERROR_OUT_OF_MEMORY)
}

/// Gives `mapping` a device address.
pub(crate) fn add_device_region(
    call: Call,
    state: &mut State,
    ordinal: usize,
    kind: Kind,
    mapping: MmapRaw,
) -> Result<(CUdeviceptr, Buffer)> {
    let (len, buffer) = (mapping.len() as u64, call.engine.buffer());
    let base = state.space.free_address(len);
    let base = base.ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
    let gpu = match &kind {
        Kind::Imported(import) => import.name.gpu,
        _ => call.driver.gpus[ordinal],
    };
    state.space.insert(Region {
        base,
        len,
        ordinal,
        gpu: Some(gpu),
        buffer,
        kind,
        mapping: Some(mapping),
    });
    Ok((base, buffer))
}

fn add_host_region(call: Call, base: u64, len: usize, mapping: Option<MmapRaw>) -> Result {
    let (mut state, ordinal) = call.in_context()?;
    let end = base.checked_add(len as u64);
    let end = end.ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let is_new = state.space.regions().overlapping(base..end).is_none();
    require(is_new, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)?;
    state.space.insert(Region {
        base,
        len: len as u64,
        ordinal,
        gpu: None,
        buffer: call.engine.buffer(),
        kind: match mapping {
            Some(_) => Kind::Pinned,
            None => Kind::Registered,
        },
        mapping,
    });
    Ok(())
}

pub(crate) fn info(call: Call, free: Out<usize>, total: Out<usize>) -> Result {
    let (state, ordinal) = call.in_context()?;
    free.set_if_wanted(available(call, &state, ordinal) as usize);
    total.set_if_wanted(call.driver.setup.memory as usize);
    Ok(())
}

pub(crate) fn allocate(call: Call, out: Out<CUdeviceptr>, len: usize) -> Result {
    let (mut state, ordinal) = call.in_context()?;
    check_room(call, &state, ordinal, len)?;
    let file = state
        .exporter
        .allocate(call.driver.gpus[ordinal], len as u64);
    let (name, mapping) = file.map_err(|error| call.misuse(CUDA_ERROR_OPERATING_SYSTEM, error))?;
    out.set(add_device_region(call, &mut state, ordinal, Kind::Device(name), mapping)?.0)
}

/// The allocation counts as a write, so that a use which does not follow it is a race.
pub(crate) fn allocate_async(
    call: Call,
    out: Out<CUdeviceptr>,
    len: usize,
    stream: CUstream,
) -> Result {
    let (mut state, _) = call.in_context()?;
    let queue = state.stream_for_work(call, stream)?;
    if len == 0 {
        return out.set(0);
    }
    check_room(call, &state, queue.ordinal, len)?;
    let mapping = sparse(len)?.into();
    let (base, buffer) = add_device_region(call, &mut state, queue.ordinal, Kind::Pool, mapping)?;
    let work = Work::new(call.name, vec![Access::write(buffer, 0..len as u64)], || ());
    call.engine.submit(queue.stream, work);
    out.set(base)
}

pub(crate) fn allocate_host(
    call: Call,
    out: Out<*mut c_void>,
    len: usize,
    flags: c_uint,
) -> Result {
    let known =
        CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED;
    require(len > 0 && flags & !known == 0, CUDA_ERROR_INVALID_VALUE)?;
    let mut mapping = sparse(len)?;
    mapping[..len.min(PINNED_POISON)].fill(POISON);
    let start = mapping.as_mut_ptr();
    let base = start.expose_provenance() as u64;
    add_host_region(call, base, len, Some(mapping.into()))?;
    out.set(start.cast())
}

pub(crate) fn allocate_host_plain(call: Call, out: Out<*mut c_void>, len: usize) -> Result {
    allocate_host(call, out, len, 0)
}

/// # Safety
/// The range must stay readable and writable until it is unregistered.
pub(crate) unsafe fn register(call: Call, base: u64, len: usize, flags: c_uint) -> Result {
    let known = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
    let valid = base != 0 && len > 0 && flags & !known == 0;
    require(valid, CUDA_ERROR_INVALID_VALUE)?;
    add_host_region(call, base, len, None)
}

/// Takes the allocation that starts at `base` out of the address space.
pub(crate) fn take(
    call: Call,
    state: &mut State,
    base: u64,
    fits: fn(&Kind) -> bool,
) -> Result<Arc<Region>> {
    let region = state.space.regions().find(base).cloned();
    let Some(region) = region.filter(|region| region.base == base && fits(&region.kind)) else {
        let what = format_args!("no live allocation of the right kind starts at {base:#x}");
        return Err(call.misuse(CUDA_ERROR_INVALID_VALUE, what));
    };
    state.space.remove(&region);
    Ok(region)
}

/// Ends an allocation from the host.
///
/// A real driver may wait for the device here, and need not. So this blocks, and still reports any
/// use that the host has not seen finish.
pub(crate) fn release(call: Call, base: u64, fits: fn(&Kind) -> bool) -> Result {
    let (mut state, _) = call.in_context()?;
    let region = take(call, &mut state, base, fits)?;
    let work = match region.kind {
        Kind::Pool => Default::default(),
        Kind::Pinned | Kind::Registered => call.engine.record_all(),
        _ => state.contexts[region.ordinal].all_work(call.engine),
    };
    drop(state);
    let drained = call.drain(&work);
    retire(call, &region);
    drained
}

/// Checks the end of an allocation against its uses, in this process and in others.
pub(crate) fn retire(call: Call, region: &Region) {
    let free = vec![Access::free(region.buffer)];
    call.engine.host_access(call.name, free);
    let too_early = match &region.kind {
        Kind::Device(name) => name.delete().unwrap_or_default(),
        Kind::Imported(import) => import.close(),
        _ => false,
    };
    if too_early {
        let what = "exported memory was freed before a live importer closed it";
        call.misuse(CUDA_ERROR_INVALID_VALUE, what);
    }
}

pub(crate) fn free(call: Call, base: CUdeviceptr) -> Result {
    match base {
        0 => Ok(()),
        _ => release(call, base, |kind| {
            matches!(kind, Kind::Device(_) | Kind::Pool)
        }),
    }
}

/// Only pool memory is taken, since anything else here is an arena's or a peer's by mistake.
pub(crate) fn free_async(call: Call, base: CUdeviceptr, stream: CUstream) -> Result {
    let (mut state, _) = call.in_context()?;
    let queue = state.stream_for_work(call, stream)?;
    if base != 0 {
        let region = take(call, &mut state, base, |kind| matches!(kind, Kind::Pool))?;
        let work = Work::new(call.name, vec![Access::free(region.buffer)], || ());
        call.engine.submit(queue.stream, work);
    }
    Ok(())
}

pub(crate) fn free_host(call: Call, base: u64) -> Result {
    release(call, base, |kind| matches!(kind, Kind::Pinned))
}

pub(crate) fn unregister(call: Call, base: u64) -> Result {
    release(call, base, |kind| matches!(kind, Kind::Registered))
}
