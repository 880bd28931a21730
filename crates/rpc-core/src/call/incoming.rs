//! What is done with each frame that comes in. It runs under the reader's role, and so never waits.

use std::sync::Arc;

use parking_lot::MutexGuard;
use serde::de::DeserializeOwned;
use smallvec::SmallVec;

use super::context::Request;
use super::function;
use super::hub::Hub;
use super::inbox::Inbox;
use super::serve::{Job, Responder};
use super::session::Session;
use crate::clock::Moment;
use crate::device::Storage;
use crate::error::{CallErrorKind, Failure};
use crate::id::WorkerId;
use crate::link::Attachments;
use crate::peer::Standing;
use crate::wire::{Frame, Kind, Malformed, Message, Parsed};

/// A frame's body, or why it is lost to its call.
type Body = Result<Message, CallErrorKind>;

/// The frames of one look at a link. A run of requests takes each lock once, and not once for each.
pub(super) struct Intake<'a> {
    session: &'a Arc<Session>,
    now: Moment,
    /// Held only from one request to the next.
    inbox: Option<MutexGuard<'a, Inbox>>,
    jobs: SmallVec<[Job; 2]>,
}

impl<'a> Intake<'a> {
    #[inline]
    pub(super) fn new(session: &'a Arc<Session>, now: Moment) -> Self {
        Self {
            session,
            now,
            inbox: None,
            jobs: SmallVec::new(),
        }
    }

    #[inline]
    pub(super) fn take(&mut self, frame: &[u8], attachments: Attachments) -> Result<(), Malformed> {
        let mut frame = Parsed::new(frame)?;
        let (session, hub) = (self.session, &self.session.hub);
        if frame.header.kind != Kind::Request {
            self.inbox = None;
            return hub.dispatch(session, &frame, attachments);
        }
        let body = frame.body;
        match (function::find(frame.name), attachments) {
            (Some(function), Attachments::Here(storages)) => {
                let arguments = unpack(body, storages)?;
                match (self.admit(&mut frame)?, arguments) {
                    (Some(responder), Ok(arguments)) => self.jobs.push(Job {
                        responder,
                        function,
                        arguments,
                    }),
                    (responder, Err(kind)) => self.refuse(responder, kind),
                    (None, _) => {}
                }
            }
            (Some(function), coming) => {
                let Some(responder) = self.admit(&mut frame)? else {
                    return Ok(());
                };
                self.inbox = None;
                hub.with_body(session, body, coming, move |hub, _, arguments| {
                    match arguments {
                        Ok(arguments) => hub.submit([Job {
                            responder,
                            function,
                            arguments,
                        }]),
                        Err(kind) => responder.fail(kind.not_run()),
                    }
                    Ok(())
                })?;
            }
            (None, _) => {
                let responder = self.admit(&mut frame)?;
                self.refuse(responder, CallErrorKind::UnknownFunction);
            }
        }
        Ok(())
    }

    /// Hands the requests to the handler threads.
    #[inline]
    pub(super) fn finish(&mut self) {
        self.inbox = None;
        if !self.jobs.is_empty() {
            self.session.hub.submit(self.jobs.drain(..));
        }
    }

    /// Records a request, unless its link or the agent has ended.
    #[inline(always)]
    fn admit(&mut self, request: &mut Parsed<'_>) -> Result<Option<Responder>, Malformed> {
        let session = self.session;
        let inbox = self.inbox.get_or_insert_with(|| session.peer.inbox.lock());
        // Under the lock, since whoever ends either cancels what the inbox holds afterwards.
        if session.has_ended() || session.hub.is_stopped() {
            return Ok(None);
        }
        let call = inbox.insert(session, Request::new(request, self.now));
        let call = call.ok_or(Malformed("it repeats a call"))?;
        session.hub.watch.wake_by(call.0.deadline(), self.now);
        Ok(Some(Responder::new(call)))
    }

    fn refuse(&mut self, responder: Option<Responder>, reason: CallErrorKind) {
        self.inbox = None;
        if let Some(responder) = responder {
            responder.fail(reason.not_run());
        }
    }
}

impl Hub {
    /// Acts on any frame but a request.
    #[inline]
    fn dispatch(
        self: &Arc<Self>,
        session: &Arc<Session>,
        frame: &Parsed<'_>,
        attachments: Attachments,
    ) -> Result<(), Malformed> {
        let (id, body) = (frame.header.call, frame.body);
        // The call may have been answered already, which is no error.
        let steer = |change: fn(&Request)| {
            let call = session.peer.inbox.lock().get(id);
            call.inspect(|call| change(&call.0));
            Ok(())
        };
        match frame.header.kind {
            Kind::Request => unreachable!("the intake takes requests"),
            Kind::Reply => {
                self.with_body(session, body, attachments, move |hub, session, result| {
                    hub.answer(&session.peer, id, result.map_err(|kind| kind.ran(true)));
                    Ok(())
                })
            }
            Kind::Failure => {
                self.with_body(session, body, attachments, move |hub, session, failure| {
                    let failure: Failure = match failure {
                        Err(kind) => kind.ran(true),
                        failure => control(failure)?,
                    };
                    hub.answer(&session.peer, id, Err(failure));
                    Ok(())
                })
            }
            Kind::Census => self.with_body(session, body, attachments, |hub, session, note| {
                // Nobody listens only once the agent has stopped.
                let _ = hub.notes.send((session.peer.info.id(), control(note)?));
                Ok(())
            }),
            Kind::Goodbye => self.with_body(session, body, attachments, |hub, session, verdict| {
                let verdict: Option<Vec<WorkerId>> = control(verdict)?;
                let standing = verdict.map_or(Standing::Left, |lost| {
                    hub.verdict.get_or_init(|| lost);
                    Standing::Finished
                });
                hub.part_with(&session.peer, standing);
                Ok(())
            }),
            Kind::Cancel => steer(Request::cancel),
            Kind::Detach => steer(Request::detach),
            Kind::Ping => {
                session.signal(Frame::signal(Kind::Heartbeat, 0));
                Ok(())
            }
            Kind::Heartbeat => Ok(()),
        }
    }

    /// Calls `then` with the frame's body: now, or once its attachments have come.
    #[inline]
    fn with_body(
        self: &Arc<Self>,
        session: &Arc<Session>,
        body: &[u8],
        attachments: Attachments,
        then: impl FnOnce(&Arc<Self>, &Arc<Session>, Body) -> Result<(), Malformed> + Send + 'static,
    ) -> Result<(), Malformed> {
        let coming = match attachments {
            Attachments::Here(storages) => return then(self, session, unpack(body, storages)?),
            Attachments::Coming(coming) => coming,
        };
        let (hub, session, body) = (self.clone(), session.clone(), body.to_vec());
        self.runtime.spawn(async move {
            let body = match coming.await {
                Ok(storages) => unpack(&body, storages),
                Err(_) if session.has_ended() => return,
                // Or else it was withdrawn, and then its caller no longer listens.
                Err(_) => Ok(Err(CallErrorKind::OutOfMemory(
                    "its receiver could not allocate the message's tensors".to_owned(),
                ))),
            };
            if let Err(error) = body.and_then(|body| then(&hub, &session, body)) {
                hub.end_session(&session, &error.to_string());
            }
        });
        Ok(())
    }
}

#[inline]
fn unpack(body: &[u8], storages: Vec<Storage>) -> Result<Body, Malformed> {
    Ok(Message::unpack(body, storages)?.map_err(Into::into))
}

/// Decodes a value of the protocol's own.
fn control<T: DeserializeOwned>(body: Body) -> Result<T, Malformed> {
    body.ok()
        .and_then(|message| message.decode().ok())
        .ok_or(Malformed("a control message cannot be read"))
}
