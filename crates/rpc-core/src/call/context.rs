//! What a handler knows of the call that it serves.

use std::any::type_name;
use std::fmt;
use std::ops::Deref;
use std::sync::atomic::Ordering::{self, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use futures_util::task::AtomicWaker;
use serde::de::DeserializeOwned;

use super::session::Session;
use super::{Call, Origin, Reply};
use crate::clock::Moment;
use crate::device::{Device, DeviceMap};
use crate::error::{CallError, MissingState};
use crate::id::{Seat, ToWorker, ValueKey, WorkerInfo};
use crate::wire::{Header, Metadata, Parsed, TurnMark};

scoped_tls::scoped_thread_local!(static CURRENT: Served);

/// Runs `act` with the call whose handler this thread is running, if any.
#[inline]
pub(super) fn with_current<T>(act: impl FnOnce(Option<&Served>) -> T) -> T {
    if CURRENT.is_set() {
        CURRENT.with(|served| act(Some(served)))
    } else {
        act(None)
    }
}

/// Lets the calls made through the running handler's context outlast its deadline, as its stream does.
pub(crate) fn lift_current_deadline() {
    CURRENT.with(|served| served.deadline.store(Moment::NEVER.0, Relaxed));
}

/// Runs `act` with the agent whose handler this thread is running.
pub(crate) fn current_origin<T>(act: impl FnOnce(Origin<'_>) -> T) -> T {
    CURRENT.with(|served| {
        act(Origin {
            hub: &served.session.hub,
            parent: None,
        })
    })
}

/// A call that came in, and the link that its answer goes out on.
pub(super) struct Served {
    pub(super) session: Arc<Session>,
    pub(super) request: Request,
}

impl Deref for Served {
    type Target = Request;

    #[inline]
    fn deref(&self) -> &Request {
        &self.request
    }
}

/// What the caller asked for, and what has become of it.
#[derive(Default)]
pub(super) struct Request {
    pub(super) id: u64,
    pub(super) function: &'static str,
    pub(super) label: Option<Box<str>>,
    pub(super) depth: u16,
    pub(super) metadata: Metadata,
    pub(super) arrived: Moment,
    /// The value that it is a method of.
    pub(super) target: Option<ValueKey>,
    /// Once it has its turn on that value: the turn's epoch, and where the value has been placed.
    pub(super) turn: OnceLock<(u32, Option<Device>)>,
    /// Whether its tensors have come, and whether its handler has started.
    pub(super) is_whole: AtomicBool,
    pub(super) has_started: AtomicBool,
    /// Whether its long wait for that turn has been logged.
    reported: AtomicBool,
    /// Whether its handler is the agent's own, and so waits on the agent's own runtime.
    pub(super) is_builtin: AtomicBool,
    /// For such a call: whether its link has its answer.
    pub(super) has_left: AtomicBool,
    deadline: AtomicU64,
    detached: AtomicBool,
    /// Whether the caller has given up the result of a detached call.
    unwanted: AtomicBool,
    /// Whether its handler is a binding's, which no caller can cancel.
    steadfast: AtomicBool,
    cancelled: AtomicBool,
    answered: AtomicBool,
    pub(super) on_cancel: AtomicWaker,
}

impl Request {
    #[inline]
    pub(super) fn new(frame: &mut Parsed<'_>, function: &'static str, now: Moment) -> Self {
        Self {
            id: frame.header.call,
            function,
            label: frame.heading.label.map(Box::from),
            depth: frame.header.depth,
            metadata: std::mem::take(&mut frame.heading.metadata),
            arrived: now,
            target: frame.heading.target,
            deadline: AtomicU64::new(now.0.saturating_add(frame.header.remaining)),
            detached: AtomicBool::new(frame.header.has(Header::DETACHED)),
            ..Self::default()
        }
    }

    #[inline]
    pub(super) fn mark_answered(&self, order: Ordering) {
        self.answered.store(true, order);
    }

    #[inline]
    pub(super) fn is_answered(&self) -> bool {
        self.answered.load(SeqCst)
    }

    #[inline]
    pub(super) fn deadline(&self) -> Moment {
        Moment(self.deadline.load(Relaxed))
    }

    pub(super) fn detach(&self) {
        self.deadline.store(Moment::NEVER.0, Relaxed);
        self.detached.store(true, Relaxed);
        self.unwanted.store(true, Relaxed);
    }

    #[inline]
    pub(super) fn make_steadfast(&self) {
        self.deadline.store(Moment::NEVER.0, Relaxed);
        self.detached.store(true, Relaxed);
        self.steadfast.store(true, Relaxed);
    }

    #[inline]
    pub(super) fn is_steadfast(&self) -> bool {
        self.steadfast.load(Relaxed)
    }

    /// Whether nobody will read the result.
    #[inline]
    pub(super) fn is_unwanted(&self) -> bool {
        self.is_cancelled() || self.unwanted.load(Relaxed)
    }

    pub(super) fn is_detached(&self) -> bool {
        self.detached.load(Relaxed)
    }

    pub(super) fn is_waiting_for_turn(&self) -> bool {
        self.target.is_some() && self.turn.get().is_none()
    }

    /// False if it has been marked before.
    pub(super) fn mark_reported(&self) -> bool {
        !self.reported.swap(true, Relaxed)
    }

    /// The device of the value that this call makes, or is a method of.
    #[inline]
    pub(super) fn placement(&self) -> Option<Device> {
        self.metadata.placement().or_else(|| self.turn.get()?.1)
    }

    #[inline]
    pub(super) fn is_cancelled(&self) -> bool {
        self.cancelled.load(SeqCst)
    }
}

impl Served {
    pub(super) fn cancel(&self) {
        self.request.cancelled.store(true, SeqCst);
        self.on_cancel.wake();
        self.session.hub.leave_queue(self);
    }

    /// The turn that this call has on an object.
    #[inline]
    pub(super) fn turn(&self) -> Option<TurnMark> {
        Some(TurnMark {
            key: self.target.filter(|_| !self.is_answered())?,
            epoch: self.request.turn.get()?.0,
            owner: self.session.hub.own_seat,
        })
    }

    /// Runs a piece of the handler. Calls made meanwhile, through any handle, are nested in this one.
    #[inline]
    pub(super) fn enter<T>(&self, handler: impl FnOnce() -> T) -> T {
        CURRENT.set(self, handler)
    }
}

/// The call that a handler is serving. To get it, make it the function's first parameter.
///
/// Calls made through it are nested: they inherit its deadline and its metadata. That holds after the
/// handler has returned too, so later work should use [`Call::detached`].
#[derive(Clone)]
pub struct CallContext(pub(super) triomphe::Arc<Served>);

impl CallContext {
    /// The worker that made the call.
    pub fn caller(&self) -> &WorkerInfo {
        &self.0.session.peer.info
    }

    /// For a handler that runs no user code, and must go on while the user's runtime is busy.
    pub(crate) fn leave_user_runtime(&self) {
        self.0.is_builtin.store(true, Relaxed);
    }

    /// Whether the answer of such a handler is on its way.
    pub(crate) fn answer_has_left(&self) -> bool {
        let has_left = self.0.has_left.load(SeqCst);
        self.0.session.flush();
        has_left
    }

    pub(crate) fn caller_seat(&self) -> Seat {
        self.0.session.peer.seat
    }

    /// The worker that this handler runs on.
    pub fn info(&self) -> &WorkerInfo {
        self.0.session.hub.info()
    }

    /// When the caller stops waiting, if ever.
    pub fn deadline(&self) -> Option<Instant> {
        self.0.deadline().to_instant()
    }

    /// Whether the caller has stopped waiting. An async handler is then dropped at its next `await`;
    /// a plain one runs on, and can ask this to stop early.
    pub fn is_cancelled(&self) -> bool {
        self.0.is_cancelled()
    }

    /// The value of this type that was given to [`AgentBuilder::state`](crate::AgentBuilder::state).
    pub fn state<T: Send + Sync + 'static>(&self) -> Result<&T, MissingState> {
        (self.0.session.hub.state()).ok_or(MissingState(type_name::<T>()))
    }

    /// What [`Call::metadata`] set for `key`, on this call or one that it is nested in.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.0.metadata.get(key)
    }

    /// The map that the arguments came by, from the caller's devices to this worker's.
    pub fn device_map(&self) -> &DeviceMap {
        let own = self.0.metadata.device_map();
        own.unwrap_or(&self.0.session.peer.assignment.from)
    }

    /// The device that this call's object has been placed on, as by `remote("worker/cuda:1", ..)`, or
    /// else the CPU.
    pub fn device(&self) -> Device {
        self.0.placement().unwrap_or(Device::CPU)
    }

    pub(crate) fn largest_reply(&self) -> usize {
        self.0.session.peer.max_message_size
    }

    pub(crate) fn origin(&self) -> Origin<'_> {
        let (hub, parent) = (&self.0.session.hub, Some(self));
        Origin { hub, parent }
    }

    /// Makes a nested call. See [`Agent::call`](crate::Agent::call).
    pub fn call<T>(&self, to: impl ToWorker, call: Call<T>) -> Reply<T> {
        self.origin().call(to.to_worker(), call)
    }

    /// Makes a nested call from a plain handler. See [`Agent::call_blocking`](crate::Agent::call_blocking).
    pub fn call_blocking<T: DeserializeOwned>(
        &self,
        to: impl ToWorker,
        call: Call<T>,
    ) -> Result<T, CallError> {
        self.origin().call_patiently(to.to_worker(), call).wait()
    }

    /// Waits until a nested call would leave at once. See [`Agent::ready`](crate::Agent::ready).
    pub async fn ready(&self, to: impl ToWorker) -> Result<(), CallError> {
        self.0
            .session
            .hub
            .ready(to.to_worker(), Some(self.0.depth))
            .await
    }
}

impl fmt::Debug for CallContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CallContext")
            .field("caller", self.caller())
            .finish_non_exhaustive()
    }
}
