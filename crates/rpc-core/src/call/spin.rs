//! How long to spin before sleeping, and how to spin without getting in others' way.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::clock::Moment;

/// The longest spin with nothing coming in: a few times what sleeping and waking costs.
pub(super) const LONGEST: Duration = Duration::from_micros(200);
/// After this many spins in a row have been in vain, there are none but for an occasional trial.
const HOPELESS: u32 = 6;
const TRIAL_EVERY: u32 = 16;
/// After this long, a spinner offers its core to other threads between looks.
const SELFISH: Duration = Duration::from_micros(3);
/// An offer that took longer than this was taken up, so the core is wanted.
const TAKEN_UP: Duration = Duration::from_micros(2);

/// An offer that took longer than this went to a thread that computes. Sleeping is then better than
/// spinning, since the system favours a thread that wakes over one that yields.
const TIME_SLICE: Duration = Duration::from_millis(1);
/// If this many such offers each follow closely on the last, nothing spins for a while.
const STRIKES: u32 = 4;
const CLOSELY: Duration = Duration::from_millis(10);
const BAN: Duration = Duration::from_millis(500);

static BANNED_UNTIL: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static CORE_IS_WANTED: Cell<bool> = const { Cell::new(false) };
    static LOST_SLICES: Cell<(u32, Moment)> = const { Cell::new((0, Moment(0))) };
}

/// Remembers whether spinning has paid for one kind of wait.
#[derive(Default)]
pub(super) struct Patience {
    failures: AtomicU32,
}

impl Patience {
    /// Starts a wait. Its budget halves with each failure in a row.
    #[inline]
    pub(super) fn spin(&self, now: Moment) -> Spin {
        let budget = match self.failures.load(Relaxed) {
            _ if now.0 < BANNED_UNTIL.load(Relaxed) => Duration::ZERO,
            failures if failures % TRIAL_EVERY == 0 => LONGEST,
            failures if failures < HOPELESS => LONGEST / (1 << failures),
            _ => Duration::ZERO,
        };
        Spin {
            budget,
            until: now + budget,
            selfish_until: now + SELFISH,
        }
    }

    #[inline]
    pub(super) fn paid(&self) {
        if self.failures.load(Relaxed) != 0 {
            self.failures.store(0, Relaxed);
        }
    }

    pub(super) fn failed(&self) {
        self.failures.fetch_add(1, Relaxed);
    }
}

/// One wait.
#[derive(Clone, Copy)]
pub(super) struct Spin {
    budget: Duration,
    until: Moment,
    selfish_until: Moment,
}

impl Spin {
    pub(super) fn is_worth_it(&self) -> bool {
        !self.budget.is_zero()
    }

    /// Starts the budget afresh, because something is on its way in.
    pub(super) fn renew(&mut self, now: Moment) {
        self.until = now + self.budget;
    }

    /// Waits a moment between two looks, and gives the time. `None` means stop and sleep.
    #[inline]
    pub(super) fn pause(&mut self) -> Option<Moment> {
        let now = Moment::now();
        if now > self.until {
            return None;
        }
        if now < self.selfish_until && !CORE_IS_WANTED.get() {
            std::hint::spin_loop();
            return Some(now);
        }
        Some(offer_core(now))
    }
}

fn offer_core(before: Moment) -> Moment {
    std::thread::yield_now();
    let now = Moment::now();
    CORE_IS_WANTED.set(now.since(before) > TAKEN_UP);
    if now.since(before) > TIME_SLICE {
        let (strikes, last) = LOST_SLICES.get();
        let strikes = if before.since(last) < CLOSELY {
            strikes + 1
        } else {
            1
        };
        LOST_SLICES.set((strikes, now));
        if strikes >= STRIKES {
            BANNED_UNTIL.store((now + BAN).0, Relaxed);
        }
    }
    now
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spinning_shrinks_while_it_fails_and_returns_once_it_pays() {
        // So late that no ban from another test's spinning applies.
        let (patience, now) = (Patience::default(), Moment(u64::MAX / 2));
        let budgets: Vec<_> = (0..64)
            .map(|_| {
                let budget = patience.spin(now).budget;
                patience.failed();
                budget
            })
            .collect();
        assert_eq!(budgets[..2], [LONGEST, LONGEST / 2]);
        assert_eq!(
            budgets[HOPELESS as usize..].iter().sum::<Duration>(),
            3 * LONGEST
        );
        patience.failed();
        patience.paid();
        assert_eq!(patience.spin(now).budget, LONGEST);
    }
}
