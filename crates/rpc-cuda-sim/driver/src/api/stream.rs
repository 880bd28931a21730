//! Streams and host functions.

use std::ffi::{c_int, c_uint};
use std::{ptr, thread};

use cudarc::driver::sys::{
    CUcontext, CUevent, CUhostFn, CUstream, CUstream_flags, CUstreamCaptureStatus,
};
use rpc_sim_streams::{Mark, Step, Work};

use crate::call::{Call, IN_HOST_FUNCTION, Out};
use crate::error::*;
use crate::state::context_handle;

const NON_BLOCKING: c_uint = CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint;

pub(crate) fn create(call: Call, out: Out<CUstream>, flags: c_uint) -> Result {
    let (mut state, ordinal) = call.in_context()?;
    require(flags & !NON_BLOCKING == 0, CUDA_ERROR_INVALID_VALUE)?;
    let stream = state.contexts[ordinal].add_stream(call.engine, flags == 0);
    out.set(state.streams.add(ordinal, stream))
}

/// A priority promises no order, so it changes nothing here.
pub(crate) fn create_with_priority(
    call: Call,
    out: Out<CUstream>,
    flags: c_uint,
    _: c_int,
) -> Result {
    create(call, out, flags)
}

pub(crate) fn destroy(call: Call, stream: CUstream) -> Result {
    call.in_context()?.0.streams.remove(call, stream).map(drop)
}

fn work_of(call: Call, stream: CUstream) -> Result<Mark> {
    let (mut state, _) = call.in_context()?;
    let queue = state.find_stream(call, stream)?;
    Ok(state.contexts[queue.ordinal].work_of(call.engine, queue.stream))
}

pub(crate) fn query(call: Call, stream: CUstream) -> Result {
    call.query(&work_of(call, stream)?)
}

pub(crate) fn synchronize(call: Call, stream: CUstream) -> Result {
    call.synchronize(&work_of(call, stream)?)
}

pub(crate) fn wait_event(call: Call, stream: CUstream, event: CUevent, flags: c_uint) -> Result {
    let (mut state, _) = call.in_context()?;
    require(flags == 0, CUDA_ERROR_INVALID_VALUE)?;
    let queue = state.stream_for_work(call, stream)?;
    let (_, event) = state.events.get(call, event)?;
    call.engine.wait(queue.stream, &event.mark);
    Ok(())
}

/// There is no entry point that starts a capture.
pub(crate) fn is_capturing(
    call: Call,
    stream: CUstream,
    out: Out<CUstreamCaptureStatus>,
) -> Result {
    call.in_context()?.0.find_stream(call, stream)?;
    out.set(CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

pub(crate) fn context(call: Call, stream: CUstream, out: Out<CUcontext>) -> Result {
    let queue = call.state()?.find_stream(call, stream)?;
    out.set(context_handle(queue.ordinal))
}

pub(crate) fn flags(call: Call, stream: CUstream, out: Out<c_uint>) -> Result {
    let (mut state, _) = call.in_context()?;
    let queue = state.find_stream(call, stream)?;
    let non_blocking = state.contexts[queue.ordinal].is_non_blocking(queue.stream);
    out.set(if non_blocking { NON_BLOCKING } else { 0 })
}

/// The function gets a thread of its own: it may block, and a query that reaches it must not.
///
/// # Safety
/// `function` must be safe to call once with `data`, on any thread.
pub(crate) unsafe fn launch_host_function(
    call: Call,
    stream: CUstream,
    function: CUhostFn,
    data: u64,
) -> Result {
    let queue = call.in_context()?.0.stream_for_work(call, stream)?;
    let function = function.ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let run = move || {
        IN_HOST_FUNCTION.set(true);
        // SAFETY: the caller vouches for the pair.
        unsafe { function(ptr::with_exposed_provenance_mut(data as usize)) };
    };
    let mut thread = None;
    let work = Work::stepwise(call.name, Vec::new(), move |_| {
        if !thread
            .get_or_insert_with(|| thread::spawn(run))
            .is_finished()
        {
            return Step::Blocked;
        }
        // Joining makes the function's writes visible to whoever sees the work finish.
        let _ = thread.take().map(thread::JoinHandle::join);
        Step::Done
    });
    call.engine.submit(queue.stream, work);
    Ok(())
}
