//! Where a call's outcome waits for its caller.
//!
//! Unlike tokio's channel, this one is cheap to watch in a tight loop and takes no part in the task
//! budget, which would hang a blocking wait inside a task.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use sync_wrapper::SyncWrapper;

use super::function::Outcome;
use super::origin::Making;
use crate::clock::Moment;
use crate::error::CallErrorKind;
use crate::observe::Track;

#[inline]
pub(super) fn new() -> (Slot, Awaited) {
    let (sender, receiver) = oneshot::async_channel();
    (Slot::Reply(sender), Awaited(SyncWrapper::new(receiver)))
}

pub(super) enum Slot {
    Reply(oneshot::Sender<Outcome>),
    /// The result stays with the callee.
    Making(Box<Making>),
    Tracked(Box<(Slot, Arc<Track>)>),
}

impl Slot {
    #[inline]
    pub(super) fn fill(self, outcome: Outcome) {
        match (self, outcome) {
            // The caller may have stopped waiting.
            (Self::Reply(sender), outcome) => drop(sender.send(outcome)),
            (Self::Making(making), Err(failure)) => making.fail(failure),
            (Self::Making(_), Ok(_)) => {}
            (Self::Tracked(tracked), outcome) => Self::fill_tracked(*tracked, outcome),
        }
    }

    #[cold]
    fn fill_tracked((slot, track): (Self, Arc<Track>), mut outcome: Outcome) {
        let tensors = outcome.as_mut().map(|result| &*result.tensors_mut());
        track.end(Moment::now(), tensors.map_err(|failure| &failure.0.kind));
        slot.fill(outcome);
    }

    pub(super) fn tracked(self, track: Option<Arc<Track>>) -> Self {
        match track {
            Some(track) => Self::Tracked(Box::new((self, track))),
            None => self,
        }
    }

    /// Whether a caller waits for the outcome.
    #[inline]
    pub(super) fn is_awaited(&self) -> bool {
        match self {
            Self::Tracked(tracked) => matches!(tracked.0, Self::Reply(_)),
            slot => matches!(slot, Self::Reply(_)),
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
