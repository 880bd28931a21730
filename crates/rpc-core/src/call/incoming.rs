//! What is done with each frame that comes in. It runs under the reader's role, and so never waits.

use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::context::{CallContext, Served};
use super::function;
use super::hub::Hub;
use super::serve::{Job, Responder};
use super::session::Session;
use crate::clock::Moment;
use crate::error::{CallErrorKind, Failure};
use crate::id::WorkerId;
use crate::link::Attachments;
use crate::peer::Standing;
use crate::wire::{Frame, Kind, Malformed, Message, Parsed};

/// A frame's body, or why it is lost to its call.
type Body = Result<Message, CallErrorKind>;

impl Hub {
    #[inline]
    pub(super) fn dispatch(
        self: &Arc<Self>,
        session: &Arc<Session>,
        frame: &[u8],
        attachments: Attachments,
        now: Moment,
    ) -> Result<(), Malformed> {
        let mut frame = Parsed::new(frame)?;
        let (id, body) = (frame.header.call, frame.body);
        // The call may have been answered already, which is no error.
        let steer = |change: fn(&Served)| {
            let served = session.peer.inbox.lock().get(id);
            served.as_deref().map(change);
            Ok(())
        };
        match frame.header.kind {
            Kind::Request => {
                let Some(responder) = self.admit(session, &mut frame, now)? else {
                    return Ok(());
                };
                let Some(function) = function::find(frame.name) else {
                    responder.fail(CallErrorKind::UnknownFunction.not_run());
                    return Ok(());
                };
                self.with_body(session, body, attachments, move |hub, _, arguments| {
                    match arguments {
                        Ok(arguments) => hub.submit(Job {
                            responder,
                            function,
                            arguments,
                        }),
                        Err(kind) => responder.fail(kind.not_run()),
                    }
                    Ok(())
                })
            }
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
            Kind::Cancel => steer(Served::cancel),
            Kind::Detach => steer(Served::detach),
            Kind::Ping => {
                session.signal(Frame::signal(Kind::Heartbeat, 0));
                Ok(())
            }
            Kind::Heartbeat => Ok(()),
        }
    }

    /// Records a request, unless its link or the agent has ended.
    #[inline]
    fn admit(
        self: &Arc<Self>,
        session: &Arc<Session>,
        request: &mut Parsed<'_>,
        now: Moment,
    ) -> Result<Option<Responder>, Malformed> {
        let served = triomphe::Arc::new(Served::new(session.clone(), request, now));
        {
            let mut inbox = session.peer.inbox.lock();
            // Under the lock, since whoever ends either cancels what the inbox holds afterwards.
            if session.has_ended() || self.is_stopped() {
                return Ok(None);
            }
            if !inbox.insert(&served) {
                return Err(Malformed("it repeats a call"));
            }
        }
        self.watch.wake_by(served.deadline(), now);
        Ok(Some(Responder::new(CallContext(served))))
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
        let unpack = |body: &[u8], storages| {
            Ok::<_, Malformed>(Message::unpack(body, storages)?.map_err(Into::into))
        };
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
                    "no room for the message's tensors".to_owned(),
                ))),
            };
            if let Err(error) = body.and_then(|body| then(&hub, &session, body)) {
                hub.end_session(&session, &error.to_string());
            }
        });
        Ok(())
    }
}

/// Decodes a value of the protocol's own.
fn control<T: DeserializeOwned>(body: Body) -> Result<T, Malformed> {
    body.ok()
        .and_then(|message| message.decode().ok())
        .ok_or(Malformed("a control message cannot be read"))
}
