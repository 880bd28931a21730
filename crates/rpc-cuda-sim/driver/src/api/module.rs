//! Modules and kernel launches.

use std::ffi::{CStr, c_char, c_uint, c_void};
use std::sync::Arc;
use std::{ptr, slice};

use cudarc::driver::sys::{CUfunction, CUmodule, CUstream};
use rpc_sim_streams::{Step, Work};

use super::device::{MAX_BLOCK, MAX_GRID};
use crate::call::{Call, Out};
use crate::error::*;
use crate::ptx::{self, Launch, Reach};

/// # Safety
/// `text` must be null or a C string that outlives the result.
unsafe fn read_text<'a>(text: *const c_char) -> Result<&'a str> {
    require(!text.is_null(), CUDA_ERROR_INVALID_VALUE)?;
    // SAFETY: the caller vouches for it.
    let text = unsafe { CStr::from_ptr(text) };
    text.to_str().map_err(|_| CUDA_ERROR_INVALID_IMAGE)
}

/// # Safety
/// `image` must be null or a C string.
pub(crate) unsafe fn load(call: Call, out: Out<CUmodule>, image: *const c_void) -> Result {
    let (mut state, ordinal) = call.in_context()?;
    // SAFETY: the caller vouches for it.
    let module = ptx::parse(unsafe { read_text(image.cast()) }?)
        .map_err(|problem| call.misuse(CUDA_ERROR_INVALID_PTX, problem))?;
    let supported = module.oldest_driver <= call.driver.setup.version;
    require(supported, CUDA_ERROR_UNSUPPORTED_PTX_VERSION)?;
    let functions = module.kernels.into_iter().map(|kernel| {
        let name = kernel.name.clone();
        let handle: CUfunction = state.functions.add(ordinal, Arc::new(kernel));
        (name, handle.addr())
    });
    let functions = functions.collect();
    out.set(state.modules.add(ordinal, functions))
}

pub(crate) fn unload(call: Call, module: CUmodule) -> Result {
    let (mut state, _) = call.in_context()?;
    for handle in state.modules.remove(call, module)?.into_values() {
        let handle: CUfunction = ptr::without_provenance_mut(handle);
        state.functions.remove(call, handle)?;
    }
    Ok(())
}

/// # Safety
/// `name` must be null or a C string.
pub(crate) unsafe fn function(
    call: Call,
    out: Out<CUfunction>,
    module: CUmodule,
    name: *const c_char,
) -> Result {
    let (mut state, _) = call.in_context()?;
    let (_, functions) = state.modules.get(call, module)?;
    // SAFETY: the caller vouches for it.
    let handle = functions.get(unsafe { read_text(name) }?);
    let handle = *handle.ok_or(CUDA_ERROR_NOT_FOUND)?;
    out.set(ptr::without_provenance_mut(handle))
}

/// # Safety
/// `arguments` must hold a pointer to a value of the right size for each of the kernel's parameters.
#[expect(clippy::too_many_arguments, reason = "they are cuLaunchKernel's")]
pub(crate) unsafe fn launch(
    call: Call,
    function: CUfunction,
    grid_x: c_uint,
    grid_y: c_uint,
    grid_z: c_uint,
    block_x: c_uint,
    block_y: c_uint,
    block_z: c_uint,
    _shared_bytes: c_uint,
    stream: CUstream,
    arguments: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> Result {
    let (mut state, current) = call.in_context()?;
    let queue = state.stream_for_work(call, stream)?;
    let (ordinal, kernel) = state.functions.get(call, function)?;
    let kernel = kernel.clone();
    if [queue.ordinal, current] != [ordinal; 2] {
        let what = "the kernel, the stream and the thread are not all in one context";
        return Err(call.misuse(CUDA_ERROR_INVALID_HANDLE, what));
    }
    if !extra.is_null() {
        let what = "the stand-in takes arguments only through kernelParams";
        return Err(call.misuse(CUDA_ERROR_NOT_SUPPORTED, what));
    }
    let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
    let within = |size: [u32; 3], most: [u32; 3]| (0..3).all(|i| (1..=most[i]).contains(&size[i]));
    let valid = within(grid, MAX_GRID)
        && within(block, MAX_BLOCK)
        && block_x * block_y * block_z <= MAX_BLOCK[0]
        && (kernel.parameters.is_empty() || !arguments.is_null());
    require(valid, CUDA_ERROR_INVALID_VALUE)?;

    let mut values = Vec::new();
    for (index, place) in kernel.parameters.iter().enumerate() {
        values.resize(place.start, 0);
        // SAFETY: the caller vouches for the array and for each value's size.
        values.extend(unsafe {
            slice::from_raw_parts(*arguments.add(index) as *const u8, place.len())
        });
    }
    let regions = state.space.regions().clone();
    let words = values.as_chunks().0.iter().copied().map(u64::from_ne_bytes);
    let candidates = words.filter_map(|word| Some(regions.find(word)?.buffer));
    let candidates = candidates.collect();
    let reach = Reach::new(regions, ordinal, state.contexts[ordinal].peers.clone());
    let label = format!("the kernel {}", kernel.name);
    let mut launch = Launch::new(kernel, grid, block, values, reach);
    let work = Work::stepwise(label, candidates, move |footprint| {
        launch.resume(footprint).unwrap_or_else(|crash| {
            if let Some(what) = crash.violation {
                call.misuse(crash.error, what);
            }
            call.driver.break_devices(crash.error);
            Step::Done
        })
    });
    call.engine.submit(queue.stream, work);
    Ok(())
}
