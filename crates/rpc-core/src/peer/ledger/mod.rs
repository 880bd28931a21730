//! Counts the references to values, on their owners and their holders.
//!
//! An owner counts, for each value, the references that each worker holds. A worker tells it of each one
//! that it gets and drops, in letters that arrive once and in order. So the only danger is a reference
//! in transit, which no letter has told of yet:
//!
//! 1. Its sender *pins* it: it keeps its own reference alive.
//! 2. Its receiver uses it at once, and tells the owner. When that is acknowledged, it *settles* the
//!    hand-over with the sender, which ends the pin.
//! 3. If the link breaks first, the sender *recalls* the hand-over, and the receiver settles it unless it
//!    is about to anyway.
//! 4. What a dead worker holds or has been sent no longer counts.
//!
//! A value is named by whoever asks for it, and any worker may speak of it before it is made. It counts
//! as held by that creator from its first mention. An owner remembers which names it has heard, and so
//! can tell a value that is gone from one that is yet to come.

mod mail;
mod names;

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

pub(crate) use self::mail::Letter;
use self::mail::Mailbox;
use self::names::Heard;
use crate::id::{Seat, ValueKey};

/// `V` is a value, `P` the pins of a message, and `F` why a value could not be made.
pub(crate) struct Ledger<V, P, F> {
    own: Seat,
    values: FxHashMap<ValueKey, Owned<V>>,
    peers: FxHashMap<Seat, Peer<P, F>>,
    is_closed: bool,
    /// The peers for which a letter may be due.
    due: Vec<Seat>,
    effects: Effects<V, P, F>,
}

struct Owned<V> {
    value: V,
    /// How many references each holder has. None has zero.
    holders: SmallVec<(Seat, u32), 1>,
}

struct Peer<P, F> {
    gone: bool,
    mail: Mailbox<F>,
    /// How many values this worker has named on the peer.
    named: u64,
    /// Which of the peer's names this worker has heard.
    heard: Heard,
    /// The hand-overs to the peer, with the link that each went on.
    pins: FxHashMap<u64, (u64, P)>,
    /// The hand-overs from the peer, with how many things each still waits for.
    unsettled: FxHashMap<u64, usize>,
}

impl<P, F> Default for Peer<P, F> {
    fn default() -> Self {
        let (gone, mail, named, heard, pins, unsettled) = Default::default();
        Self {
            gone,
            mail,
            named,
            heard,
            pins,
            unsettled,
        }
    }
}

/// The state of one worker's references.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReferenceCounts {
    /// How many of its values other workers hold.
    pub shared_values: usize,
    /// How many references they have to them.
    pub foreign_references: usize,
    /// How many messages with references are not yet settled, either way.
    pub in_transit: usize,
}

/// What the ledger's user must do, once it holds no lock.
pub(crate) struct Effects<V, P, F> {
    pub(crate) freed: Vec<V>,
    pub(crate) unpinned: Vec<P>,
    /// Values whose creator has given up on them, or has died.
    pub(crate) failed: Vec<(V, Result<F, Seat>)>,
    /// Workers whose death must be noticed.
    pub(crate) to_watch: Vec<Seat>,
}

impl<V, P, F> Default for Effects<V, P, F> {
    fn default() -> Self {
        let (freed, unpinned, failed, to_watch) = Default::default();
        Self {
            freed,
            unpinned,
            failed,
            to_watch,
        }
    }
}

impl<V: Clone + Default, P, F> Ledger<V, P, F> {
    pub(crate) fn new(own: Seat) -> Self {
        let (values, peers, is_closed, due, effects) = Default::default();
        Self {
            own,
            values,
            peers,
            is_closed,
            due,
            effects,
        }
    }

    /// Names a new value on `owner`. This worker then holds one reference to it.
    pub(crate) fn name_value(&mut self, owner: Seat) -> ValueKey {
        let named = &mut self.peers.entry(owner).or_default().named;
        *named += 1;
        ValueKey::new(self.own, *named - 1)
    }

    /// A value of this worker's, unless it is gone. `from` is the worker that speaks of it.
    #[inline]
    pub(crate) fn value(&mut self, key: ValueKey, from: Seat) -> Option<V> {
        Some(self.owned(key, from)?.value.clone())
    }

    #[inline]
    fn owned(&mut self, key: ValueKey, from: Seat) -> Option<&mut Owned<V>> {
        let vacant = match self.values.entry(key) {
            Entry::Occupied(owned) => return Some(owned.into_mut()),
            Entry::Vacant(vacant) => vacant,
        };
        let creator = self.peers.entry(key.creator()).or_default();
        if self.is_closed || creator.gone || !creator.heard.insert(key.number()) {
            return None;
        }
        if from != key.creator() {
            self.effects.to_watch.push(key.creator());
        }
        Some(vacant.insert(Owned {
            value: V::default(),
            holders: SmallVec::inline([(key.creator(), 1)]),
        }))
    }

    /// This worker drops a reference.
    pub(crate) fn release(&mut self, owner: Seat, key: ValueKey) {
        self.write(owner, |mail| mail.draft().drops.push(key));
    }

    /// The call that was to make a value that this worker named has failed.
    pub(crate) fn give_up(&mut self, owner: Seat, key: ValueKey, why: F) {
        self.write(owner, |mail| mail.draft().failures.push((key, why)));
    }

    /// A message with references is about to go out on `link`, which has not ended.
    pub(crate) fn pin(&mut self, to: Seat, link: u64, handover: u64, pins: P) {
        let peer = self.peers.entry(to).or_default();
        let unneeded = match peer.gone || self.is_closed {
            true => Some(pins),
            false => peer.pins.insert(handover, (link, pins)).map(|old| old.1),
        };
        self.effects.unpinned.extend(unneeded);
    }

    /// That message has been settled, or never left.
    pub(crate) fn unpin(&mut self, to: Seat, handover: u64) {
        let pins = self.peers.entry(to).or_default().pins.remove(&handover);
        self.effects.unpinned.extend(pins.map(|(_, pins)| pins));
    }

    /// A message with references is coming in, on a link that has not ended. [`Self::end_receiving`]
    /// must follow, whatever becomes of it.
    pub(crate) fn begin_receiving(&mut self, from: Seat, handover: u64) {
        *self
            .peers
            .entry(from)
            .or_default()
            .unsettled
            .entry(handover)
            .or_default() += 1;
    }

    /// This worker now holds a reference from that message.
    pub(crate) fn adopt(&mut self, from: Seat, handover: u64, owner: Seat, key: ValueKey) {
        let mut waits = false;
        self.write(owner, |mail| {
            mail.draft().holds.push(key);
            // If the sender is the owner, it reads of the reference before it reads that it is settled.
            waits = owner != from && mail.await_ack((from, handover));
        });
        if waits {
            self.begin_receiving(from, handover);
        }
    }

    pub(crate) fn end_receiving(&mut self, from: Seat, handover: u64) {
        if let Entry::Occupied(mut waits) = self
            .peers
            .entry(from)
            .or_default()
            .unsettled
            .entry(handover)
        {
            *waits.get_mut() -= 1;
            if *waits.get() == 0 {
                waits.remove();
                self.write(from, |mail| mail.draft().settled.push(handover));
            }
        }
    }

    fn write(&mut self, to: Seat, write: impl FnOnce(&mut Mailbox<F>)) {
        let peer = self.peers.entry(to).or_default();
        if !peer.gone {
            let was_due = peer.mail.is_due();
            write(&mut peer.mail);
            self.due
                .extend((!was_due && peer.mail.is_due()).then_some(to));
        }
    }

    pub(crate) fn has_mail(&self) -> bool {
        !self.due.is_empty()
    }

    /// The next letter to send. One that cannot be sent now is given again after [`Self::link_up`].
    pub(crate) fn next_letter(&mut self) -> Option<(Seat, std::sync::Arc<Letter<F>>)> {
        std::iter::from_fn(|| self.due.pop())
            .find_map(|to| Some((to, self.peers.entry(to).or_default().mail.post()?)))
    }

    /// Reads a letter, which may be a repeat. Its number is then to be acknowledged.
    pub(crate) fn read(&mut self, from: Seat, letter: Letter<F>) {
        let peer = self.peers.entry(from).or_default();
        if peer.gone || !peer.mail.is_news(&letter) {
            return;
        }
        for key in letter.holds {
            if let Some(Owned { holders, .. }) = self.owned(key, from) {
                match holders.iter_mut().find(|(holder, _)| *holder == from) {
                    Some((_, count)) => *count += 1,
                    None => holders.push((from, 1)),
                }
            }
        }
        for (key, why) in letter.failures {
            let value = self.value(key, from);
            self.effects
                .failed
                .extend(value.map(|value| (value, Ok(why))));
        }
        letter
            .drops
            .into_iter()
            .for_each(|key| self.count_drop(key, from));
        letter
            .settled
            .into_iter()
            .for_each(|handover| self.unpin(from, handover));
        for handover in letter.recalls {
            self.begin_receiving(from, handover);
            self.end_receiving(from, handover);
        }
    }

    fn count_drop(&mut self, key: ValueKey, from: Seat) {
        let Some(Owned { holders, .. }) = self.owned(key, from) else {
            return;
        };
        holders.retain_mut(|(holder, count)| {
            *count -= u32::from(*holder == from);
            *count > 0
        });
        if holders.is_empty() {
            let freed = self.values.remove(&key).map(|owned| owned.value);
            self.effects.freed.extend(freed);
        }
    }

    /// The peer has read the letter of this number. It may say so more than once.
    pub(crate) fn acknowledged(&mut self, by: Seat, number: u64) {
        let mut confirmed = Vec::new();
        self.write(by, |mail| confirmed = mail.acknowledged(number));
        for (from, handover) in confirmed {
            self.end_receiving(from, handover);
        }
    }

    pub(crate) fn link_up(&mut self, peer: Seat) {
        self.write(peer, Mailbox::repeat);
    }

    /// Nothing more is sent on `link`, and the peer reads nothing from it once it has a newer one.
    pub(crate) fn link_down(&mut self, peer: Seat, link: u64) {
        let pins = self.peers.entry(peer).or_default().pins.iter();
        let in_doubt = pins
            .filter(|(_, pin)| pin.0 == link)
            .map(|(&handover, _)| handover);
        let in_doubt: Vec<_> = in_doubt.collect();
        if !in_doubt.is_empty() {
            self.write(peer, |mail| mail.draft().recalls.extend(in_doubt));
        }
    }

    /// The worker is gone for good.
    pub(crate) fn bury(&mut self, worker: Seat) {
        let peer = self.peers.entry(worker).or_default();
        peer.gone = true;
        (peer.heard, peer.unsettled) = Default::default();
        let pins = std::mem::take(&mut peer.pins).into_values();
        self.effects.unpinned.extend(pins.map(|(_, pins)| pins));
        for (from, handover) in std::mem::take(&mut peer.mail).into_waiters() {
            self.end_receiving(from, handover);
        }
        let failed = &mut self.effects.failed;
        let unheld = self.values.extract_if(|key, owned| {
            if key.creator() == worker {
                failed.push((owned.value.clone(), Err(worker)));
            }
            owned.holders.retain(|(holder, _)| *holder != worker);
            owned.holders.is_empty()
        });
        self.effects
            .freed
            .extend(unheld.map(|(_, owned)| owned.value));
    }

    /// Lets go of every value and pin, and takes no more.
    pub(crate) fn close(&mut self) {
        self.is_closed = true;
        let values = std::mem::take(&mut self.values).into_values();
        self.effects.freed.extend(values.map(|owned| owned.value));
        let workers: Vec<_> = self.peers.keys().copied().collect();
        workers.into_iter().for_each(|worker| self.bury(worker));
    }

    /// The workers to which there are letters that have not been acknowledged.
    pub(crate) fn correspondents(&self) -> Vec<Seat> {
        let busy = self.peers.iter().filter(|(_, peer)| !peer.mail.is_empty());
        busy.map(|(&worker, _)| worker).collect()
    }

    /// How many values this worker owns.
    pub(crate) fn len(&self) -> usize {
        self.values.len()
    }

    pub(crate) fn counts(&self) -> ReferenceCounts {
        let foreign = |owned: &Owned<V>| {
            let others = owned
                .holders
                .iter()
                .filter(|(holder, _)| *holder != self.own);
            others.map(|&(_, count)| count as usize).sum::<usize>()
        };
        let counts = || self.values.values().map(foreign);
        let unsettled = |peer: &Peer<P, F>| peer.pins.len() + peer.unsettled.len();
        ReferenceCounts {
            shared_values: counts().filter(|&count| count > 0).count(),
            foreign_references: counts().sum(),
            in_transit: self.peers.values().map(unsettled).sum(),
        }
    }

    #[inline]
    pub(crate) fn take_effects(&mut self) -> Option<Effects<V, P, F>> {
        let Effects {
            freed,
            unpinned,
            failed,
            to_watch,
        } = &self.effects;
        let none =
            freed.is_empty() && unpinned.is_empty() && failed.is_empty() && to_watch.is_empty();
        (!none).then(|| std::mem::take(&mut self.effects))
    }

    /// Gives back the room of a burst that is over.
    pub(crate) fn shrink(&mut self) {
        if self.values.capacity() > 8 * self.values.len() + 1024 {
            self.values.shrink_to(2 * self.values.len());
        }
        for peer in self.peers.values_mut() {
            peer.pins.shrink_to(2 * peer.pins.len());
            peer.unsettled.shrink_to(2 * peer.unsettled.len());
        }
    }
}

#[cfg(test)]
mod tests;
