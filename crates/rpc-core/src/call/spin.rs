//! How long to spin before sleeping, and how to spin without getting in others' way.

use std::cell::Cell;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::clock::Moment;

/// The longest spin with nothing coming in: a few times what sleeping and waking costs.
pub(super) const LONGEST: Duration = Duration::from_micros(200);
/// The spin for a reply that is queued behind many others, on a link that has brought some this lately.
pub(super) const IN_STREAM: Duration = Duration::from_millis(2);
/// A worker from which nothing has come for this long is probably asleep.
pub(super) const ASLEEP: Duration = Duration::from_millis(5);
/// After this many spins in a row have been in vain, there are none but for an occasional trial.
const HOPELESS: u32 = 6;
const TRIAL_EVERY: u32 = 16;
/// After this long, a spinner offers its core to other threads between looks.
const SELFISH: Duration = Duration::from_micros(3);
/// An offer costs as much as a small call. So after this many in a row have been declined, they start later.
const UNWANTED: u32 = 32;
const UNDISTURBED: Duration = Duration::from_micros(50);
/// An offer that took longer than this was taken up, so the core is wanted. Within these bounds it is three
/// times the quickest, since a declined one takes over 2 µs on some hosts.
const TAKEN_UP: RangeInclusive<Duration> = Duration::from_micros(2)..=Duration::from_micros(4);
/// What an offer that is taken up costs the spinner itself.
const SWITCH: Duration = Duration::from_micros(4);

/// An offer that took longer than this went to a thread that computes. Sleeping is then better than
/// spinning, since the system favours a thread that wakes over one that yields.
const TIME_SLICE: Duration = Duration::from_millis(1);
/// If this many such offers each follow closely on the last, nothing spins for a while: at first
/// briefly, and twice as long each time that it happens again at once.
const STRIKES: u32 = 4;
const CLOSELY: Duration = Duration::from_millis(10);
const BAN: RangeInclusive<Duration> = Duration::from_millis(5)..=Duration::from_secs(1);

/// Two spinners can share a core for tens of milliseconds while another is idle, since the system
/// chooses a thread's core mainly when it wakes. So a spinner whose core stays wanted takes a nap:
/// after this long at first, and less and less often if it does not help.
const NAP_AFTER: RangeInclusive<Duration> = Duration::from_micros(250)..=Duration::from_millis(64);

static BANNED_UNTIL: AtomicU64 = AtomicU64::new(0);
static LAST_BAN_NANOS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// How many offers in a row have been declined.
    static DECLINED: Cell<u32> = const { Cell::new(1) };
    static QUICKEST_OFFER: Cell<Duration> = const { Cell::new(*TAKEN_UP.end()) };
    /// When the next nap is due, and how long after the last that is.
    static NAP: Cell<(Moment, Duration)> = const { Cell::new((Moment(0), Duration::ZERO)) };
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
        Spin::new(now, budget)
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
    start: Moment,
    lent: Duration,
}

impl Spin {
    #[inline]
    pub(super) fn new(start: Moment, budget: Duration) -> Self {
        Self {
            budget,
            until: start + budget,
            start,
            lent: Duration::ZERO,
        }
    }

    /// For a wait on an interpreter, or on a worker that is asleep. Either takes several times as long.
    #[inline]
    pub(super) fn stretched(self) -> Self {
        Self::new(self.start, 5 * self.budget)
    }

    pub(super) fn is_worth_it(&self) -> bool {
        !self.budget.is_zero()
    }

    /// Starts the budget afresh, because something is on its way in.
    pub(super) fn renew(&mut self, now: Moment) {
        self.until = now + self.budget;
    }

    /// For how long, in all, other threads have had the core during this wait.
    #[inline]
    pub(super) fn lent(&self) -> Duration {
        self.lent
    }

    /// Waits a moment between two looks, and gives the time. `None` means stop and sleep.
    #[inline]
    pub(super) fn pause(&mut self) -> Option<Moment> {
        #[cfg(test)]
        if crate::simulation::is_on() {
            return None;
        }
        let now = Moment::now();
        if now > self.until {
            return None;
        }
        let selfish = match DECLINED.get() {
            0 => Duration::ZERO,
            1..UNWANTED => SELFISH,
            _ => UNDISTURBED,
        };
        if now.since(self.start) < selfish {
            std::hint::spin_loop();
            return Some(now);
        }
        let later = offer_core(now);
        // The time that other threads had is no cost of this one's.
        let lent = later.since(now).saturating_sub(SWITCH);
        (self.until, self.lent) = (self.until + lent, self.lent + lent);
        Some(later)
    }
}

fn offer_core(before: Moment) -> Moment {
    std::thread::yield_now();
    let now = Moment::now();
    if now.since(before) > TIME_SLICE {
        note_lost_slice(before, now);
    }
    QUICKEST_OFFER.update(|quickest| quickest.min(now.since(before)));
    if now.since(before) > (3 * QUICKEST_OFFER.get()).clamp(*TAKEN_UP.start(), *TAKEN_UP.end()) {
        DECLINED.set(0);
        nap_if_due(now);
    } else {
        DECLINED.update(|count| count.saturating_add(1));
    }
    now
}

fn nap_if_due(now: Moment) {
    let (due, interval) = NAP.get();
    if now.since(due) > *NAP_AFTER.start() + interval {
        // The core has not been wanted for a while, so this is a new episode.
        NAP.set((now + *NAP_AFTER.start(), *NAP_AFTER.start()));
    } else if now >= due {
        std::thread::sleep(Duration::from_nanos(1));
        let interval = (2 * interval).min(*NAP_AFTER.end());
        NAP.set((now + interval, interval));
    }
}

fn note_lost_slice(before: Moment, now: Moment) {
    let (strikes, last) = LOST_SLICES.get();
    let strikes = if before.since(last) < CLOSELY {
        strikes + 1
    } else {
        1
    };
    LOST_SLICES.set((strikes, now));
    if strikes >= STRIKES {
        LOST_SLICES.set((0, now));
        let again = now.since(Moment(BANNED_UNTIL.load(Relaxed))) < STRIKES * CLOSELY;
        let ban = Duration::from_nanos(if again {
            2 * LAST_BAN_NANOS.load(Relaxed)
        } else {
            0
        });
        let ban = ban.clamp(*BAN.start(), *BAN.end());
        LAST_BAN_NANOS.store(ban.as_nanos() as u64, Relaxed);
        BANNED_UNTIL.store((now + ban).0, Relaxed);
    }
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
