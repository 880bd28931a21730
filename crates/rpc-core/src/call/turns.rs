//! When an async waiter lets the other tasks of its thread run.
//!
//! If other replies are awaited on the thread, a waiter yields before it spins: their calls then join
//! its batch, and none waits for another's spin. A lone waiter spins first, because every yield makes
//! a multi-thread tokio runtime wake a second worker, which costs several round trips. It still yields
//! now and then, and so finds out when it has company.

use std::cell::Cell;
use std::num::NonZeroUsize;
use std::pin::pin;
use std::ptr::NonNull;
use std::task::Context;
use std::time::Duration;

/// The longest spin between two yields, with company and without.
const SLICES: [Duration; 2] = [Duration::from_micros(20), Duration::from_micros(100)];
/// How much of its thread a lone waiter takes over many calls before it yields.
const ALLOWANCE: Duration = Duration::from_micros(250);
/// What a reply counts as when it is ready at once.
const READY: Duration = Duration::from_nanos(200);

struct Turns {
    /// How many times replies have been polled on this thread.
    polls: Cell<u32>,
    company: Cell<bool>,
    used_nanos: Cell<u32>,
}

thread_local! {
    static TURNS: Turns = const { Turns { polls: Cell::new(0), company: Cell::new(false), used_nanos: Cell::new(0) } };
}

/// On which thread, and after how many polls there, a waiter yielded.
#[derive(Clone, Copy)]
pub(super) struct Yielded(NonZeroUsize, u32);

impl Turns {
    fn mark(&self) -> Yielded {
        Yielded(NonNull::from(self).addr(), self.polls.get())
    }
}

/// Counts a poll of a reply. True if it has had its share of the thread, and must yield.
#[inline]
pub(super) fn begin(yielded: Option<Yielded>) -> bool {
    TURNS.with(|turns| {
        if let Some(Yielded(thread, polls)) = yielded
            && thread == turns.mark().0
        {
            turns.company.set(polls != turns.polls.get());
        }
        turns.polls.set(turns.polls.get().wrapping_add(1));
        spend(READY);
        yielded.is_none() && turns.used_nanos.get() > ALLOWANCE.as_nanos() as u32
    })
}

#[inline]
pub(super) fn spend(time: Duration) {
    TURNS.with(|turns| {
        turns.used_nanos.set(
            turns
                .used_nanos
                .get()
                .saturating_add(time.as_nanos() as u32),
        )
    });
}

#[inline]
pub(super) fn has_company() -> bool {
    TURNS.with(|turns| turns.company.get())
}

/// For a handler thread, which knows whether more jobs wait.
#[inline]
pub(super) fn set_company(company: bool) {
    TURNS.with(|turns| turns.company.set(company));
}

#[inline]
pub(super) fn slice() -> Duration {
    SLICES[usize::from(!has_company())]
}

/// Has the task polled again after all others that are ready. The caller returns `Pending`.
pub(super) fn yield_now(cx: &mut Context<'_>) -> Yielded {
    let _pending = pin!(tokio::task::yield_now()).poll(cx);
    TURNS.with(|turns| {
        turns.used_nanos.set(0);
        turns.mark()
    })
}
