//! Running one handler, and answering its call exactly once whatever becomes of it.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::task::{Context, Poll, ready};

use futures_util::future::BoxFuture;
use tracing::Instrument;

use super::context::Served;
use super::devices::CallStreams;
use super::function::{Entry, Handler};
use super::refs::{Cell, Turn};
use super::{CallContext, Duty, Finished, Invocation, Returned, Scope};
use crate::clock::Moment;
use crate::device::{Device, DeviceMap};
use crate::error::{CallErrorKind, Failure};
use crate::link::Pace;
use crate::observe::Track;
use crate::observe::record::Step;
use crate::wire::{Frame, Header, Heading, Kind, Message, Raw, Terms};

/// A call whose handler has not started.
pub(super) struct Job {
    pub(super) responder: Responder,
    pub(super) function: &'static Entry,
    pub(super) arguments: Message,
    /// A method's turn on its object, once it has it.
    pub(super) turn: Option<Turn>,
}

impl Job {
    #[inline]
    pub(super) fn new(responder: Responder, function: &'static Entry, arguments: Message) -> Self {
        responder.served().is_whole.store(true, Relaxed);
        responder.note(Step::Received);
        let turn = None;
        Self {
            responder,
            function,
            arguments,
            turn,
        }
    }

    pub(super) fn submit(self) {
        let hub = self.responder.served().session.hub.clone();
        hub.submit([self]);
    }

    #[inline]
    pub(super) fn is_plain(&self) -> bool {
        !matches!(self.function.handler, Handler::Async(_))
    }

    #[inline]
    pub(super) fn needs_place(&self) -> bool {
        matches!(self.function.handler, Handler::Plain(_) | Handler::Bound(_))
    }

    /// Its depth, if it is a binding's and needs a place.
    #[inline]
    pub(super) fn crowd(&self) -> Option<u16> {
        matches!(self.function.handler, Handler::Bound(_)).then(|| self.responder.served().depth)
    }

    /// Runs a plain handler to its end, or makes an async one's future. See [`Responder::send`].
    #[inline(always)]
    pub(super) fn start(self, batched: bool) -> Option<Running> {
        let Self {
            mut responder,
            function,
            mut arguments,
            turn,
        } = self;
        responder.served().has_started.store(true, Relaxed);
        responder.note(Step::Started);
        let access = turn.map(|turn| {
            let (access, epoch, device) = turn.open();
            responder
                .served()
                .request
                .turn
                .get_or_init(|| (epoch, device));
            access
        });
        if let Handler::Bound(handler) | Handler::Unpooled(handler) = function.handler {
            // It chooses its own streams.
            let cx = responder.cx.clone();
            let _entered = (responder.track.as_ref()).map(|track| track.span.clone().entered());
            responder.started = true;
            let duty = Duty {
                responder,
                access,
                batched,
            };
            let serve = || cx.0.enter(|| handler(duty, Raw(arguments)));
            // The panic hook has reported it, and the duty has answered as it was dropped.
            drop(catch_unwind(AssertUnwindSafe(serve)));
            return None;
        }
        let served = &responder.cx.0;
        let devices = &served.session.hub.devices;
        if let Some(device) = served.placement() {
            match devices.place(device, &mut arguments) {
                Ok(streams) => responder.streams = streams,
                Err(error) => {
                    responder.fail(CallErrorKind::from(error).not_run());
                    return None;
                }
            }
        } else if !devices.is_empty() {
            responder.streams = devices.streams_for(&mut arguments);
        }
        let keeps = responder.keeps();
        let invocation = Invocation {
            arguments,
            scope: Scope { access, keeps },
        };
        match function.handler {
            Handler::Async(handler) => Some(Running {
                future: Some(handler(&responder.cx, invocation)),
                responder,
            }),
            Handler::Plain(handler) => {
                let finished = responder.guarded(|cx| handler(cx, invocation));
                responder.send(finished.flatten(), batched);
                None
            }
            Handler::Bound(_) | Handler::Unpooled(_) => unreachable!("it has been run above"),
        }
    }
}

/// The duty to answer a call. If it is dropped unanswered, the answer is that it was cancelled.
pub(super) struct Responder {
    cx: CallContext,
    streams: Option<CallStreams>,
    /// The place for the result, if that stays here.
    makes: Option<Arc<Cell>>,
    pub(super) track: Option<Box<Track>>,
    started: bool,
    answered: bool,
}

impl Responder {
    #[inline]
    pub(super) fn new(cx: CallContext, track: Option<Box<Track>>) -> Self {
        Self {
            cx,
            track,
            streams: None,
            makes: None,
            started: false,
            answered: false,
        }
    }

    #[inline]
    pub(super) fn served(&self) -> &Served {
        &self.cx.0
    }

    #[inline]
    pub(super) fn context(&self) -> &CallContext {
        &self.cx
    }

    #[inline]
    pub(super) fn keeps(&self) -> bool {
        self.makes.is_some()
    }

    /// The call's outcome is to go into `cell`.
    pub(super) fn make(&mut self, cell: Arc<Cell>) {
        cell.begin();
        self.makes = Some(cell);
    }

    #[inline]
    fn note(&self, step: Step) {
        if let Some(track) = &self.track {
            track.note(step);
        }
    }

    /// Puts the outcome of a call that makes a value into its cell, and gives what its caller is told.
    #[inline(never)]
    fn keep(&self, cell: &Arc<Cell>, finished: Finished) -> Finished {
        let (served, worker) = (self.served(), self.cx.info().name());
        let why = match finished {
            Ok(Returned::Kept(value)) => {
                cell.finish(Ok(*value));
                return Message::encode(&()).map(Returned::Encoded);
            }
            Ok(Returned::Encoded(_)) => {
                CallErrorKind::Encode("its result cannot be kept".to_owned())
            }
            // The caller cancels it at its own deadline, which is a little earlier, and for no other reason.
            Err(_) if served.is_cancelled() || served.deadline() <= Moment::now() => {
                CallErrorKind::TimedOut
            }
            Err(failure) => failure.0.kind,
        };
        cell.finish(Err(why.clone().in_making(served.function, worker)));
        Err(why.ran(self.started))
    }

    pub(super) fn fail(mut self, failure: Failure) {
        self.send(Err(failure), false);
    }

    /// Runs user code as a part of this call.
    #[inline]
    fn guarded<T>(&mut self, user_code: impl FnOnce(&CallContext) -> T) -> Result<T, Failure> {
        self.started = true;
        let _entered = self.track.as_ref().map(|track| track.span.enter());
        let nested = || self.served().enter(|| user_code(&self.cx));
        let on_streams = || CallStreams::enter(self.streams.as_ref(), nested);
        catch_unwind(AssertUnwindSafe(on_streams)).map_err(panicked)
    }

    /// Sends the handler's result. Tensors on devices follow the handler's streams.
    #[inline]
    fn reply(&self, result: Message, pace: Pace) -> Result<(), CallErrorKind> {
        let (served, session) = (self.served(), &self.served().session);
        // Nobody reads the result of such a call, so its tensors need not travel.
        if served.is_unwanted() {
            return Err(CallErrorKind::Cancelled);
        }
        let own_map = match served.placement() {
            Some(device) if self.cx.device_map().is_empty() => {
                DeviceMap::new([(device, Device::CPU)]).ok()
            }
            _ => served.metadata.device_map().map(DeviceMap::inverse),
        };
        let terms = Terms {
            limit: session.peer.max_message_size,
            group: session.hub.refs.group,
            map: own_map.as_ref().unwrap_or(&session.peer.map_back),
        };
        CallStreams::enter(self.streams.as_ref(), || {
            let header = Header::new(Kind::Reply, served.id);
            let frame = Frame::pack(header, &Heading::default(), result, terms)?;
            if !frame.is_alone() {
                session.largest_reply.fetch_max(frame.attached(), Relaxed);
            }
            session.hub.send(session, frame, pace)?;
            Ok(())
        })
    }

    /// `batched` says that the sender holds a lease, and has more replies to make.
    #[inline]
    pub(super) fn send(&mut self, mut finished: Finished, batched: bool) {
        self.answered = true;
        let track = self.track.take().map(|track| (track, Moment::now()));
        let makes = self.makes.is_some();
        if let Some(cell) = self.makes.take() {
            finished = self.keep(&cell, finished);
        }
        let (session, id) = (&self.served().session, self.served().id);
        // First: whoever ends the session clears out the answered calls, or else this does below.
        // In a batch the order is not worth its cost, and the next heartbeat clears out what is missed.
        self.served()
            .mark_answered(if batched { Release } else { SeqCst });
        let ended = session.has_ended();
        let pace = match batched && !ended {
            true => Pace::Batched,
            false if session.peer.inbox.lock().is_done() => Pace::Alone,
            false => Pace::Crowded,
        };
        let is_spurned =
            track.is_some() && finished.is_ok() && (ended || self.served().is_unwanted());
        let sent = finished.and_then(|returned| match returned {
            _ if ended => Err(CallErrorKind::Cancelled.ran(true)),
            Returned::Encoded(result) => self.reply(result, pace).map_err(|kind| kind.ran(true)),
            Returned::Kept(_) => unreachable!("only a call that makes a value keeps one"),
        });
        if let Some((track, at)) = track {
            // The handler has done its part, whether or not its result was wanted.
            let error = sent.as_ref().err().filter(|_| !is_spurned);
            track.end(at, error.map_or(Ok(&[]), |failure| Err(&failure.0.kind)));
        }
        if let Err(failure) = sent
            && !ended
        {
            if self.served().is_detached()
                && !self.served().is_steadfast()
                && !makes
                && failure.0.kind != CallErrorKind::Cancelled
            {
                let (worker, error) = (&session.hub.observer.span, &failure.0.kind);
                tracing::warn!(parent: worker, caller = session.peer.info.name(), ?error, "a detached call failed");
            }
            session.signal(Frame::control(Kind::Failure, id, &failure));
        }
        self.served().has_left.store(true, Release);
    }
}

impl Drop for Responder {
    #[inline]
    fn drop(&mut self) {
        if !self.answered {
            self.send(Err(CallErrorKind::Cancelled.ran(self.started)), false);
        }
    }
}

#[cold]
pub(crate) fn panicked(payload: Box<dyn Any + Send>) -> Failure {
    let text = payload
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(payload.downcast_ref::<&str>().copied());
    CallErrorKind::Panicked(text.unwrap_or("(no message)").to_owned()).ran(true)
}

/// An async handler under way.
pub(super) struct Running {
    /// Dropped before `responder`, so that nested calls are cancelled before the answer leaves.
    future: Option<BoxFuture<'static, Finished>>,
    responder: Responder,
}

impl Running {
    /// Goes on as a task.
    pub(super) fn spawn(self) {
        let (served, hub) = (
            self.responder.served(),
            self.responder.served().session.hub.clone(),
        );
        let runtime = match served.is_builtin.load(Relaxed) {
            true => &hub.runtime,
            false => &hub.user_runtime,
        };
        runtime.spawn(self.instrument(hub.observer.span.clone()));
    }

    /// Polls the handler, and sends its answer if it ends.
    #[inline(always)]
    pub(super) fn advance(&mut self, cx: &mut Context<'_>, batched: bool) -> Poll<()> {
        let Self { future, responder } = self;
        let (cancelled, started) = (responder.served().is_cancelled(), responder.started);
        let step = responder.guarded(|_| {
            // Taken out, so that a panic in the handler's destructors is caught too.
            let mut handler = future
                .take()
                .expect("a handler is not polled after its end");
            if cancelled {
                return Poll::Ready(Err(CallErrorKind::Cancelled.ran(started)));
            }
            let step = handler.as_mut().poll(cx);
            *future = step.is_pending().then_some(handler);
            step
        });
        let outcome = ready!(step.unwrap_or_else(|panic| Poll::Ready(Err(panic))));
        responder.send(outcome, batched);
        Poll::Ready(())
    }
}

impl Future for Running {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.responder.served().on_cancel.register(cx.waker());
        self.advance(cx, false)
    }
}
