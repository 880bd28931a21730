//! Events.

use std::ffi::c_uint;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use cudarc::driver::sys::{CUevent, CUevent_flags, CUstream};
use rpc_sim_streams::{Mark, Work};

use crate::call::{Call, Out};
use crate::error::*;
use crate::state::Event;

pub(crate) fn create(call: Call, out: Out<CUevent>, flags: c_uint) -> Result {
    const BLOCKING: c_uint = CUevent_flags::CU_EVENT_BLOCKING_SYNC as c_uint;
    const UNTIMED: c_uint = CUevent_flags::CU_EVENT_DISABLE_TIMING as c_uint;
    let (mut state, ordinal) = call.in_context()?;
    require(flags & !(BLOCKING | UNTIMED) == 0, CUDA_ERROR_INVALID_VALUE)?;
    let event = Event {
        mark: Mark::default(),
        timed: flags & UNTIMED == 0,
        time: None,
    };
    out.set(state.events.add(ordinal, event))
}

pub(crate) fn destroy(call: Call, event: CUevent) -> Result {
    call.in_context()?.0.events.remove(call, event).map(drop)
}

pub(crate) fn record(call: Call, event: CUevent, stream: CUstream) -> Result {
    let (mut state, _) = call.in_context()?;
    let queue = state.stream_for_work(call, stream)?;
    let (ordinal, event) = state.events.get(call, event)?;
    require(ordinal == queue.ordinal, CUDA_ERROR_INVALID_HANDLE)?;
    if event.timed {
        let time = event.time.insert(Arc::new(OnceLock::new())).clone();
        let note = move || _ = time.set(Instant::now());
        let work = Work::new(call.name, Vec::new(), note);
        call.engine.submit(queue.stream, work);
    }
    event.mark = call.engine.record(queue.stream);
    Ok(())
}

/// Unlike its neighbours in cuda.h, this has no error for a missing context.
pub(crate) fn query(call: Call, event: CUevent) -> Result {
    let mark = call.state()?.events.get(call, event)?.1.mark.clone();
    call.query(&mark)
}

pub(crate) fn synchronize(call: Call, event: CUevent) -> Result {
    let mark = call.in_context()?.0.events.get(call, event)?.1.mark.clone();
    call.synchronize(&mark)
}

/// The time is the host's, and says nothing about any GPU.
pub(crate) fn elapsed(call: Call, out: Out<f32>, start: CUevent, end: CUevent) -> Result {
    let (mut state, _) = call.in_context()?;
    let mut time_of = |event| {
        let time = state.events.get(call, event)?.1.time.clone();
        time.ok_or(CUDA_ERROR_INVALID_HANDLE)
    };
    let (start, end) = (time_of(start)?, time_of(end)?);
    let (start, end) = start.get().zip(end.get()).ok_or(CUDA_ERROR_NOT_READY)?;
    out.set((*end - *start).as_secs_f32() * 1e3)
}
