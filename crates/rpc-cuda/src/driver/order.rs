//! Marks on streams: the one place that records an event, and the one that waits for one.

use std::ffi::c_uint;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{ptr, slice};

use cudarc::driver::sys::{CUevent_flags, CUevent_st, CUresult};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::table::unless;
use super::{Context, Handle, Queue, is_forked};
use crate::Result;

const NOT_READY: CUresult = CUresult::CUDA_ERROR_NOT_READY;
/// How many unused events a context keeps.
const SPARE_EVENTS: usize = 4096;
/// From this size on, a set of marks asks the driver which of them it can forget.
const CROWD: usize = 8;

/// Numbers the marks of one stream, so that what is seen of one tells of all before it.
#[derive(Default)]
pub(super) struct Timeline {
    /// Locked while an event is recorded, which keeps the numbers in the stream's order.
    recorded: Mutex<u64>,
    passed: AtomicU64,
}

impl Timeline {
    fn pass(&self, number: u64) {
        self.passed.fetch_max(number, Ordering::Release); // pairs with the load in `has_passed`
    }
}

struct Event {
    context: &'static Context,
    handle: Handle<CUevent_st>,
}

impl Event {
    fn take(context: &'static Context) -> Result<Self> {
        const FLAGS: c_uint = CUevent_flags::CU_EVENT_DISABLE_TIMING as c_uint;
        let spare = context.spare_events.lock().pop();
        let mut handle = spare.unwrap_or(Handle(ptr::null_mut()));
        if handle.0.is_null() {
            // SAFETY: the result goes to a local.
            context.call(|cu| unsafe { cu.cuEventCreate(&mut handle.0, FLAGS) })?;
        }
        Ok(Self { context, handle })
    }
}

impl Drop for Event {
    /// It need not have passed: a wait keeps to the record that it found.
    fn drop(&mut self) {
        if is_forked() {
            return;
        }
        let mut spare = self.context.spare_events.lock();
        if spare.len() < SPARE_EVENTS {
            return spare.push(Handle(self.handle.0));
        }
        drop(spare);
        // SAFETY: the event is this value's own.
        _ = (self.context).call(|cu| unsafe { cu.cuEventDestroy_v2(self.handle.0) });
    }
}

/// A point in a stream's work.
#[derive(Clone)]
pub(crate) struct Mark(Arc<Point>);

struct Point {
    event: Event,
    timeline: Arc<Timeline>,
    number: u64,
}

impl Mark {
    /// Whether the host has already seen the stream pass it.
    fn has_passed(&self) -> bool {
        self.0.timeline.passed.load(Ordering::Acquire) >= self.0.number
    }

    /// Whether `later` is on the same stream, and cannot pass before this does.
    pub(crate) fn precedes(&self, later: &Self) -> bool {
        Arc::ptr_eq(&self.0.timeline, &later.0.timeline) && self.0.number <= later.0.number
    }

    /// Whether the stream has passed it. It never waits.
    pub(crate) fn poll(&self) -> Result<bool> {
        if self.has_passed() {
            return Ok(true);
        }
        let Event { context, handle } = &self.0.event;
        // SAFETY: the event is alive.
        let passed = context.call(|cu| unless(NOT_READY, unsafe { cu.cuEventQuery(handle.0) }))?;
        if passed {
            self.0.timeline.pass(self.0.number);
        }
        Ok(passed)
    }
}

/// Work on any streams, as the last mark of each.
#[derive(Clone, Default)]
pub(crate) struct Marks(SmallVec<Mark, 2>);

impl Marks {
    pub(crate) fn add(&mut self, marks: &Self) {
        for mark in marks.iter().filter(|mark| !mark.has_passed()) {
            if self.0.len() >= CROWD && self.0.len().is_power_of_two() {
                self.0.retain(|old| old.poll() != Ok(true));
            }
            (self.0).retain(|old| !old.has_passed() && !old.precedes(mark));
            if !self.iter().any(|old| mark.precedes(old)) {
                self.0.push(mark.clone());
            }
        }
    }

    pub(crate) fn iter(&self) -> slice::Iter<'_, Mark> {
        self.0.iter()
    }

    /// Whether the host has already seen all of them pass.
    pub(crate) fn have_passed(&self) -> bool {
        self.iter().all(Mark::has_passed)
    }
}

impl Queue {
    /// Makes later work on this stream follow `marks`.
    pub(crate) fn follow(&self, marks: &Marks) -> Result<()> {
        for mark in marks.iter() {
            if !mark.has_passed() && !Arc::ptr_eq(&mark.0.timeline, &self.timeline) {
                let event = mark.0.event.handle.0;
                // SAFETY: the stream and the event are alive.
                (self.context).call(|cu| unsafe { cu.cuStreamWaitEvent(self.raw(), event, 0) })?;
            }
        }
        Ok(())
    }

    /// Marks the work that is on this stream so far.
    pub(crate) fn mark(&self) -> Result<Marks> {
        let event = Event::take(self.context)?;
        let mut recorded = self.timeline.recorded.lock();
        // SAFETY: the stream and the event are alive, and of one context.
        (self.context).call(|cu| unsafe { cu.cuEventRecord(event.handle.0, self.raw()) })?;
        *recorded += 1;
        let point = Point {
            event,
            timeline: self.timeline.clone(),
            number: *recorded,
        };
        Ok(Marks(SmallVec::from([Mark(Arc::new(point))])))
    }

    /// Marks work that uses memory. If that fails it waits for the work instead, so that whatever it
    /// returns, the memory is safe to reuse after the marks.
    pub(crate) fn mark_use(&self) -> Result<Marks> {
        self.mark().inspect_err(|_| _ = self.synchronize())
    }

    /// As [`Self::mark`] for a stream that is often idle, and then gives the GPU nothing to do.
    pub(crate) fn unfinished(&self) -> Result<Marks> {
        match self.is_idle()? {
            true => Ok(Marks::default()),
            false => self.mark(),
        }
    }

    /// Whether all work on this stream has finished. It never waits.
    pub(crate) fn is_idle(&self) -> Result<bool> {
        self.ensure_not_capturing()?;
        let recorded = *self.timeline.recorded.lock();
        // SAFETY: the stream is alive.
        let query = |cu: &super::Table| unless(NOT_READY, unsafe { cu.cuStreamQuery(self.raw()) });
        let idle = self.context.call(query)?;
        if idle {
            self.timeline.pass(recorded);
        }
        Ok(idle)
    }
}
