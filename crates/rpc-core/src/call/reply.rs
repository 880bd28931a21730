//! Waiting for a call's result, by reading the link oneself for as long as that pays.

use std::borrow::Cow;
use std::convert::Infallible;
use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::function::Outcome;
use super::hub::{Hub, Peer};
use super::outgoing::Aim;
use super::session::Seen;
use super::shift::Check;
use super::slot::{self, Awaited};
use super::spin::{self, Spin};
use super::turns::{self, Yielded};
use super::{Call, Origin, shift};
use crate::clock::Moment;
use crate::error::{CallError, CallErrorKind};
use crate::id::{Seat, WorkerKey};
use crate::wire::Raw;

/// From this many calls in flight on, they count as a stream.
const STREAM: usize = 16;

/// The result of a call that has been sent. Await it, or [`wait`](Self::wait) for it.
///
/// Dropping it cancels the call, unless it was [`detach`](Self::detach)ed.
#[must_use = "dropping a reply cancels its call; await it, or detach it"]
pub struct Reply<T> {
    function: Cow<'static, str>,
    /// `None` once the result has been given out.
    state: Option<Result<Pending, Unsent>>,
    detached: bool,
    result: PhantomData<fn() -> T>,
}

/// The agent of a call that never left, and why it did not.
type Unsent = Box<(Arc<Hub>, CallError)>;

struct Pending {
    hub: Arc<Hub>,
    peer: Seat,
    id: u64,
    slot: Awaited,
    phase: Phase,
    yielded: Option<Yielded>,
}

enum Phase {
    New,
    /// Boxed, since few replies get here and all are moved about.
    Spinning(Box<Spin>),
    Asleep,
}

impl Pending {
    #[inline]
    fn new(hub: Arc<Hub>, peer: Seat, id: u64, slot: Awaited) -> Self {
        Self {
            hub,
            peer,
            id,
            slot,
            phase: Phase::New,
            yielded: None,
        }
    }

    fn peer(&self) -> &Peer {
        self.hub.at(self.peer)
    }

    #[inline]
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Outcome> {
        if self.hub.is_inherited() {
            return Poll::Ready(Err(CallErrorKind::Forked.ran(true)));
        }
        let yielded = self.yielded.take();
        let must_yield = turns::begin(yielded);
        if !must_yield && !self.slot.is_filled() && (yielded.is_some() || !turns::has_company()) {
            self.spin(Some(turns::slice()), false);
        }
        if matches!(self.phase, Phase::Asleep) || !must_yield && self.slot.is_filled() {
            return self.slot.poll(cx.waker());
        }
        // tokio wakes a task that yields only when its worker is free. Under another executor that
        // blocks the worker, it is the slot that wakes this one.
        self.yielded = Some(turns::yield_now(cx));
        if self.slot.is_filled() {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        self.slot.poll(cx.waker())
    }

    fn wait<E>(&mut self, check: Option<&mut Check<'_, E>>) -> Result<Outcome, E> {
        if self.hub.is_inherited() {
            return Ok(Err(CallErrorKind::Forked.ran(true)));
        }
        if self.slot.is_filled()
            && let Poll::Ready(outcome) = self.slot.poll(Waker::noop())
        {
            return Ok(outcome);
        }
        shift::blocking(|| {
            self.spin(None, check.is_some());
            match self.slot.is_filled().then(|| self.slot.poll(Waker::noop())) {
                Some(Poll::Ready(outcome)) => Ok(outcome),
                _ => shift::sleep_on(poll_fn(|cx| self.slot.poll(cx.waker())), check),
            }
        })
    }

    /// Reads the link until the reply comes or spinning no longer pays. With a `slice`, it also stops
    /// after that long, or once it has given other tasks something to do.
    #[inline]
    fn spin(&mut self, slice: Option<Duration>, is_bound: bool) {
        let phase = std::mem::replace(&mut self.phase, Phase::Asleep);
        let (hub, peer, start) = (&self.hub, self.hub.at(self.peer), Moment::now());
        let (session, in_flight) = {
            let state = peer.state.lock();
            (state.session.clone(), state.outbox.len())
        };
        let Some(session) = session else { return };
        let quiet = start.since(Moment(session.last_frame.load(Relaxed)));
        let mut spin = match phase {
            // One waiter that slept would put the link to sleep under all the others.
            Phase::New if in_flight >= STREAM && quiet < spin::IN_STREAM => {
                Spin::new(start, spin::IN_STREAM)
            }
            Phase::New if is_bound || quiet > spin::ASLEEP => peer.patience.spin(start).stretched(),
            Phase::New => peer.patience.spin(start),
            Phase::Spinning(spin) => *spin,
            Phase::Asleep => return,
        };
        let (mut now, lent_before) = (start, spin.lent());
        let spent =
            |spin: &Spin, now: Moment| now.since(start).saturating_sub(spin.lent() - lent_before);
        while spin.is_worth_it() {
            let seen = hub.poll(&session, now);
            if self.slot.is_filled() {
                peer.patience.paid();
                turns::spend(spent(&spin, now));
                hub.leases.ask(now, 0);
                return hub.leave(&session);
            }
            if seen == Seen::Bytes {
                spin.renew(now);
            }
            let Some(later) = spin.pause() else { break };
            now = later;
            if slice.is_some_and(|slice| seen == Seen::Frames || spent(&spin, now) > slice) {
                hub.leave(&session);
                self.phase = Phase::Spinning(Box::new(spin));
                return;
            }
        }
        peer.patience.failed();
        hub.rest(&session);
    }
}

impl Origin<'_> {
    #[inline]
    pub(super) fn send<T>(self, to: WorkerKey<'_>, call: Call<T>, aim: Aim<'_>) -> Reply<T> {
        let Call {
            function,
            arguments,
            mut options,
            ..
        } = call;
        let (hub, (slot, awaited)) = (self.hub, slot::new());
        let started = self.with_parent(|parent| {
            hub.start_call(to, (&function, arguments), &mut options, parent, aim, slot)
        });
        let state = match started {
            Ok((peer, id)) => Ok(Pending::new(hub.clone(), peer, id, awaited)),
            Err(kind) => Err(Box::new((hub.clone(), hub.error(to, &function, kind)))),
        };
        Reply {
            function,
            state: Some(state),
            detached: options.detached,
            result: PhantomData,
        }
    }
}

impl<T> Reply<T> {
    /// Gives up the result and lets the call run to its end: neither its deadline, nor a broken link,
    /// nor this worker's death cancels it once it has arrived. Graceful shutdown waits for it.
    ///
    /// The handler may have started by now, and the nested calls that it has made keep the deadline
    /// that they inherited. [`Call::detached`] has no such gap. If the call has already failed, that is
    /// logged as a warning.
    pub fn detach(mut self) {
        self.detached = true;
    }

    #[cold]
    fn give_up(&mut self) {
        let (hub, error) = match self.state.take() {
            Some(Ok(pending)) if pending.hub.is_inherited() => return,
            Some(Ok(pending)) if !self.detached => {
                return pending
                    .hub
                    .abandon(pending.peer(), pending.id, CallErrorKind::Cancelled);
            }
            Some(Ok(mut pending)) => match pending.slot.poll(Waker::noop()) {
                Poll::Ready(Err(failure)) => {
                    let error = failure.of_call(pending.peer().info.name(), &self.function);
                    (pending.hub, error)
                }
                _ => return pending.hub.detach(pending.peer(), pending.id),
            },
            Some(Err(unsent)) if self.detached => *unsent,
            _ => return,
        };
        let error = error.to_string();
        tracing::warn!(parent: &hub.observer.span, error, "a detached call failed");
    }
}

impl<T: DeserializeOwned> Reply<T> {
    /// Blocks this thread until the result is there. It needs no async runtime.
    ///
    /// A plain handler that waits here gives up its place among the `handler_threads`.
    pub fn wait(mut self) -> Result<T, CallError> {
        let mut pending = self
            .state
            .take()
            .expect("a reply gives its result once")
            .map_err(|unsent| unsent.1)?;
        let Ok(outcome) = pending.wait::<Infallible>(None);
        self.decode(&pending, outcome)
    }

    #[inline]
    fn decode(&self, pending: &Pending, outcome: Outcome) -> Result<T, CallError> {
        let decoded = outcome.and_then(|mut message| {
            if !pending.hub.devices.is_empty() {
                let acquired = pending.hub.devices.acquire(&mut message);
                acquired.map_err(|error| CallErrorKind::from(error).ran(true))?;
            }
            message
                .decode()
                .map_err(|cause| CallErrorKind::BadReply(cause).ran(true))
        });
        decoded.map_err(|failure| failure.of_call(pending.peer().info.name(), &self.function))
    }
}

/// For a [`binding`](crate::binding). No stream is made to follow these results' tensors.
impl Reply<Raw> {
    /// Blocks this thread until the result is there. It calls `check` ten times a second, and stops if
    /// that fails. The reply can then be waited for again.
    #[inline]
    pub fn wait_raw<E>(&mut self, check: &mut Check<'_, E>) -> Result<Result<Raw, CallError>, E> {
        self.settle(|pending| pending.wait(Some(check)))
    }

    /// Whether a wait would end at once.
    #[inline]
    pub fn is_ready(&mut self) -> bool {
        match &mut self.state {
            Some(Ok(pending)) => pending.slot.is_filled(),
            _ => true,
        }
    }

    /// The result, if it is there. If not, it leaves the link to the I/O thread, which wakes `waker`.
    #[inline]
    pub fn poll_raw(&mut self, waker: &Waker) -> Option<Result<Raw, CallError>> {
        let look = |pending: &mut Pending| {
            if !pending.slot.is_filled()
                && let Some(session) = pending.peer().session()
            {
                pending.hub.rest(&session);
            }
            match pending.slot.poll(waker) {
                Poll::Ready(outcome) => Ok(outcome),
                Poll::Pending => Err(()),
            }
        };
        self.settle(look).ok()
    }

    #[inline]
    fn settle<E>(
        &mut self,
        outcome_of: impl FnOnce(&mut Pending) -> Result<Outcome, E>,
    ) -> Result<Result<Raw, CallError>, E> {
        let result = match self.state.as_mut().expect("a reply gives its result once") {
            Ok(pending) => outcome_of(pending)?
                .map(Raw)
                .map_err(|failure| failure.of_call(pending.peer().info.name(), &self.function)),
            Err(unsent) => Err(unsent.1.clone()),
        };
        self.state = None;
        Ok(result)
    }
}

impl<T: DeserializeOwned> Future for Reply<T> {
    type Output = Result<T, CallError>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let outcome = match self.state.as_mut().expect("a reply gives its result once") {
            Ok(pending) => ready!(pending.poll(cx)),
            Err(unsent) => {
                let error = unsent.1.clone();
                self.state = None;
                return Poll::Ready(Err(error));
            }
        };
        let Some(Ok(pending)) = self.state.take() else {
            unreachable!("it was just polled")
        };
        Poll::Ready(self.decode(&pending, outcome))
    }
}

impl<T> Drop for Reply<T> {
    #[inline]
    fn drop(&mut self) {
        if self.state.is_some() {
            self.give_up();
        }
    }
}

impl<T> fmt::Debug for Reply<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply")
            .field("function", &self.function)
            .finish_non_exhaustive()
    }
}
