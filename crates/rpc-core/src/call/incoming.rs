//! What is done with each frame that comes in. It runs under the reader's role, and so never waits.

use std::sync::Arc;

use parking_lot::MutexGuard;
use serde::de::DeserializeOwned;
use smallvec::SmallVec;

use super::context::Request;
use super::courier::{Parcels, Waybill};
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
use crate::wire::{Frame, Header, Kind, Malformed, Message, Parsed};

/// A frame's body, or why it is lost to its call.
pub(super) type Body = Result<Message, CallErrorKind>;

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
            (Some(function), Attachments::Here(storages)) if !frame.header.has(Header::PARCELS) => {
                let arguments = unpack(body, storages, Ok(Vec::new()))?;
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
                hub.with_body(session, &frame, coming, move |hub, _, arguments| {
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
        let (id, header) = (frame.header.call, frame.header);
        // The call may have been answered already, which is no error.
        let steer = |change: fn(&Request)| {
            let call = session.peer.inbox.lock().get(id);
            call.inspect(|call| change(&call.0));
            Ok(())
        };
        match frame.header.kind {
            Kind::Request => unreachable!("the intake takes requests"),
            Kind::Reply => {
                self.with_body(session, frame, attachments, move |hub, session, result| {
                    hub.answer(&session.peer, id, result.map_err(|kind| kind.ran(true)));
                    Ok(())
                })
            }
            Kind::Failure => {
                self.with_body(session, frame, attachments, move |hub, session, failure| {
                    let failure: Failure = match failure {
                        Err(kind) => kind.ran(true),
                        failure => control(failure)?,
                    };
                    hub.answer(&session.peer, id, Err(failure));
                    Ok(())
                })
            }
            Kind::Census => self.with_body(session, frame, attachments, |hub, session, note| {
                // Nobody listens only once the agent has stopped.
                let _ = hub.notes.send((session.peer.info.id(), control(note)?));
                Ok(())
            }),
            Kind::Goodbye => {
                self.with_body(session, frame, attachments, |hub, session, verdict| {
                    let verdict: Option<Vec<WorkerId>> = control(verdict)?;
                    let standing = verdict.map_or(Standing::Left, |lost| {
                        hub.verdict.get_or_init(|| lost);
                        Standing::Finished
                    });
                    hub.part_with(&session.peer, standing);
                    Ok(())
                })
            }
            Kind::Parcel | Kind::Piece | Kind::Lost => {
                self.with_body(session, frame, attachments, move |_, session, body| {
                    session.take_shipping(header, body)
                })
            }
            Kind::Taken => session.take_receipt(id),
            Kind::Note => session.take_note(frame.name, frame.body),
            Kind::Cancel => steer(Request::cancel),
            Kind::Detach => steer(Request::detach),
            Kind::Ping => {
                session.signal(Frame::signal(Kind::Heartbeat, 0));
                Ok(())
            }
            Kind::Heartbeat => Ok(()),
        }
    }

    /// Calls `then` with the frame's body: now, or once its attachments and parcels have come.
    #[inline]
    fn with_body(
        self: &Arc<Self>,
        session: &Arc<Session>,
        frame: &Parsed<'_>,
        attachments: Attachments,
        then: impl FnOnce(&Arc<Self>, &Arc<Session>, Body) -> Result<(), Malformed> + Send + 'static,
    ) -> Result<(), Malformed> {
        match attachments {
            Attachments::Here(storages) if !frame.header.has(Header::PARCELS) => {
                then(self, session, unpack(frame.body, storages, Ok(Vec::new()))?)
            }
            attachments => {
                await_body(session, frame, attachments, Box::new(then));
                Ok(())
            }
        }
    }
}

type Then = dyn FnOnce(&Arc<Hub>, &Arc<Session>, Body) -> Result<(), Malformed> + Send;

fn await_body(
    session: &Arc<Session>,
    frame: &Parsed<'_>,
    attachments: Attachments,
    then: Box<Then>,
) {
    let (header, body, own) = (frame.header, frame.body.to_vec(), session.clone());
    let finish = move |storages: Option<Vec<Storage>>, parcels: Parcels| {
        let body = match storages {
            Some(storages) => unpack(&body, storages, parcels),
            None if own.has_ended() => return,
            // Or else it was withdrawn, and then its caller no longer listens.
            None => Ok(Err(CallErrorKind::OutOfMemory(
                "its receiver could not allocate the message's tensors".to_owned(),
            ))),
        };
        if let Err(error) = body.and_then(|body| then(&own.hub, &own, body)) {
            own.hub.end_session(&own, &error.to_string());
        }
    };
    let runtime = session.hub.runtime.clone();
    let with_parcels = move |parcels| match attachments {
        Attachments::Here(storages) => finish(Some(storages), parcels),
        Attachments::Coming(coming) => {
            runtime.spawn(async move { finish(coming.await.ok(), parcels) });
        }
    };
    match header.has(Header::PARCELS) {
        true => session.expect_parcels(Waybill::new(header.bound(), header.call), with_parcels),
        false => with_parcels(Ok(Vec::new())),
    }
}

#[inline]
fn unpack(body: &[u8], storages: Vec<Storage>, parcels: Parcels) -> Result<Body, Malformed> {
    match parcels {
        Ok(mut parcels) => Ok(Message::unpack(body, storages, &mut parcels)?.map_err(Into::into)),
        Err(why) => Ok(Err(why)),
    }
}

/// Decodes a value of the protocol's own.
pub(super) fn control<T: DeserializeOwned>(body: Body) -> Result<T, Malformed> {
    body.ok()
        .and_then(|message| message.decode().ok())
        .ok_or(Malformed("a control message cannot be read"))
}
