//! Primary contexts, each thread's stack of them, and peer access.

use std::ffi::{c_int, c_uint};
use std::ptr;

use cudarc::driver::sys::{CUcontext, CUdevice};

use super::{allocation, device};
use crate::call::{CONTEXT_STACK, Call, Out, current_context};
use crate::error::*;
use crate::state::{Context, context_handle};

pub(crate) fn retain(call: Call, out: Out<CUcontext>, device: CUdevice) -> Result {
    let ordinal = device::ordinal(call, device)?;
    call.driver.health()?;
    out.set(context_handle(ordinal))?;
    call.state()?.contexts[ordinal].retained += 1;
    call.driver.tally.lock().contexts_ever.insert(ordinal);
    Ok(())
}

/// The last release destroys everything that belongs to the context.
pub(crate) fn release(call: Call, device: CUdevice) -> Result {
    let ordinal = device::ordinal(call, device)?;
    let mut state = call.state()?;
    if state.contexts[ordinal].retained == 1 {
        let work = state.contexts[ordinal].all_work(call.engine);
        parking_lot::MutexGuard::unlocked(&mut state, || call.engine.synchronize(&work));
    }
    let retained = &mut state.contexts[ordinal].retained;
    let unbalanced = || call.misuse(CUDA_ERROR_INVALID_CONTEXT, "the context is not retained");
    *retained = retained.checked_sub(1).ok_or_else(unbalanced)?;
    if *retained > 0 {
        return Ok(());
    }
    state.contexts[ordinal] = Context::new(call.engine);
    for context in &mut state.contexts {
        context.peers.remove(&ordinal);
    }
    state.streams.remove_all_of(ordinal);
    state.events.remove_all_of(ordinal);
    state.modules.remove_all_of(ordinal);
    state.functions.remove_all_of(ordinal);
    let regions = state.space.regions().clone();
    for region in regions.iter().filter(|region| region.ordinal == ordinal) {
        state.space.remove(region);
        allocation::retire(call, region);
    }
    Ok(())
}

pub(crate) fn state(call: Call, device: CUdevice, flags: Out<c_uint>, on: Out<c_int>) -> Result {
    let ordinal = device::ordinal(call, device)?;
    flags.set(0)?;
    on.set((call.state()?.contexts[ordinal].retained > 0).into())
}

pub(crate) fn current(call: Call, out: Out<CUcontext>) -> Result {
    drop(call.state()?);
    out.set(current_context().map_or(ptr::null_mut(), context_handle))
}

pub(crate) fn set_current(call: Call, context: CUcontext) -> Result {
    let state = call.state()?;
    let ordinal = (!context.is_null()).then(|| state.ordinal_of(context));
    let ordinal = ordinal.transpose()?;
    CONTEXT_STACK.with(|stack| {
        stack.borrow_mut().pop();
        stack.borrow_mut().extend(ordinal);
    });
    Ok(())
}

pub(crate) fn push(call: Call, context: CUcontext) -> Result {
    let ordinal = call.state()?.ordinal_of(context)?;
    CONTEXT_STACK.with(|stack| stack.borrow_mut().push(ordinal));
    Ok(())
}

pub(crate) fn pop(call: Call, out: Out<CUcontext>) -> Result {
    drop(call.state()?);
    let popped = CONTEXT_STACK.with(|stack| stack.borrow_mut().pop());
    out.set_if_wanted(context_handle(popped.ok_or(CUDA_ERROR_INVALID_CONTEXT)?));
    Ok(())
}

pub(crate) fn device(call: Call, out: Out<CUdevice>) -> Result {
    out.set(call.in_context()?.1 as CUdevice)
}

pub(crate) fn synchronize(call: Call) -> Result {
    let (state, ordinal) = call.in_context()?;
    let work = state.contexts[ordinal].all_work(call.engine);
    drop(state);
    call.synchronize(&work)
}

pub(crate) fn priority_range(call: Call, least: Out<c_int>, greatest: Out<c_int>) -> Result {
    drop(call.in_context()?);
    least.set_if_wanted(0);
    greatest.set_if_wanted(-5);
    Ok(())
}

pub(crate) fn enable_peer(call: Call, peer: CUcontext, flags: c_uint) -> Result {
    let (mut state, ordinal) = call.in_context()?;
    let (peer, gpus) = (state.ordinal_of(peer)?, &call.driver.gpus);
    require(flags == 0, CUDA_ERROR_INVALID_VALUE)?;
    let connected = call.driver.setup.peers.connects(gpus[ordinal], gpus[peer]);
    require(peer != ordinal, CUDA_ERROR_INVALID_CONTEXT)?;
    require(connected, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED)?;
    let is_new = state.contexts[ordinal].peers.insert(peer);
    require(is_new, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
}

pub(crate) fn disable_peer(call: Call, peer: CUcontext) -> Result {
    let (mut state, ordinal) = call.in_context()?;
    let peer = state.ordinal_of(peer)?;
    let was_enabled = state.contexts[ordinal].peers.remove(&peer);
    require(was_enabled, CUDA_ERROR_PEER_ACCESS_NOT_ENABLED)
}
