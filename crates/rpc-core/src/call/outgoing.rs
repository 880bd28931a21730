//! The caller's side of a call: from its request to the outcome in its slot.

use std::borrow::Cow;
use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::context::Served;
use super::courier::Waybill;
use super::function::Outcome;
use super::hub::{Hub, Peer, PeerState};
use super::refs::Hold;
use super::request::Options;
use super::session::Session;
use super::slot::Slot;
use crate::clock::Moment;
use crate::device::DeviceMap;
use crate::error::{CallError, CallErrorKind};
use crate::id::{Seat, ValueKey, WorkerKey};
use crate::link::{Pace, Ticket};
use crate::observe::Track;
use crate::observe::record::Step;
use crate::peer::{Abandoned, Account, Admission, Departure, NewCall, Outbox, Sketch};
use crate::wire::{Bound, Frame, Header, Heading, Kind, Parcel, Terms};

/// A stream of calls is sent in batches of a quarter of those in flight, within these bounds, so that
/// both workers stay busy. The sender reads the link after each, which also keeps its lease good.
const BATCH: std::ops::RangeInclusive<usize> = 16..=256;

/// Calls that outlive their parents may follow one another for ever, so their depths go round.
const DEPTHS_OF_ORPHANS: u16 = 256;

const LONG_TIMEOUT: Duration = Duration::from_secs(10);
const LINKED: &str = "calls leave only over a link";

/// What a caller does when the queue for credit is full.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum WhenFull {
    #[default]
    Fail,
    Wait,
}

/// What a call has to do with values behind references, and how it is sent.
#[derive(Clone, Copy, Default)]
pub(super) struct Aim<'a> {
    /// The value that it is a method of.
    pub(super) target: Option<&'a Arc<Hold>>,
    /// The name under which its result stays with the callee.
    pub(super) makes: Option<ValueKey>,
    pub(super) when_full: WhenFull,
}

/// What has come for a call.
pub(super) struct Answer {
    id: u64,
    outcome: Outcome,
    /// Its waiter, once that has been looked up.
    slot: Option<Slot>,
}

pub(super) type Answers = SmallVec<Answer, 16>;

impl Answer {
    #[inline]
    pub(super) fn new(id: u64, outcome: Outcome) -> Self {
        let slot = None;
        Self { id, outcome, slot }
    }
}

impl Hub {
    #[inline]
    pub(super) fn callee(&self, to: WorkerKey<'_>) -> Result<&Arc<Peer>, CallErrorKind> {
        let peer = self.peer(to).ok_or(CallErrorKind::UnknownWorker)?;
        if self.is_inherited() {
            Err(CallErrorKind::Forked)
        } else {
            Ok(peer)
        }
    }

    /// Sends or queues a call. After an error it has not run. Yields its callee and number.
    #[inline]
    pub(super) fn start_call(
        self: &Arc<Self>,
        to: WorkerKey<'_>,
        (function, mut arguments): (&Cow<'static, str>, Outcome),
        options: &mut Options,
        parent: Option<&Served>,
        aim: Aim<'_>,
        mut slot: Slot,
    ) -> Result<(Seat, u64), CallErrorKind> {
        let mut track = None;
        if self.observer.is_on() {
            track = self.track_call(to, (function, &mut arguments), options, parent);
            slot = slot.tracked(track.clone());
        }
        let started = self.admit_call(to, (function, arguments), options, parent, aim, slot);
        if let (Some(track), Err(kind)) = (track, &started) {
            track.end(Moment::now(), Err(kind));
        }
        started
    }

    #[inline(always)]
    fn admit_call(
        self: &Arc<Self>,
        to: WorkerKey<'_>,
        (function, arguments): (&Cow<'static, str>, Outcome),
        options: &mut Options,
        parent: Option<&Served>,
        aim: Aim<'_>,
        slot: Slot,
    ) -> Result<(Seat, u64), CallErrorKind> {
        let peer = self.callee(to)?;
        // In a run of calls the clock is a twentieth of their cost, and a long default needs no precision.
        let rough = options.timeout.is_none()
            && parent.is_none()
            && self.settings.call_timeout >= LONG_TIMEOUT;
        let now = if rough && self.leases.are_open() {
            Moment::about_now()
        } else {
            Moment::now()
        };
        let mut header = Header::new(Kind::Request, 0);
        header.depth = options.depth % DEPTHS_OF_ORPHANS;
        let mut inherited = Moment::NEVER;
        let runs_on = options.detached || aim.makes.is_some();
        if let Some(parent) = parent {
            if runs_on || parent.is_steadfast() {
                header.depth = parent.depth.wrapping_add(1) % DEPTHS_OF_ORPHANS;
            } else {
                let limit = u16::MAX.into();
                header.depth =
                    (parent.depth.checked_add(1)).ok_or(CallErrorKind::TooDeep { limit })?;
                (options.metadata).inherit_turns(&parent.metadata, parent.turn());
            }
            if !options.outlasts {
                inherited = parent.deadline();
            }
            options.metadata.inherit(&parent.metadata);
        }
        if options.is_apart {
            header.depth = DEPTHS_OF_ORPHANS;
        }
        header.set(Header::DETACHED, runs_on);
        let deadline = match options.timeout {
            _ if options.detached => Moment::NEVER,
            Some(timeout) => inherited.min(now + timeout),
            None if inherited == Moment::NEVER => now + self.settings.call_timeout,
            None => inherited,
        };
        if deadline <= now {
            return Err(CallErrorKind::TimedOut);
        }
        let arguments = arguments.map_err(|failure| failure.0.kind)?;
        let target = aim.target.map(|hold| hold.key);
        let heading = Heading {
            target,
            makes: aim.makes,
            name: function.as_bytes(),
            label: options.label.as_deref(),
            metadata: std::mem::take(&mut options.metadata),
        };
        let terms = Terms {
            limit: peer.max_message_size,
            group: self.refs.group,
            map: match heading.metadata.device_map() {
                Some(map) => self.checked(map, peer)?,
                None if peer.assignment.is_misfit => self.checked(&peer.assignment.to, peer)?,
                None => &peer.assignment.to,
            },
        };
        let mut frame = Frame::pack(header, &heading, arguments, terms)?;
        if let Some(hold) = aim.target {
            frame.target = Some(hold.clone());
        }
        let bytes = frame.bytes.len() + frame.attached();
        let account = Account::new(header.depth, bytes);
        let label = options.label.take();
        let sketch = Sketch {
            function: label.map_or_else(|| function.clone(), |label| label.into_string().into()),
            since: now,
            parent: parent
                .filter(|parent| Arc::ptr_eq(&parent.session.hub, self))
                .and_then(|parent| Some((parent.session.peer.seat, NonZero::new(parent.id)?))),
        };

        let mut state = peer.state.lock();
        let waits =
            |outbox: &Outbox<_, _, _>| !outbox.would_depart(account) || outbox.has_convoy(target);
        if !frame.is_alone() && waits(&state.outbox) {
            drop(state);
            frame.snapshot_foreign()?;
            (frame.parcels.iter_mut()).try_for_each(Parcel::snapshot_foreign)?;
            state = peer.state.lock();
        }
        let too_late = (state.leaving && parent.is_none() && options.depth == 0)
            .then_some(CallErrorKind::PeerLeft);
        if let Some(refusal) = state.refusal().or(too_late) {
            drop(state);
            return Err(refusal);
        }
        let has_socket = |session: &Arc<Session>| session.link.socket().is_some();
        if options.lends && state.session.as_ref().is_some_and(has_socket) {
            frame.lend();
        }
        let others = state.outbox.len();
        let call = NewCall {
            at_once: frame.is_alone(),
            frame,
            waiter: slot,
            account,
            bytes,
            deadline,
            target,
            sketch,
        };
        let is_patient = aim.when_full == WhenFull::Wait || options.is_bound;
        let id = match state.outbox.submit(call, is_patient) {
            Ok(Admission::Departs(departure)) => {
                let id = departure.id;
                self.depart_in_stream(state, departure, (others, options.is_bound), now);
                id
            }
            Ok(Admission::Queued(id, account)) => {
                state.track(id).inspect(|track| track.note(Step::Queued));
                if options.is_bound && state.outbox.overflows(id) {
                    Self::note_overflow(peer.seat, id);
                }
                self.want_link(peer, &mut state);
                drop(state);
                if target.is_some() {
                    self.drain(peer, account);
                }
                id
            }
            Err(refused) => {
                drop((state, refused));
                return Err(self.overloaded());
            }
        };
        self.watch.wake_by(deadline, now);
        Ok((peer.seat, id))
    }

    /// A call's map, if both workers use all of its devices.
    #[cold]
    fn checked<'a>(&self, map: &'a DeviceMap, peer: &Peer) -> Result<&'a DeviceMap, CallErrorKind> {
        let mut ends = map.iter().flat_map(|(a, b)| [(self.own(), a), (peer, b)]);
        match ends.find(|(worker, device)| !worker.assignment.has(*device)) {
            None => Ok(map),
            Some((worker, device)) => Err(CallErrorKind::Device(format!(
                "the call's device map has {device}, which {:?} does not use; list it there with \
                 AgentBuilder::devices",
                worker.info.name()
            ))),
        }
    }

    #[cold]
    fn overloaded(&self) -> CallErrorKind {
        CallErrorKind::Overloaded(format!(
            "{} bytes of calls already wait for that worker (TENSOR_RPC_CALL_QUEUE); await ready() before calling",
            self.settings.call_queue
        ))
    }

    /// Sends a call that has `others` in flight beside it.
    #[inline(always)]
    fn depart_in_stream(
        self: &Arc<Self>,
        state: MutexGuard<'_, PeerState>,
        departure: Departure<Frame>,
        (others, prompt): (usize, bool),
        now: Moment,
    ) {
        let pace = match others {
            0 => Pace::Alone,
            2.. if !prompt && self.leases.ask(now, others) => Pace::Batched,
            _ => Pace::Crowded,
        };
        let (id, session) = (departure.id, state.session.as_ref().expect(LINKED));
        let batch = (others / 4)
            .next_power_of_two()
            .clamp(*BATCH.start(), *BATCH.end());
        // Takes the link from the I/O thread, which would otherwise be woken for every reply.
        let polls =
            pace == Pace::Batched && (id & (batch as u64 - 1) == 0 || !session.handoff.is_awake());
        let polled = polls.then(|| session.clone());
        if departure.frame.is_alone() {
            // This is quick and cannot fail, so it is done under the lock, as the outbox has been told.
            let ticket = self.send(session, stamped(departure, now), pace);
            debug_assert!(matches!(ticket, Ok(None)), "only attachments need more");
            drop(state);
        } else {
            let session = session.clone();
            drop(state);
            if let Some(account) = self.depart(&session, departure, pace, now) {
                self.drain(&session.peer, account);
            }
        }
        if let Some(session) = polled {
            self.poll(&session, Moment::now());
            self.leave(&session);
        }
    }

    /// Yields the call's account if it failed here, since its credit is then free again.
    #[inline]
    fn depart(
        &self,
        session: &Arc<Session>,
        departure: Departure<Frame>,
        pace: Pace,
        now: Moment,
    ) -> Option<Account> {
        let id = departure.id;
        let ticket = match self.send(session, stamped(departure, now), pace) {
            Ok(ticket) => ticket,
            Err(error) => {
                let (waiter, account, _) = session.peer.state.lock().outbox.answer(id)?;
                if let Some(slot) = waiter {
                    slot.fill(Err(CallErrorKind::from(error).not_run()));
                }
                return Some(account);
            }
        };
        // Only now, or the peer would get these before the call and ignore them.
        let meanwhile = session.peer.state.lock().outbox.sent(id, ticket);
        if meanwhile.abandoned {
            cancel(session, id, ticket);
        } else if meanwhile.detached {
            session.signal(Frame::signal(Kind::Detach, id));
        }
        None
    }

    /// Sends the queued calls of `account` for which there is credit.
    pub(super) fn drain(&self, peer: &Peer, account: Account) {
        loop {
            let mut state = peer.state.lock();
            let Some(departure) = state.outbox.next_departure(account) else {
                if std::mem::take(&mut state.wants_credit) {
                    peer.changed.notify_waiters();
                }
                return;
            };
            (state.track(departure.id)).inspect(|track| track.note(Step::Sent));
            let session = state.linked();
            drop(state);
            self.depart(&session, departure, Pace::Crowded, Moment::now());
        }
    }

    /// Ends calls with the peer's answers, and leaves `answers` empty. The lock is taken once for all.
    /// True if a caller waits for any of them.
    #[inline]
    pub(super) fn answer(&self, peer: &Peer, answers: &mut Answers) -> bool {
        let (mut state, mut to_drain) = (peer.state.lock(), SmallVec::<_, 2>::new());
        for Answer { id, outcome, slot } in answers.iter_mut() {
            let Some((waiter, account, deadline)) = state.outbox.answer(*id) else {
                continue;
            };
            *slot = waiter;
            if (state.wants_credit || !state.outbox.would_depart(account))
                && !to_drain.contains(&account)
            {
                to_drain.push(account);
            }
            // The handler's side often notices the deadline first, and fails in its own way.
            if let Err(failure) = outcome
                && deadline <= Moment::now()
            {
                failure.0.kind = CallErrorKind::TimedOut;
            }
        }
        drop(state);
        let mut is_awaited = false;
        for Answer { outcome, slot, .. } in answers.drain(..) {
            if let Some(slot) = slot {
                is_awaited |= slot.is_awaited();
                slot.fill(outcome);
            }
        }
        to_drain
            .into_iter()
            .for_each(|account| self.drain(peer, account));
        is_awaited
    }

    /// Ends a call for `reason` without waiting for its answer, and cancels its handler.
    pub(super) fn abandon(&self, peer: &Peer, id: u64, reason: CallErrorKind) {
        let mut state = peer.state.lock();
        let Some((slot, stage)) = state.outbox.abandon(id) else {
            return;
        };
        let session = state.session.clone();
        drop(state);
        let may_have_run = match (stage, session) {
            (Abandoned::Queued(_frame), _) => {
                // Calls in other accounts may have waited only for this one.
                self.drain(peer, Account::new(0, 0));
                false
            }
            (Abandoned::Sent(ticket), Some(session)) => !cancel(&session, id, ticket),
            _ => true,
        };
        slot.fill(Err(reason.ran(may_have_run)));
    }

    pub(super) fn detach(&self, peer: &Peer, id: u64) {
        let mut state = peer.state.lock();
        state.track(id).inspect(|track| track.detach());
        if state.outbox.detach(id) {
            let session = state.linked();
            drop(state);
            session.signal(Frame::signal(Kind::Detach, id));
        }
    }

    /// The error of a call that never left.
    #[cold]
    pub(crate) fn error(
        &self,
        to: WorkerKey<'_>,
        function: &str,
        kind: CallErrorKind,
    ) -> CallError {
        let name = self
            .worker(to)
            .map_or(to, |worker| WorkerKey::Name(worker.name()));
        kind.not_run().of_call(name, function)
    }
}

impl PeerState {
    fn track(&self, call: u64) -> Option<&Track> {
        match self.outbox.waiter(call)? {
            Slot::Tracked(tracked) => Some(&tracked.1),
            _ => None,
        }
    }

    /// The session, for when the outbox has just shown that there is one.
    #[inline]
    fn linked(&self) -> Arc<Session> {
        self.session.clone().expect(LINKED)
    }
}

/// True if the call was stopped before its handler could start.
fn cancel(session: &Session, id: u64, ticket: Option<Ticket>) -> bool {
    let withdrawn = ticket.is_some_and(|ticket| session.link.withdraw(ticket));
    let waybill = Waybill::new(Bound::Out, id);
    let withdrawn = session.withdraw_parcels(waybill, CallErrorKind::Cancelled) || withdrawn;
    session.signal(Frame::signal(Kind::Cancel, id));
    withdrawn
}

#[inline]
fn stamped(
    Departure {
        id,
        mut frame,
        deadline,
    }: Departure<Frame>,
    now: Moment,
) -> Frame {
    let never = deadline == Moment::NEVER;
    frame.stamp(
        id,
        if never {
            u64::MAX
        } else {
            deadline.0.saturating_sub(now.0)
        },
    );
    frame
}
