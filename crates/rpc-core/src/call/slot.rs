//! Where a call's outcome waits for its caller.

use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, Waker};

use parking_lot::Mutex;

use super::function::Outcome;

/// Unlike a channel, it can be watched in a tight loop and takes no part in tokio's task budget.
#[derive(Default)]
pub(super) struct Slot {
    filled: AtomicBool,
    contents: Mutex<(Option<Outcome>, Option<Waker>)>,
}

impl Slot {
    #[inline]
    pub(super) fn fill(&self, outcome: Outcome) {
        let waker = {
            let mut contents = self.contents.lock();
            contents.0 = Some(outcome);
            contents.1.take()
        };
        // Only a hint: the lock orders the contents.
        self.filled.store(true, Ordering::Relaxed);
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    #[inline]
    pub(super) fn is_filled(&self) -> bool {
        self.filled.load(Ordering::Relaxed)
    }

    #[inline]
    pub(super) fn take(&self) -> Option<Outcome> {
        self.is_filled()
            .then(|| self.contents.lock().0.take())
            .flatten()
    }

    pub(super) fn poll(&self, waker: &Waker) -> Poll<Outcome> {
        let mut contents = self.contents.lock();
        if let Some(outcome) = contents.0.take() {
            return Poll::Ready(outcome);
        }
        let previous = contents.1.replace(waker.clone());
        drop((contents, previous));
        Poll::Pending
    }
}
