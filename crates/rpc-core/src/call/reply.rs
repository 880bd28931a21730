//! Waiting for a call's result, by reading the link oneself for as long as that pays.

use std::borrow::Cow;
use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::context::{self, Served};
use super::function::Outcome;
use super::hub::{Hub, Peer};
use super::outgoing::WhenFull;
use super::session::Seen;
use super::slot::Slot;
use super::spin::Spin;
use super::{Call, shift};
use crate::clock::Moment;
use crate::error::{CallError, CallErrorKind};
use crate::id::{WorkerId, WorkerKey};

/// The longest that an async waiter keeps its thread from other tasks.
const SLICE: Duration = Duration::from_micros(20);

/// The result of a call that has been sent. Await it, or [`wait`](Self::wait) for it.
///
/// Dropping it cancels the call, unless it was [`detach`](Self::detach)ed.
#[must_use = "dropping a reply cancels its call; await it, or detach it"]
pub struct Reply<T> {
    function: Cow<'static, str>,
    /// `None` once the result has been given out.
    state: Option<Result<Pending, CallError>>,
    result: PhantomData<fn() -> T>,
}

pub(super) struct Pending {
    hub: Arc<Hub>,
    peer: WorkerId,
    id: u64,
    slot: Arc<Slot>,
    phase: Phase,
}

enum Phase {
    New,
    Spinning(Spin),
    Asleep,
}

impl Pending {
    #[inline]
    pub(super) fn new(hub: Arc<Hub>, peer: WorkerId, id: u64, slot: Arc<Slot>) -> Self {
        Self {
            hub,
            peer,
            id,
            slot,
            phase: Phase::New,
        }
    }

    fn peer(&self) -> &Peer {
        &self.hub.peers[self.peer.index()]
    }

    #[inline]
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Outcome> {
        if self.hub.is_inherited() {
            return Poll::Ready(Err(CallErrorKind::Forked.ran(true)));
        }
        if let Some(outcome) = self.slot.take() {
            return Poll::Ready(outcome);
        }
        match self.phase {
            // Other tasks go first. Their calls then join this one's batch, and none waits on a spin.
            Phase::New => self.phase = Phase::Spinning(self.peer().patience.spin(Moment::now())),
            Phase::Spinning(spin) => self.phase = self.spin(spin, SLICE),
            Phase::Asleep => {}
        }
        if let Some(outcome) = self.slot.take() {
            return Poll::Ready(outcome);
        }
        match self.phase {
            // Unlike waking oneself, this does not make tokio wake another worker to steal the task.
            Phase::Spinning(_) => pin!(tokio::task::yield_now())
                .poll(cx)
                .map(|()| unreachable!()),
            _ => self.slot.poll(cx.waker()),
        }
    }

    fn wait(&mut self) -> Outcome {
        if self.hub.is_inherited() {
            return Err(CallErrorKind::Forked.ran(true));
        }
        shift::blocking(|| {
            let mut phase = Phase::Spinning(self.peer().patience.spin(Moment::now()));
            loop {
                match (self.slot.take(), phase) {
                    (Some(outcome), _) => return outcome,
                    (None, Phase::Spinning(spin)) => phase = self.spin(spin, Duration::MAX),
                    (None, _) => {
                        return pollster::block_on(poll_fn(|cx| self.slot.poll(cx.waker())));
                    }
                }
            }
        })
    }

    /// Reads the link until the reply comes, or it is time to let other tasks run, or to sleep.
    #[inline]
    fn spin(&self, mut spin: Spin, slice: Duration) -> Phase {
        let (hub, peer) = (&self.hub, self.peer());
        let Some(session) = peer.session() else {
            return Phase::Asleep;
        };
        let mut now = Moment::now();
        let slice_end = now + slice;
        while spin.is_worth_it() {
            let seen = hub.poll(&session, now);
            if self.slot.is_filled() {
                peer.patience.paid();
                hub.leases.ask(now);
                hub.leave(&session);
                return Phase::Asleep;
            }
            if seen == Seen::Bytes {
                spin.renew(now);
            }
            let Some(later) = spin.pause() else { break };
            now = later;
            if now > slice_end || seen == Seen::Frames && slice == SLICE {
                hub.leave(&session);
                return Phase::Spinning(spin);
            }
        }
        peer.patience.failed();
        hub.rest(&session);
        Phase::Asleep
    }
}

impl Hub {
    /// Sends a call. Unless `parent` is given, it is nested in the handler that this thread is running.
    #[inline]
    pub(super) fn send_call<T>(
        self: &Arc<Self>,
        to: WorkerKey<'_>,
        call: Call<T>,
        parent: Option<&Served>,
        when_full: WhenFull,
    ) -> Reply<T> {
        let mut request = call.request;
        let started = context::with_current(|current| {
            self.start_call(to, &mut request, parent.or(current), when_full)
        });
        let state = Some(started.map_err(|kind| self.error(to, &request.function, kind)));
        Reply {
            function: request.function,
            state,
            result: PhantomData,
        }
    }

    #[inline]
    pub(crate) fn call<T>(self: &Arc<Self>, to: WorkerKey<'_>, call: Call<T>) -> Reply<T> {
        self.send_call(to, call, None, WhenFull::Fail)
    }

    pub(crate) fn call_blocking<T: DeserializeOwned>(
        self: &Arc<Self>,
        to: WorkerKey<'_>,
        call: Call<T>,
    ) -> Result<T, CallError> {
        self.send_call(to, call, None, WhenFull::Wait).wait()
    }
}

impl<T> Reply<T> {
    /// Gives up the result and lets the call run to its end: neither its deadline, nor a broken link,
    /// nor this worker's death cancels it once it has arrived. Graceful shutdown waits for it.
    ///
    /// If the call has already failed, that is logged as a warning.
    pub fn detach(mut self) {
        match self.state.take() {
            Some(Ok(pending)) if !pending.hub.is_inherited() => {
                pending.hub.detach(pending.peer(), pending.id)
            }
            Some(Err(error)) => tracing::warn!(%error, "a detached call was not sent"),
            _ => {}
        }
    }
}

impl<T: DeserializeOwned> Reply<T> {
    /// Blocks this thread until the result is there. It needs no async runtime.
    ///
    /// A plain handler that waits here gives up its place among the `handler_threads`.
    pub fn wait(mut self) -> Result<T, CallError> {
        let mut pending = self.state.take().expect("a reply gives its result once")?;
        let outcome = pending.wait();
        self.decode(&pending, outcome)
    }

    #[inline]
    fn decode(&self, pending: &Pending, outcome: Outcome) -> Result<T, CallError> {
        let decoded = outcome.and_then(|message| {
            message
                .decode()
                .map_err(|cause| CallErrorKind::BadReply(cause).ran(true))
        });
        decoded.map_err(|failure| failure.of_call(pending.peer().info.name(), &self.function))
    }
}

impl<T: DeserializeOwned> Future for Reply<T> {
    type Output = Result<T, CallError>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let outcome = match self.state.as_mut().expect("a reply gives its result once") {
            Ok(pending) => ready!(pending.poll(cx)),
            Err(error) => return Poll::Ready(Err(error.clone())),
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
        if let Some(Ok(pending)) = &self.state
            && !pending.hub.is_inherited()
        {
            pending
                .hub
                .abandon(pending.peer(), pending.id, CallErrorKind::Cancelled);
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
