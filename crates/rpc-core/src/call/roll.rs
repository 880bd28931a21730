//! Who is in the group: every peer by its seat, name and id, and the news of their comings and goings.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::Stream;
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use tokio::sync::mpsc;

use super::hub::{Hub, Peer};
use super::session::Session;
use crate::device::Assignment;
use crate::id::{Seat, WorkerId, WorkerInfo, WorkerKey};
use crate::peer::Standing;

/// A change in who is in the group.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WorkerEvent {
    /// The worker can be called.
    Joined(WorkerInfo),
    /// It has shut down.
    Left(WorkerInfo),
    /// It is dead, for this reason.
    Died(WorkerInfo, String),
}

/// The stream of [`Agent::events`](crate::Agent::events). It ends when the agent stops.
#[derive(Debug)]
#[must_use = "events pile up unless they are read"]
pub struct WorkerEvents(mpsc::UnboundedReceiver<WorkerEvent>);

impl WorkerEvents {
    /// The next event. Cancel-safe.
    pub async fn next(&mut self) -> Option<WorkerEvent> {
        self.0.recv().await
    }

    /// [`Self::next`], blocking this thread.
    pub fn next_blocking(&mut self) -> Option<WorkerEvent> {
        super::block_on(self.next())
    }
}

impl Stream for WorkerEvents {
    type Item = WorkerEvent;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<WorkerEvent>> {
        self.0.poll_recv(cx)
    }
}

pub(super) struct Roll {
    /// By seat. This worker is among them.
    seats: boxcar::Vec<Arc<Peer>>,
    addresses: Addresses,
    state: Mutex<State>,
}

/// Every call looks its callee up, so a group that cannot change takes no lock for it.
enum Addresses {
    Fixed(Book),
    Changing(RwLock<Book>),
}

/// The latest member of each name and id, even if it is gone.
#[derive(Default)]
struct Book {
    by_name: FxHashMap<Box<str>, Seat>,
    by_id: FxHashMap<WorkerId, Seat>,
}

#[derive(Default)]
struct State {
    /// The peers with which there may be anything to do.
    active: Arc<Vec<Arc<Peer>>>,
    /// The members of which no departure has been told.
    present: Vec<Arc<Peer>>,
    listeners: Vec<mpsc::UnboundedSender<WorkerEvent>>,
}

impl Book {
    fn add(&mut self, peer: &Peer) {
        self.by_name.insert(peer.info.name().into(), peer.seat);
        self.by_id.insert(peer.info.id(), peer.seat);
    }

    #[inline]
    fn find(&self, key: WorkerKey<'_>) -> Option<Seat> {
        match key {
            WorkerKey::Name(name) => self.by_name.get(name).copied(),
            WorkerKey::Id(id) => self.by_id.get(&id).copied(),
            WorkerKey::Seat(seat) => Some(seat),
        }
    }
}

impl State {
    fn tell(&mut self, event: &WorkerEvent) {
        (self.listeners).retain(|listener| listener.send(event.clone()).is_ok());
    }
}

impl Roll {
    /// In a fixed group all of `peers` are members. In an elastic one they have yet to be admitted.
    pub(super) fn new(peers: Vec<Arc<Peer>>, is_elastic: bool) -> Self {
        let (mut book, mut state) = (Book::default(), State::default());
        if !is_elastic {
            peers.iter().for_each(|peer| book.add(peer));
            state.present.clone_from(&peers);
        }
        state.active = Arc::new(peers.clone());
        Self {
            seats: peers.into_iter().collect(),
            addresses: match is_elastic {
                true => Addresses::Changing(book.into()),
                false => Addresses::Fixed(book),
            },
            state: Mutex::new(state),
        }
    }
}

impl Hub {
    #[inline]
    pub(crate) fn is_elastic(&self) -> bool {
        matches!(self.roll.addresses, Addresses::Changing(_))
    }

    /// The peer in a seat that is known to be taken.
    #[inline]
    pub(super) fn at(&self, seat: Seat) -> &Arc<Peer> {
        &self.roll.seats[seat.index()]
    }

    #[inline]
    pub(super) fn peer(&self, key: WorkerKey<'_>) -> Option<&Arc<Peer>> {
        let seat = match &self.roll.addresses {
            Addresses::Fixed(book) => match key {
                WorkerKey::Id(id) => Some(Seat(id.0)),
                key => book.find(key),
            },
            // In a forked child the lock may be held for ever.
            Addresses::Changing(book) if self.is_inherited() => book.try_read()?.find(key),
            Addresses::Changing(book) => book.read().find(key),
        };
        self.roll.seats.get(seat?.index())
    }

    pub(crate) fn worker(&self, key: WorkerKey<'_>) -> Option<&WorkerInfo> {
        self.peer(key).map(|peer| &peer.info)
    }

    pub(crate) fn seat_of(&self, key: WorkerKey<'_>) -> Option<Seat> {
        self.peer(key).map(|peer| peer.seat)
    }

    /// How many seats this worker knows to be taken.
    pub(crate) fn seats(&self) -> usize {
        self.roll.seats.count()
    }

    /// By id: all workers of a fixed group, or those that are in an elastic one now.
    pub(crate) fn members(&self) -> Vec<(Seat, WorkerInfo)> {
        let describe = |peer: &Arc<Peer>| (peer.seat, peer.info.clone());
        let mut members: Vec<_> = match self.is_elastic() {
            true if self.is_inherited() => Vec::new(),
            true => self
                .roll
                .state
                .lock()
                .present
                .iter()
                .map(describe)
                .collect(),
            false => self
                .roll
                .seats
                .iter()
                .map(|(_, peer)| describe(peer))
                .collect(),
        };
        members.sort_by_key(|(_, info)| info.id());
        members
    }

    /// The peers with which there may be anything to do.
    pub(super) fn peers(&self) -> Arc<Vec<Arc<Peer>>> {
        self.roll.state.lock().active.clone()
    }

    pub(super) fn sessions(&self) -> impl Iterator<Item = Arc<Session>> + use<> {
        let peers = self.peers();
        (0..peers.len()).filter_map(move |index| peers[index].session())
    }

    /// Gives the next seat to a worker that the endpoint knows. It can then have a link.
    pub(crate) fn seat(&self, info: WorkerInfo, assignment: Assignment) {
        let mut state = self.roll.state.lock();
        let seat = Seat(self.seats() as u32);
        let peer = Arc::new(Peer::new(
            seat,
            (info, assignment),
            &self.settings,
            &self.endpoint,
        ));
        self.roll.seats.push(peer.clone());
        Arc::make_mut(&mut state.active).push(peer.clone());
        drop(state);
        // Afterwards, since whoever stops the hub marks the peers that it finds.
        peer.state.lock().stopped |= self.is_stopping();
        self.changed.notify_waiters();
    }

    /// Makes a seated worker the one that its name and id stand for.
    pub(crate) fn admit(&self, seat: Seat) {
        let (peer, mut state) = (self.at(seat), self.roll.state.lock());
        if let Addresses::Changing(book) = &self.roll.addresses {
            book.write().add(peer);
        }
        // Under the lock, since whoever changes the standing tells of it afterwards.
        if self.standing(seat) == Standing::Present {
            state.present.push(peer.clone());
            state.tell(&WorkerEvent::Joined(peer.info.clone()));
        }
        drop(state);
        self.changed.notify_waiters();
    }

    /// Tells of a peer whose standing has changed.
    pub(super) fn tell_of_departure(&self, peer: &Peer) {
        let mut state = self.roll.state.lock();
        if let Some(index) = state
            .present
            .iter()
            .position(|member| member.seat == peer.seat)
        {
            state.present.swap_remove(index);
            state.tell(&match self.standing(peer.seat) {
                Standing::Dead(reason) => WorkerEvent::Died(peer.info.clone(), reason),
                _ => WorkerEvent::Left(peer.info.clone()),
            });
        }
    }

    pub(crate) fn events(&self) -> WorkerEvents {
        let (listener, events) = mpsc::unbounded_channel();
        if !self.is_inherited() {
            let mut state = self.roll.state.lock();
            state.present.sort_by_key(|peer| peer.seat);
            for peer in &state.present {
                drop(listener.send(WorkerEvent::Joined(peer.info.clone())));
            }
            state.listeners.retain(|listener| !listener.is_closed());
            state
                .listeners
                .extend((!self.is_stopping()).then_some(listener));
        }
        WorkerEvents(events)
    }

    pub(super) fn end_events(&self) {
        self.roll.state.lock().listeners.clear();
    }

    /// Stops looking at the peers that are gone and have nothing left here. A fixed group keeps them,
    /// since its shutdown counts their calls.
    pub(super) fn forget_the_gone(&self) {
        let is_done = |peer: &Arc<Peer>| {
            let state = peer.state.lock();
            let is_gone = state.standing != Standing::Present && state.session.is_none();
            drop(state);
            is_gone && peer.inbox.lock().is_done()
        };
        if self.is_elastic() && self.peers().iter().any(is_done) {
            Arc::make_mut(&mut self.roll.state.lock().active).retain(|peer| !is_done(peer));
        }
    }
}
