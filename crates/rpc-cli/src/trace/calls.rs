//! Putting each call together from the events of its two workers.

use std::collections::HashMap;
use std::ops::Range;

use rpc_core::inspect::{Event, Side, Step};

use super::clocks::Clocks;

/// What a call's time goes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Phase {
    /// Waiting for a link, credit, a thread or a turn.
    Queue,
    /// Copying and travelling, either way.
    Transfer,
    Handler,
}

/// A call as one of its workers saw it. Times are in nanoseconds.
#[derive(Default)]
pub(super) struct Half {
    pub(super) worker: usize,
    pub(super) function: String,
    pub(super) peer: String,
    pub(super) parent: Option<u64>,
    pub(super) tensors: String,
    pub(super) error: Option<String>,
    /// If it has not ended, this lasts as long as its worker is known to have run.
    pub(super) time: Range<i64>,
    pub(super) has_ended: bool,
    was_queued: bool,
    /// When it was sent, or received whole.
    passed: Option<i64>,
    started: Option<i64>,
}

pub(super) struct Call {
    pub(super) number: u64,
    /// At least one of these has been recorded.
    pub(super) caller: Option<Half>,
    pub(super) callee: Option<Half>,
}

#[derive(Default)]
pub(super) struct Calls {
    by_number: HashMap<u64, Call>,
    /// By worker: when it was last known to run.
    last_seen: HashMap<usize, i64>,
}

impl Half {
    /// For the caller: when it left, if it did.
    pub(super) fn sent(&self) -> Option<i64> {
        (self.passed).or((!self.was_queued).then_some(self.time.start))
    }
}

impl Calls {
    /// `joined` is when that worker joined.
    pub(super) fn add(&mut self, worker: usize, joined: u64, event: Event) {
        // The bound keeps sums of the times in a damaged file from overflowing.
        let at = joined.saturating_add(event.at).min(1 << 62) as i64;
        let last_seen = self.last_seen.entry(worker).or_default();
        *last_seen = at.max(*last_seen);
        let (number, caller, callee) = (event.call, None, None);
        let call = self.by_number.entry(number).or_insert(Call {
            number,
            caller,
            callee,
        });
        let half = match event.side {
            Side::Caller => &mut call.caller,
            Side::Callee => &mut call.callee,
        };
        match (event.step, half) {
            (
                Step::Began {
                    function,
                    peer,
                    parent,
                    tensors,
                },
                half,
            ) => {
                let time = at..at;
                *half = Some(Half {
                    worker,
                    function,
                    peer,
                    parent,
                    tensors,
                    time,
                    ..Half::default()
                });
            }
            // The start of a call may have been dropped, as the disk was too slow.
            (Step::Alive, _) | (_, None) => {}
            (Step::Queued, Some(half)) => half.was_queued = true,
            (Step::Sent | Step::Received, Some(half)) => half.passed = Some(at),
            (Step::Started, Some(half)) => half.started = Some(at),
            (Step::Ended(error), Some(half)) => {
                (half.time.end, half.error, half.has_ended) =
                    (at.max(half.time.start), error, true);
            }
        }
    }

    /// The calls in the order of their starts, on one clock that starts with the first.
    pub(super) fn finish(self, workers: usize) -> Vec<Call> {
        let has_half = |call: &Call| call.halves().next().is_some();
        let mut calls: Vec<_> = self.by_number.into_values().filter(has_half).collect();
        let mut clocks = Clocks::new(workers);
        for (caller, callee) in calls.iter().filter_map(Call::both) {
            let sent = caller.sent().unwrap_or(caller.time.start);
            clocks.note((caller.worker, sent), (callee.worker, callee.time.start));
            // A call that fails need not wait for its callee.
            if callee.has_ended && caller.has_ended && caller.error.is_none() {
                clocks.note(
                    (callee.worker, callee.time.end),
                    (caller.worker, caller.time.end),
                );
            }
        }
        let shifts = clocks.shifts();
        let halves = || calls.iter().flat_map(Call::halves);
        let first = halves()
            .map(|it| it.time.start + shifts[it.worker])
            .min()
            .unwrap_or(0);
        for half in calls
            .iter_mut()
            .flat_map(|it| it.caller.iter_mut().chain(&mut it.callee))
        {
            if !half.has_ended {
                half.time.end = self.last_seen[&half.worker];
            }
            let times = [&mut half.time.start, &mut half.time.end].into_iter();
            for time in times.chain(&mut half.passed).chain(&mut half.started) {
                *time += shifts[half.worker] - first;
            }
        }
        calls.sort_by_key(|call| (call.outer().time.start, call.number));
        calls
    }
}

impl Call {
    pub(super) fn halves(&self) -> impl Iterator<Item = &Half> {
        self.caller.iter().chain(&self.callee)
    }

    pub(super) fn both(&self) -> Option<(&Half, &Half)> {
        self.caller.as_ref().zip(self.callee.as_ref())
    }

    fn outer(&self) -> &Half {
        self.halves()
            .next()
            .expect("calls with no half are dropped")
    }

    pub(super) fn function(&self) -> &str {
        &self.outer().function
    }

    pub(super) fn has_ended(&self) -> bool {
        self.outer().has_ended
    }

    pub(super) fn error(&self) -> Option<&str> {
        self.halves().find_map(|half| half.error.as_deref())
    }

    /// The phases that fill `time`, which is that of one of its halves. If the callee has no record of the
    /// call, all after the queue is left blank.
    pub(super) fn phases(&self, time: &Range<i64>) -> Vec<(Phase, Range<i64>)> {
        let mut ends = Vec::new();
        if let Some(caller) = &self.caller {
            ends.push((Phase::Queue, caller.sent().unwrap_or(caller.time.end)));
        }
        if let Some(callee) = &self.callee {
            let end = callee.time.end;
            ends.extend([
                (Phase::Transfer, callee.passed.unwrap_or(end)),
                (Phase::Queue, callee.started.unwrap_or(end)),
                (Phase::Handler, end),
                (Phase::Transfer, time.end),
            ]);
        }
        let mut now = time.start;
        let phase = |(phase, end): (Phase, i64)| {
            let start = now;
            now = end.clamp(now, time.end);
            (now > start).then_some((phase, start..now))
        };
        ends.into_iter().filter_map(phase).collect()
    }

    pub(super) fn time_in(&self, wanted: Phase) -> i64 {
        let phases = self.phases(&self.outer().time).into_iter();
        let times = phases.filter(|(phase, _)| *phase == wanted);
        times.map(|(_, time)| time.end - time.start).sum()
    }
}
