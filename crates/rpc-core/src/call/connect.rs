//! Opening and ending sessions, and deciding what a link's end says about its peer.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::hub::{Hub, Peer, PeerState};
use super::session::Session;
use super::slot::Slot;
use crate::error::CallErrorKind;
use crate::id::{Seat, WorkerKey};
use crate::link::{DialError, Endpoint, Ends, Offer, Verdict, Visitor};
use crate::peer::{Note, Standing};
use crate::wire::{Frame, Kind};

/// How long the calls on a broken link wait to learn whether their peer is dead.
const DOUBT: Duration = Duration::from_millis(500);
/// The side that was dialled waits this long before it dials back: the other is likely to be quicker,
/// and may be the only one that can get through.
const HEAD_START: Duration = Duration::from_millis(300);
/// One attempt at a link, up to its offer. It is the heartbeat limit that ends the attempts.
const ATTEMPT: Duration = Duration::from_secs(5);
pub(super) const NO_ANSWER: &str = "it does not answer";
const PAUSES: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(5)..=Duration::from_millis(200);

pub(super) fn fail_all(
    slots: impl IntoIterator<Item = Slot>,
    kind: &CallErrorKind,
    may_have_run: bool,
) {
    slots
        .into_iter()
        .for_each(|slot| slot.fill(Err(kind.clone().ran(may_have_run))));
}

impl Hub {
    pub(super) fn link_to_self(self: &Arc<Self>) {
        self.install(
            self.at(self.own_seat),
            &Offer::default(),
            Endpoint::loopback(),
            true,
        );
    }

    /// Starts dialling, unless there is a link or no use for one.
    pub(super) fn want_link(self: &Arc<Self>, peer: &Arc<Peer>, state: &mut PeerState) {
        self.want_link_after(peer, state, Duration::ZERO);
    }

    fn want_link_after(self: &Arc<Self>, peer: &Arc<Peer>, state: &mut PeerState, delay: Duration) {
        if state.session.is_none()
            && state.refusal().is_none()
            && !std::mem::replace(&mut state.dialling, true)
        {
            self.runtime
                .spawn(self.clone().keep_dialling(peer.clone(), delay));
        }
    }

    /// The name of the link to `worker`, which from now on is dialled until it answers or is dead.
    pub(crate) fn keep_linked(self: &Arc<Self>, worker: Seat) -> Option<u64> {
        let peer = self.peer(WorkerKey::Seat(worker))?;
        let mut state = peer.state.lock();
        state.insists = true;
        self.want_link(peer, &mut state);
        state.session.as_ref().map(|session| session.name)
    }

    pub(crate) fn send_note(&self, worker: Seat, note: Note) {
        if let Some(session) = self.at(worker).session() {
            session.signal(Frame::control(Kind::Census, 0, &note));
        }
    }

    async fn keep_dialling(self: Arc<Self>, peer: Arc<Peer>, mut pause: Duration) {
        let began = tokio::time::Instant::now();
        loop {
            if !pause.is_zero() {
                sleep(pause).await;
            }
            pause = (2 * pause).clamp(*PAUSES.start(), *PAUSES.end());
            let offer = {
                let mut state = peer.state.lock();
                if state.session.is_some() || state.refusal().is_some() {
                    state.dialling = false;
                    return;
                }
                Offer::new(state.last_link)
            };
            let outcome = tokio::select! {
                biased;
                outcome = self.endpoint.dial(peer.seat, offer, &peer.turn) => outcome,
                () = self.end_of_attempt(&peer) => Err(DialError::Interrupted(NO_ANSWER.to_owned())),
            };
            match outcome {
                Ok(((ends, _turn), offer)) => self.install(&peer, &offer, ends, true),
                Err(DialError::Crossed) => {}
                Err(DialError::Interrupted(reason)) => peer.state.lock().trouble = reason,
                Err(DialError::Shunned) => {
                    peer.state.lock().shuns = true;
                    self.part_with(
                        &peer,
                        Standing::Dead("it has declared this worker dead".to_owned()),
                    );
                }
                // Its own dial may have got through meanwhile.
                Err(_) if peer.session().is_some() => {}
                // A new neighbour dials too, and may be the only one that can get through.
                Err(DialError::Absent(_))
                    if self.is_elastic()
                        && !self.was_ever_linked(peer.seat)
                        && began.elapsed() < 2 * HEAD_START => {}
                Err(DialError::Absent(reason)) => {
                    self.part_with(
                        &peer,
                        Standing::Dead(format!("it no longer listens ({reason})")),
                    );
                }
                Err(DialError::Unusable(reason)) if self.give_up(&peer, &reason) => return,
                Err(DialError::Unusable(_)) => {}
            }
        }
    }

    /// An offer that has been made is not taken back, and holds the turn until its answer comes. A slow peer
    /// would still accept it, and lose the calls that it then sent on that link.
    async fn end_of_attempt(&self, peer: &Peer) {
        let is_gone = || peer.state.lock().refusal().is_some();
        sleep(ATTEMPT).await;
        while peer.turn.try_lock().is_err() && timeout(ATTEMPT, self.until(is_gone)).await.is_err()
        {
        }
    }

    /// Fails the calls that wait for a link. True if the dialling should stop too.
    fn give_up(&self, peer: &Peer, reason: &str) -> bool {
        let mut state = peer.state.lock();
        state.trouble = reason.to_owned();
        state.failed_dials += 1;
        state.dialling = state.insists;
        let (stop, queued) = (!state.dialling, state.outbox.clear_queues());
        drop(state);
        fail_all(
            queued.into_iter().map(|(slot, _)| slot),
            &CallErrorKind::Unreachable(reason.to_owned()),
            false,
        );
        peer.changed.notify_waiters();
        stop
    }

    /// Answers the members that dial this worker.
    pub(crate) async fn receive_visitors(
        self: Arc<Self>,
        mut visitors: mpsc::UnboundedReceiver<Visitor>,
    ) {
        while let Some(visitor) = visitors.recv().await {
            tokio::spawn(timeout(ATTEMPT, self.clone().receive(visitor)));
        }
    }

    async fn receive(self: Arc<Self>, visitor: Visitor) {
        if visitor.is_onlooker() {
            return self.answer_onlooker(visitor).await;
        }
        // In an elastic group, a worker of this process can dial before the store has told of it.
        self.until(|| visitor.peer.index() < self.seats()).await;
        let (peer, offer) = (self.at(visitor.peer), visitor.offer.clone());
        // If both are offering, the lower id's offer stands. That side never waits, so neither hangs.
        let turn = match self.own_seat < visitor.peer && !offer.lane {
            true => peer.turn.try_lock().ok(),
            false => Some(peer.turn.lock().await),
        };
        let (session, standing) = {
            let state = peer.state.lock();
            (state.session.clone(), state.refusal())
        };
        if offer.lane {
            let session = session.filter(|session| session.name == offer.link);
            return session
                .zip(visitor.into_lane())
                .map_or((), |(session, lane)| session.link.add_lane(lane));
        }
        let verdict = match standing {
            Some(CallErrorKind::ShutDown) => return,
            Some(_) => Verdict::Shunned,
            None if turn.is_none()
                || session.is_some_and(|session| session.name != offer.replaces) =>
            {
                Verdict::Crossed
            }
            None => Verdict::Accepted,
        };
        match visitor.answer(&self.endpoint, verdict).await {
            Ok(Some(ends)) => self.install(peer, &offer, ends, false),
            Ok(None) => {}
            Err(error) => {
                tracing::info!(peer = peer.info.name(), %error, "could not accept a link")
            }
        }
    }

    /// Puts a new link to use, in place of any earlier one.
    fn install(self: &Arc<Self>, peer: &Arc<Peer>, offer: &Offer, ends: Ends, dialled: bool) {
        if let Some(old) = peer.session() {
            self.end_session(&old, "the peer dialled again");
        }
        let transport = ends.link.transport();
        for (better, reason) in self.endpoint.fallbacks(offer) {
            tracing::info!(
                peer = peer.info.name(),
                reason,
                "using {transport}, not {better}"
            );
        }
        let session = Arc::new(Session::new(
            offer,
            self.clone(),
            peer.clone(),
            ends,
            dialled,
        ));
        let mut state = peer.state.lock();
        if state.refusal().is_some() {
            return session.link.close();
        }
        (state.session, state.last_link) = (Some(session.clone()), offer.link);
        peer.heard.store(true, SeqCst);
        let accounts = state.outbox.link_up();
        drop(state);
        self.end_doubt(peer);
        self.note_link(&session);
        accounts
            .into_iter()
            .for_each(|account| self.drain(peer, account));
        self.rest(&session);
        self.announce_change(peer);
    }

    /// The one place where a session ends.
    pub(super) fn end_session(self: &Arc<Self>, session: &Arc<Session>, reason: &str) {
        let peer = &session.peer;
        let mut state = peer.state.lock();
        // Under the lock, so that a session is the peer's for exactly as long as it has not ended.
        if session.ended.swap(true, SeqCst) {
            return;
        }
        state.session = None;
        reason.clone_into(&mut state.trouble);
        state.outbox.link_down();
        let refusal = state.refusal();
        let delay = if session.dialled {
            *PAUSES.start()
        } else {
            HEAD_START
        };
        self.want_link_after(peer, &mut state, delay);
        drop(state);

        session.link.close();
        session.courier.close();
        self.note_link(session);
        self.cancel_served(peer, |served| {
            served.session.has_ended() && !served.is_detached()
        });
        if refusal.is_some() {
            self.end_doubt(peer);
        } else {
            tracing::info!(parent: &self.observer.span, peer = peer.info.name(), reason, "a link broke");
            let (hub, peer) = (self.clone(), peer.clone());
            self.runtime.spawn(async move {
                sleep(DOUBT).await;
                hub.end_doubt(&peer);
            });
        }
        self.announce_change(peer);
    }

    /// Fails the calls that were on a broken link, with what is known of the peer by now.
    fn end_doubt(&self, peer: &Peer) {
        let mut state = peer.state.lock();
        let kind = state
            .refusal()
            .unwrap_or_else(|| CallErrorKind::LinkBroken(state.trouble.clone()));
        let slots = state.outbox.end_doubt();
        drop(state);
        fail_all(slots, &kind, true);
    }

    pub(crate) fn was_ever_linked(&self, worker: Seat) -> bool {
        self.at(worker).state.lock().last_link != 0
    }

    pub(crate) fn is_shunned_by(&self, worker: Seat) -> bool {
        self.at(worker).state.lock().shuns
    }

    /// For a death from before this worker joined, which deserves no warning.
    pub(crate) fn note_earlier_death(self: &Arc<Self>, worker: Seat, reason: String) {
        let (peer, standing) = (self.at(worker), Standing::Dead(reason));
        peer.state.lock().standing = standing.clone();
        self.mourn(worker);
        self.part_with(peer, standing);
    }

    pub(crate) fn note_leaving(&self, worker: Seat) {
        self.at(worker).state.lock().leaving = worker != self.own_seat;
    }

    /// For what the roster says of a worker, which may be this one.
    pub(crate) fn note_gone(self: &Arc<Self>, worker: Seat, standing: Standing) {
        match (&standing, worker == self.own_seat) {
            (Standing::Dead(reason), true) => {
                tracing::error!(
                    reason,
                    "the group has declared this worker dead, so it stops"
                );
                self.stop(None);
            }
            (_, true) => {}
            // Its last replies may still be on the link, and its goodbye follows them.
            (Standing::Finished, false) if self.at(worker).session().is_some() => {
                self.note_leaving(worker)
            }
            (_, false) => self.part_with(self.at(worker), standing),
        }
    }

    /// Records that a peer is gone for good, and fails all calls to it.
    pub(super) fn part_with(self: &Arc<Self>, peer: &Arc<Peer>, standing: Standing) {
        let mut state = peer.state.lock();
        if state.standing == Standing::Present {
            if let Standing::Dead(reason) = &standing {
                tracing::warn!(parent: &self.observer.span, peer = peer.info.name(), reason, "a worker is dead");
            }
            state.standing = standing;
            self.mourn(peer.seat);
        }
        drop(state);
        self.tell_of_departure(peer);
        self.refuse_calls(peer);
        if let Some(session) = peer.session() {
            self.end_session(&session, "the peer is gone");
        }
    }

    /// Fails every call to a peer that now has a refusal.
    pub(super) fn refuse_calls(&self, peer: &Peer) {
        let mut state = peer.state.lock();
        let kind = state.refusal().expect("the peer or this agent is gone");
        state.outbox.link_down();
        let queued = state.outbox.clear_queues();
        drop(state);
        self.end_doubt(peer);
        fail_all(queued.into_iter().map(|(slot, _)| slot), &kind, false);
        self.announce_change(peer);
    }

    fn announce_change(&self, peer: &Peer) {
        peer.changed.notify_waiters();
        self.changed.notify_waiters();
    }
}
