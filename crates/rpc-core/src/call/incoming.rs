//! What is done with each frame that comes in. It runs under the reader's role, and so never waits.

use std::sync::Arc;

use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::arrival::{Body, control, unpack};
use super::context::{Request, Served};
use super::courier::Waybill;
use super::function::{self, Entry};
use super::hub::Hub;
use super::inbox::Inbox;
use super::outgoing::{Answer, Answers};
use super::refs::Receiving;
use super::serve::{Job, Responder};
use super::session::Session;
use crate::clock::Moment;
use crate::error::{CallErrorKind, Failure};
use crate::id::Seat;
use crate::link::Attachments;
use crate::peer::Standing;
use crate::wire::{Bound, Frame, Header, Heading, Kind, Malformed, Parsed};

/// The frames of one look at a link. A run of requests or of replies takes each lock only once.
pub(super) struct Intake<'a> {
    session: &'a Arc<Session>,
    now: Moment,
    /// Held only from one request to the next.
    inbox: Option<MutexGuard<'a, Inbox>>,
    jobs: SmallVec<Job, 16>,
    answers: Answers,
    /// Whether a frame may have given some task or thread work. The answer to `remote` gives none.
    pub(super) stirs: bool,
}

impl<'a> Intake<'a> {
    #[inline]
    pub(super) fn new(session: &'a Arc<Session>, now: Moment) -> Self {
        Self {
            session,
            now,
            inbox: None,
            jobs: SmallVec::new(),
            answers: Answers::new(),
            stirs: false,
        }
    }

    #[inline]
    pub(super) fn take(&mut self, frame: &[u8], attachments: Attachments) -> Result<(), Malformed> {
        let (len, mut frame) = (frame.len(), Parsed::new(frame)?);
        let (session, hub) = (self.session, &self.session.hub);
        if session.meter.is_some() && frame.header.is_message() {
            match &attachments {
                Attachments::Here(storages) => session.count_received(len, storages),
                Attachments::Coming(_) => session.count_received(len, []),
            }
        }
        if frame.header.kind != Kind::Request {
            self.inbox = None;
            return match attachments {
                Attachments::Here(storages)
                    if frame.header.kind == Kind::Reply && !frame.header.has(Header::CARGO) =>
                {
                    let result = unpack(frame.body, storages, Ok(Vec::new()))?
                        .map_err(|kind| kind.ran(true));
                    self.answers.push(Answer::new(frame.header.call, result));
                    if self.answers.len() == Answers::inline_size() {
                        self.finish();
                    }
                    Ok(())
                }
                attachments => {
                    self.stirs = true;
                    // They came first, and this may be a goodbye.
                    self.finish();
                    hub.dispatch(session, &frame, attachments)
                }
            };
        }
        self.stirs = true;
        let Heading {
            target,
            makes,
            name,
            ..
        } = frame.heading;
        let function =
            function::find(name).filter(|found| found.mode.is_some() == target.is_some());
        let Some(mut responder) = self.admit(&mut frame, function)? else {
            return Ok(());
        };
        if function.is_some_and(Entry::is_bound) {
            responder.served().make_steadfast();
        }
        if target.is_some() || makes.is_some() {
            // Reaching a cell can answer other calls.
            self.inbox = None;
        }
        if let Some(cell) = makes.and_then(|key| hub.cell(key, session.peer.seat)) {
            responder.make(cell);
        }
        let cell = target.map(|key| hub.cell(key, session.peer.seat));
        let is_whole =
            !frame.header.has(Header::CARGO) && (target.is_none() || session.convoys.are_none());
        match (function, attachments, cell) {
            (Some(function), Attachments::Here(storages), None) if is_whole => {
                let job = self.job(
                    responder,
                    function,
                    unpack(frame.body, storages, Ok(Vec::new())),
                )?;
                if let Some(job) = job {
                    self.jobs.push(job);
                }
            }
            (Some(function), Attachments::Here(storages), Some(Some(cell))) if is_whole => {
                let job = self.job(
                    responder,
                    function,
                    unpack(frame.body, storages, Ok(Vec::new())),
                )?;
                self.jobs
                    .extend(job.and_then(|job| hub.queue_for(&cell, job)));
            }
            (Some(function), attachments, cell @ (None | Some(Some(_)))) => {
                // They may be older calls on the same object.
                self.finish();
                let place = target
                    .zip(cell.flatten())
                    .map(|(key, cell)| session.join_convoy(key, cell));
                hub.with_body(session, &frame, attachments, move |_, _, arguments| {
                    match (arguments, place) {
                        (Err(kind), _) => responder.fail(kind.not_run()),
                        (Ok(arguments), None) => Job::new(responder, function, arguments).submit(),
                        (Ok(arguments), Some(place)) => {
                            place.fill(Job::new(responder, function, arguments))
                        }
                    }
                    Ok(())
                })?;
            }
            (function, ..) => {
                self.inbox = None;
                if frame.header.has(Header::REFERENCES) {
                    drop(Receiving::begin(session, Waybill::of(&frame.header)));
                }
                let kind = function.map_or(CallErrorKind::UnknownFunction, |_| CallErrorKind::Gone);
                responder.fail(kind.not_run());
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn job(
        &mut self,
        responder: Responder,
        function: &'static Entry,
        arguments: Result<Body, Malformed>,
    ) -> Result<Option<Job>, Malformed> {
        if let Ok(Ok(arguments)) = arguments {
            return Ok(Some(Job::new(responder, function, arguments)));
        }
        // Answering takes this lock.
        self.inbox = None;
        if let Err(kind) = arguments? {
            responder.fail(kind.not_run());
        }
        Ok(None)
    }

    /// Hands the requests to the handler threads, and the replies to their callers.
    #[inline]
    pub(super) fn finish(&mut self) {
        self.inbox = None;
        if !self.jobs.is_empty() {
            self.session.hub.submit(self.jobs.drain(..));
        }
        if !self.answers.is_empty() {
            self.stirs |= (self.session.hub).answer(&self.session.peer, &mut self.answers);
        }
    }

    /// Records a request, unless its link or the agent has ended.
    #[inline(always)]
    fn admit(
        &mut self,
        request: &mut Parsed<'_>,
        function: Option<&'static Entry>,
    ) -> Result<Option<Responder>, Malformed> {
        let session = self.session;
        let track = session.hub.observer.is_on().then(|| {
            // A subscriber runs under none of the locks that a report needs.
            self.inbox = None;
            session.track_request(function, &mut request.heading)
        });
        let inbox = self.inbox.get_or_insert_with(|| session.peer.inbox.lock());
        // Under the lock, since whoever ends either cancels what the inbox holds afterwards.
        if session.has_ended() || session.hub.is_stopped() {
            return Ok(None);
        }
        let name = function.map_or("", |function| function.name);
        let call = inbox.insert(session, Request::new(request, name, self.now));
        let call = call.ok_or(Malformed("it repeats a call"))?;
        session.hub.watch.wake_by(call.0.deadline(), self.now);
        Ok(Some(Responder::new(call, track)))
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
        let steer = |change: fn(&Served)| {
            let call = session.peer.inbox.lock().get(id);
            call.inspect(|call| change(&call.0));
            Ok(())
        };
        match frame.header.kind {
            Kind::Request => unreachable!("the intake takes requests"),
            Kind::Reply => {
                self.with_body(session, frame, attachments, move |hub, session, result| {
                    let answer = Answer::new(id, result.map_err(|kind| kind.ran(true)));
                    hub.answer(&session.peer, &mut Answers::from([answer]));
                    Ok(())
                })
            }
            Kind::Failure => {
                // A call can be refused before its parcels have left.
                session.withdraw_parcels(Waybill::new(Bound::Out, id), CallErrorKind::Cancelled);
                self.with_body(session, frame, attachments, move |hub, session, failure| {
                    let failure: Failure = match failure {
                        Err(kind) => kind.ran(true),
                        failure => control(failure)?,
                    };
                    hub.answer(
                        &session.peer,
                        &mut Answers::from([Answer::new(id, Err(failure))]),
                    );
                    Ok(())
                })
            }
            Kind::Census => self.with_body(session, frame, attachments, |hub, session, note| {
                // Nobody listens only once the agent has stopped.
                let _ = hub.notes.send((session.peer.seat, control(note)?));
                Ok(())
            }),
            Kind::Goodbye => {
                self.with_body(session, frame, attachments, |hub, session, verdict| {
                    let verdict: Option<Vec<Seat>> = control(verdict)?;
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
            Kind::Letter => self.with_body(session, frame, attachments, |hub, session, letter| {
                hub.read_letter(session, control(letter)?);
                Ok(())
            }),
            Kind::Read => {
                self.letter_was_read(session.peer.seat, id);
                Ok(())
            }
            Kind::Taken => session.take_receipt(id),
            Kind::Note => session.take_note(frame.heading.name, frame.body),
            Kind::Cancel => {
                session.withdraw_parcels(Waybill::new(Bound::Back, id), CallErrorKind::Cancelled);
                steer(|served| match served.is_steadfast() {
                    true => served.detach(),
                    false => served.cancel(),
                })
            }
            Kind::Detach => steer(|served| served.detach()),
            Kind::Ping => {
                session.signal(Frame::signal(Kind::Heartbeat, 0));
                Ok(())
            }
            Kind::Heartbeat => Ok(()),
        }
    }
}
