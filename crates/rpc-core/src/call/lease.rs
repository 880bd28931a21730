//! Leases: leaving without handing over, on the bet that one will be right back.
//!
//! A thread that turns from polling to user code must hand over: put its links to sleep, flush them,
//! and find another thread for queued handlers. In a quick run of calls that costs more than the calls
//! do. So while leases are open it skips all that, and the I/O thread checks every [`TICK`] that
//! nothing was left lying. If something was, the bet is lost. If that happens often, leases close, and
//! it takes a longer run to open them again.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64};
use std::time::Duration;

use crate::clock::Moment;
use crate::link::Tower;

pub(super) const TICK: Duration = Duration::from_millis(1);
/// A run is broken by a gap this long.
const GAP: Duration = Duration::from_micros(500);
/// How long a run must be to open leases: at first, and after many lost bets.
const RUN: std::ops::RangeInclusive<u32> = 16..=1024;

/// A lost bet costs as much credit as this many good ticks earn.
const LOSS: i32 = 25;
const MOST_CREDIT: i32 = 4 * LOSS;

/// What a tick found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Finding {
    Used,
    Unused,
    BetLost,
}

pub(super) struct Leases {
    open: AtomicBool,
    /// These three are estimates, so threads may lose each other's updates.
    run: AtomicU32,
    needed: AtomicU32,
    last: AtomicU64,
    /// The I/O thread's alone.
    credit: AtomicI32,
    tower: Arc<Tower>,
}

impl Leases {
    pub(super) fn new(tower: Arc<Tower>) -> Self {
        let (open, run, last) = Default::default();
        Self {
            open,
            run,
            needed: AtomicU32::new(*RUN.start()),
            last,
            credit: AtomicI32::new(MOST_CREDIT),
            tower,
        }
    }

    /// Ask after leaving something lying. If this is true, the I/O thread will find it, since it
    /// looks everywhere once more after it closes leases.
    #[inline]
    pub(super) fn are_open(&self) -> bool {
        self.open.load(SeqCst)
    }

    /// As [`Self::are_open`], and counts a quick call towards opening them. So do the `others` that
    /// are under way with it, since a lease gains most where there is a queue.
    #[inline]
    pub(super) fn ask(&self, now: Moment, others: usize) -> bool {
        if self.are_open() {
            return true;
        }
        let unbroken = now.since(Moment(self.last.swap(now.0, Relaxed))) < GAP;
        let run = if unbroken {
            self.run.load(Relaxed) + 1 + others.min(*RUN.end() as usize) as u32
        } else {
            0
        };
        self.run.store(run, Relaxed);
        if run < self.needed.load(Relaxed) {
            return false;
        }
        self.open.store(true, SeqCst);
        self.tower.wake();
        true
    }

    /// For the I/O thread, after each tick. True if leases have closed, and it must now do all the
    /// handing over that was skipped.
    pub(super) fn settle(&self, finding: Finding) -> bool {
        let (credit, needed) = (self.credit.load(Relaxed), self.needed.load(Relaxed));
        let credit = match finding {
            Finding::BetLost => credit - LOSS,
            _ => (credit + 1).min(MOST_CREDIT),
        };
        self.credit.store(credit.max(0), Relaxed);
        let needed = match finding {
            Finding::BetLost if credit < 0 => needed * 4,
            Finding::Unused => needed / 2,
            _ => return false,
        };
        self.needed
            .store(needed.clamp(*RUN.start(), *RUN.end()), Relaxed);
        self.run.store(0, Relaxed);
        self.open.store(false, SeqCst);
        true
    }
}
