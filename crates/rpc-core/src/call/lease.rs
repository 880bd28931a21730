//! Leases: leaving without handing over, on the bet that one will be right back.
//!
//! A thread that turns from polling to user code must hand over: put its links to sleep, flush them,
//! and find another thread for queued handlers. In a quick run of calls that costs more than the calls
//! do. So while leases are open it skips all that, and the I/O thread checks every [`TICK`] that
//! nothing was left lying. If something was, the bet is lost: leases close, and it takes a longer run
//! to open them again.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use crate::clock::Moment;
use crate::link::Tower;

pub(super) const TICK: Duration = Duration::from_millis(1);
/// A run is broken by a gap this long.
const GAP: Duration = Duration::from_micros(150);
/// How long a run must be to open leases: at first, and after many lost bets.
const RUN: std::ops::RangeInclusive<u32> = 16..=2048;

pub(super) struct Leases {
    open: AtomicBool,
    /// These three are estimates, so threads may lose each other's updates.
    run: AtomicU32,
    needed: AtomicU32,
    last: AtomicU64,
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
            tower,
        }
    }

    /// Ask after leaving something lying. If this is true, the I/O thread will find it, since it
    /// looks everywhere once more after it closes leases.
    #[inline]
    pub(super) fn are_open(&self) -> bool {
        self.open.load(SeqCst)
    }

    /// As [`Self::are_open`], and counts one quick call towards opening them.
    #[inline]
    pub(super) fn ask(&self, now: Moment) -> bool {
        if self.are_open() {
            return true;
        }
        let unbroken = now.since(Moment(self.last.swap(now.0, Relaxed))) < GAP;
        let run = if unbroken {
            self.run.load(Relaxed) + 1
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

    /// For the I/O thread, which must then do all the handing over that was skipped.
    pub(super) fn close(&self, bet_lost: bool) {
        let needed = self.needed.load(Relaxed);
        let needed = if bet_lost { needed * 4 } else { needed / 2 };
        self.needed
            .store(needed.clamp(*RUN.start(), *RUN.end()), Relaxed);
        self.run.store(0, Relaxed);
        self.open.store(false, SeqCst);
    }
}
