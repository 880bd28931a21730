//! Where a call's outcome waits for its caller.
//!
//! Unlike tokio's channel, this one is cheap to watch in a tight loop and takes no part in the task
//! budget, which would hang a blocking wait inside a task.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use sync_wrapper::SyncWrapper;

use super::function::Outcome;
use super::origin::Making;
use crate::error::CallErrorKind;

#[inline]
pub(super) fn new() -> (Slot, Awaited) {
    let (sender, receiver) = oneshot::async_channel();
    (Slot::Reply(sender), Awaited(SyncWrapper::new(receiver)))
}

pub(super) enum Slot {
    Reply(oneshot::Sender<Outcome>),
    /// The result stays with the callee.
    Making(Box<Making>),
}

impl Slot {
    #[inline]
    pub(super) fn fill(self, outcome: Outcome) {
        match (self, outcome) {
            // The caller may have stopped waiting.
            (Self::Reply(sender), outcome) => drop(sender.send(outcome)),
            (Self::Making(making), Err(failure)) => making.fail(failure),
            (Self::Making(_), Ok(_)) => {}
        }
    }
}

pub(super) struct Awaited(SyncWrapper<oneshot::AsyncReceiver<Outcome>>);

impl Awaited {
    #[inline]
    pub(super) fn is_filled(&mut self) -> bool {
        self.0.get_mut().has_message()
    }

    #[inline]
    pub(super) fn poll(&mut self, waker: &Waker) -> Poll<Outcome> {
        let received = Pin::new(self.0.get_mut()).poll(&mut Context::from_waker(waker));
        received.map(|outcome| outcome.unwrap_or_else(|_| Err(CallErrorKind::ShutDown.ran(true))))
    }
}
