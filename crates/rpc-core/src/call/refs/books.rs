//! Drives the ledger: pins what is sent, adopts what arrives, and carries its letters.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::{Books, Cell, Hold};
use crate::call::Hub;
use crate::call::courier::Waybill;
use crate::call::session::Session;
use crate::error::CallErrorKind;
use crate::id::{Seat, ValueKey};
use crate::peer::{Letter, ReferenceCounts, Standing};
use crate::wire::{Frame, Header, Kind, Message, Reference};

/// A dead worker's references count for this much longer. If it had just passed one on, the receiver's
/// letter then reaches the owner in time.
const MOURNING: Duration = Duration::from_millis(500);
/// How long a shutdown waits for destructors, which may need a lock that its caller holds.
const LAST_RITES: Duration = Duration::from_secs(5);

impl Hub {
    #[inline]
    pub(super) fn with_ledger<T>(self: &Arc<Self>, act: impl FnOnce(&mut Books) -> T) -> T {
        let mut ledger = self.refs.ledger.lock();
        let result = act(&mut ledger);
        let (has_mail, effects) = (ledger.has_mail(), ledger.take_effects());
        drop(ledger);
        // While leases are open the I/O thread ticks anyway, and it looks again after it closes them.
        if has_mail && !self.refs.has_mail.swap(true, SeqCst) && !self.leases.are_open() {
            self.watch.tower.wake();
        }
        let Some(effects) = effects else {
            return result;
        };
        for (cell, why) in effects.failed {
            match why {
                // Its handler may well go on, but its time is up for every reader.
                Ok(why) if why.is_untimely() => cell.finish(Err(why)),
                Ok(why) => cell.fail_if_awaited(|| why),
                Err(creator) => cell.fail_if_awaited(|| self.orphaned(creator)),
            }
        }
        effects.freed.iter().for_each(Cell::abandon);
        for worker in effects.to_watch {
            self.keep_linked(worker);
        }
        result
    }

    fn orphaned(&self, creator: Seat) -> CallErrorKind {
        let name = self.at(creator).info.name();
        let why = format!("{name:?}, which asked for it, is gone, and its call never came");
        CallErrorKind::LinkBroken(why).in_making("", self.info().name())
    }

    /// A value of this worker's, unless it is gone. `from` is the worker that speaks of it.
    #[inline]
    pub(in crate::call) fn cell(self: &Arc<Self>, key: ValueKey, from: Seat) -> Option<Arc<Cell>> {
        self.with_ledger(|ledger| ledger.value(key, from))
    }

    /// How many values this worker owns.
    pub(crate) fn owned_values(&self) -> usize {
        if self.is_inherited() {
            0
        } else {
            self.refs.ledger.lock().len()
        }
    }

    pub(crate) fn reference_counts(&self) -> ReferenceCounts {
        match self.is_inherited() {
            true => ReferenceCounts::default(),
            false => self.refs.ledger.lock().counts(),
        }
    }

    /// Tells the owner that the call which was to make a value has failed.
    pub(in crate::call) fn give_up_making(self: &Arc<Self>, hold: &Hold, why: CallErrorKind) {
        if !self.is_inherited() {
            self.with_ledger(|ledger| ledger.give_up(hold.owner, hold.key, why));
        }
    }

    /// For the I/O thread, each tick.
    pub(in crate::call) fn send_letters(self: &Arc<Self>) {
        if !self.refs.has_mail.swap(false, SeqCst) {
            return;
        }
        let next = || self.refs.ledger.lock().next_letter();
        while let Some((to, letter)) = next() {
            self.keep_linked(to);
            if let Some(session) = self.at(to).session() {
                session.tell(Header::new(Kind::Letter, 0), &*letter);
            }
        }
    }

    pub(in crate::call) fn read_letter(
        self: &Arc<Self>,
        session: &Session,
        letter: Letter<CallErrorKind>,
    ) {
        let (from, number) = (session.peer.seat, letter.number);
        self.with_ledger(|ledger| ledger.read(from, letter));
        session.signal(Frame::signal(Kind::Read, number));
    }

    pub(in crate::call) fn letter_was_read(self: &Arc<Self>, by: Seat, number: u64) {
        self.with_ledger(|ledger| ledger.acknowledged(by, number));
    }

    /// Call it after a session has been put to use, or has ended.
    pub(in crate::call) fn note_link(self: &Arc<Self>, session: &Session) {
        let peer = session.peer.seat;
        self.with_ledger(|ledger| match session.has_ended() {
            true => ledger.link_down(peer, session.name),
            false => ledger.link_up(peer),
        });
    }

    pub(in crate::call) fn mourn(self: &Arc<Self>, worker: Seat) {
        let hub = self.clone();
        self.runtime.spawn(async move {
            tokio::time::sleep(MOURNING).await;
            hub.with_ledger(|ledger| ledger.bury(worker));
        });
    }

    /// Whether no letter to a live worker is on its way. One that were could make this worker dial
    /// another that has just finished, and take it for dead.
    pub(in crate::call) fn has_no_letters(&self) -> bool {
        let writing_to = self.refs.ledger.lock().correspondents();
        (writing_to.into_iter()).all(|worker| self.standing(worker) != Standing::Present)
    }

    pub(in crate::call) fn shrink_ledger(&self) {
        self.refs.ledger.lock().shrink();
    }

    /// Lets go of every value and pin, in a hub that has stopped. That also ends cycles.
    pub(in crate::call) fn close_books(self: &Arc<Self>) {
        self.with_ledger(Books::close);
    }

    /// Waits for the destructors of those values.
    pub(in crate::call) async fn await_destructors(&self) {
        let reaper = self.refs.reaper.clone();
        if reaper.close(Duration::ZERO) {
            // It fails only if the runtime is stopping.
            let _ = tokio::task::spawn_blocking(move || reaper.close(LAST_RITES)).await;
        }
    }
}

impl Session {
    /// Pins the references of a message. False if the link has ended, and so it must not be sent.
    pub(in crate::call) fn pin(&self, waybill: Waybill, references: Vec<Reference>) -> bool {
        let mut references = Some(references);
        self.hub.with_ledger(|ledger| {
            // Under the lock, since whoever ends the session recalls its hand-overs afterwards.
            if let Some(references) = references.take_if(|_| !self.has_ended()) {
                ledger.pin(self.peer.seat, self.name, waybill.0, references);
            }
        });
        references.is_none()
    }

    /// For a message that did not leave after all.
    pub(in crate::call) fn unpin(&self, waybill: Waybill) {
        (self.hub).with_ledger(|ledger| ledger.unpin(self.peer.seat, waybill.0));
    }
}

/// A message with references that is coming in. Once this is dropped, its sender can be released.
pub(in crate::call) struct Receiving(Arc<Session>, Waybill);

impl Receiving {
    /// `None` if the link has ended. The message may then have been recalled, and must be ignored.
    pub(in crate::call) fn begin(session: &Arc<Session>, waybill: Waybill) -> Option<Self> {
        session.hub.with_ledger(|ledger| {
            (!session.has_ended()).then(|| {
                ledger.begin_receiving(session.peer.seat, waybill.0);
                Self(session.clone(), waybill)
            })
        })
    }

    /// Makes the message's references this worker's own. It must know their owners.
    pub(in crate::call) fn adopt(&self, message: &mut Message) {
        let (hub, from, references) = (&self.0.hub, self.0.peer.seat, message.references_mut());
        hub.with_ledger(|ledger| {
            for reference in references {
                let (owner, key) = (reference.owner, reference.key);
                ledger.adopt(from, self.1.0, owner, key);
                *reference = Hold::of(hub, owner, key).to_reference();
            }
        });
    }
}

impl Drop for Receiving {
    fn drop(&mut self) {
        let Self(session, waybill) = self;
        (session.hub).with_ledger(|ledger| ledger.end_receiving(session.peer.seat, waybill.0));
    }
}
