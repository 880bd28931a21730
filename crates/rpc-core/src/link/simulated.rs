//! The links of the [`simulation`](crate::simulation): they keep the promises of all links, and no more.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::dial::{Opened, accepted};
use super::visitor::{self, Visitor};
use super::{
    Attachments, Bell, DialError, Endpoint, Ends, Link, LinkError, Offer, Pace, Reader, Sink,
    Ticket, listeners,
};
use crate::device::Storage;
use crate::id::{Seat, Transport};
use crate::memory::OutOfMemory;
use crate::simulation::{Host, Journey, millis, one_in};
use crate::wire::Frame;

thread_local!(static CONNECTIONS: RefCell<Vec<Weak<Connection>>> = RefCell::default());

type Packet = (Vec<u8>, Attachments);

struct Connection {
    hosts: [Host; 2],
    sides: [Mutex<Side>; 2],
    is_reset: AtomicBool,
    hung_up: CancellationToken,
}

#[derive(Default)]
struct Side {
    /// `None` once this side has closed.
    wire: Option<mpsc::UnboundedSender<(Journey, Packet)>>,
    batch: Vec<Packet>,
    /// The bytes that have been sent, and have not arrived.
    backlog: usize,
    last_ticket: u64,
    /// The attachments that are on their way to this side.
    awaited: BTreeMap<u64, oneshot::Sender<Vec<Storage>>>,
    arrived: VecDeque<Packet>,
    has_ended: bool,
    /// `Some` while it is asleep.
    bell: Option<Bell>,
}

/// One side of a connection, by its index.
#[derive(Clone)]
struct End(Arc<Connection>, usize);

/// Connects, makes the offer and waits for its answer. A fault can come between any two of these.
pub(super) async fn dial<'a>(
    endpoint: &Endpoint,
    peer: Seat,
    offer: &Offer,
    turn: &'a tokio::sync::Mutex<()>,
) -> Result<Opened<'a>, DialError> {
    let own = endpoint.credentials.own;
    let [from, to] = [own, peer].map(|seat| Host::speaking(&endpoint.contact(seat).language));
    if from.has_crashed() {
        std::future::pending::<()>().await;
    }
    Journey::new(from, to).end().await;
    let door = listeners::find_local(endpoint.credentials.members[peer.index()].incarnation);
    let door = door.filter(|_| !to.has_crashed());
    Journey::new(to, from).end().await;
    let door = door.ok_or_else(|| io::Error::from(io::ErrorKind::ConnectionRefused))?;

    let turn = turn.lock().await;
    let [ours, theirs] = Connection::open([from, to]);
    let (connection, offer, ours) = (ours.0.clone(), offer.clone(), ours.into_ends());
    let hung_up = connection.hung_up.clone();
    let is_cut =
        move || connection.is_reset.load(Relaxed) || from.has_crashed() || to.has_crashed();
    // A task, since the offer arrives even if its dialler has given up.
    let verdict = tokio::spawn(async move {
        let (answer, verdict) = oneshot::channel();
        let connection = visitor::Connection::Local(theirs.into_ends(), answer);
        let visitor = Visitor {
            peer: own,
            offer,
            connection,
        };
        Journey::new(from, to).end().await;
        match is_cut() {
            true => drop(visitor),
            false => drop(door.send(visitor)),
        }
        let verdict = hung_up
            .run_until_cancelled_owned(verdict)
            .await
            .and_then(Result::ok);
        Journey::new(to, from).end().await;
        verdict.filter(|_| !is_cut())
    });
    let verdict = verdict.await.ok().flatten();
    let verdict = verdict.ok_or_else(|| io::Error::from(io::ErrorKind::ConnectionReset))?;
    accepted(verdict, "").map(|()| (ours, turn))
}

/// Resets the connections between two hosts, and loses what is on them. A side may find out only once
/// it sends.
pub(crate) fn reset(a: Host, b: Host) {
    for end in ends_on(a).filter(|end| end.other().host() == b) {
        end.0.is_reset.store(true, Relaxed);
        for end in [end.other(), end].into_iter().filter(|_| !one_in(4)) {
            end.hear_of_reset();
        }
    }
}

/// What the system does with the connections of a process that has died.
pub(crate) fn hang_up(host: Host) {
    for end in ends_on(host) {
        end.0.is_reset.fetch_or(one_in(2), Relaxed);
        end.side().wire = None;
        end.0.hung_up.cancel();
    }
}

fn ends_on(host: Host) -> impl Iterator<Item = End> {
    let all: Vec<_> = CONNECTIONS.with_borrow(|all| all.iter().filter_map(Weak::upgrade).collect());
    all.into_iter().filter_map(move |connection| {
        let side = connection.hosts.iter().position(|&it| it == host)?;
        Some(End(connection, side))
    })
}

impl Connection {
    fn open(hosts: [Host; 2]) -> [End; 2] {
        let (sides, is_reset, hung_up) = Default::default();
        let connection = Arc::new(Self {
            hosts,
            sides,
            is_reset,
            hung_up,
        });
        CONNECTIONS.with_borrow_mut(|all| all.push(Arc::downgrade(&connection)));
        [0, 1].map(|side| {
            let (end, (wire, packets)) = (End(connection.clone(), side), mpsc::unbounded_channel());
            end.side().wire = Some(wire);
            tokio::spawn(end.clone().carry(packets));
            end
        })
    }
}

impl End {
    fn side(&self) -> parking_lot::MutexGuard<'_, Side> {
        self.0.sides[self.1].lock()
    }

    fn host(&self) -> Host {
        self.0.hosts[self.1]
    }

    fn other(&self) -> Self {
        Self(self.0.clone(), 1 - self.1)
    }

    fn journey(&self) -> Journey {
        Journey::new(self.host(), self.other().host())
    }

    fn into_ends(self) -> Ends {
        Ends {
            reader: Box::new(self.clone()),
            link: Arc::new(Owned(self)),
        }
    }

    /// Changes what this side can read, and rings its bell.
    fn tell(&self, news: impl FnOnce(&mut Side)) {
        let mut side = self.side();
        if !side.has_ended && !self.host().has_crashed() {
            news(&mut side);
            side.bell.iter().for_each(Bell::ring);
        }
    }

    fn hear_of_reset(&self) {
        let (end, journey) = (self.clone(), self.other().journey());
        tokio::spawn(async move {
            journey.end().await;
            end.tell(|side| side.has_ended = true);
        });
    }

    /// Takes this side's frames to the other, in order, and then its end.
    async fn carry(self, mut packets: mpsc::UnboundedReceiver<(Journey, Packet)>) {
        while let Some((journey, packet)) = packets.recv().await {
            journey.end().await;
            self.side().backlog -= packet.0.len();
            match self.0.is_reset.load(Relaxed) {
                true => self.hear_of_reset(),
                false => self.other().tell(|side| side.arrived.push_back(packet)),
            }
        }
        self.journey().end().await;
        self.other().tell(|side| side.has_ended = true);
    }

    /// Sends attachments after their frame, so that later frames overtake them.
    fn transfer(&self, storages: Vec<Storage>) -> (Ticket, Attachments) {
        let (end, (done, coming)) = (self.clone(), oneshot::channel());
        let (mut side, bytes) = (
            self.side(),
            storages.iter().map(Storage::len).sum::<usize>(),
        );
        side.backlog += bytes;
        side.last_ticket += 1;
        let ticket = side.last_ticket;
        self.other().side().awaited.insert(ticket, done);
        tokio::spawn(async move {
            sleep(millis(0..40)).await;
            end.journey().end().await;
            end.side().backlog -= bytes;
            if end.side().wire.is_some() && !end.0.is_reset.load(Relaxed) {
                let done = end.other().side().awaited.remove(&ticket);
                drop(done.map(|done| done.send(storages)));
            }
        });
        (Ticket(ticket), Attachments::Coming(coming))
    }

    fn flush(&self) {
        let Side {
            wire,
            batch,
            backlog,
            ..
        } = &mut *self.side();
        for packet in batch.drain(..).filter(|_| !self.host().has_crashed()) {
            *backlog += packet.0.len();
            drop(
                wire.as_ref()
                    .map(|wire| wire.send((self.journey(), packet))),
            );
        }
    }
}

/// Closes its end when it is dropped, as a socket does.
struct Owned(End);

impl Drop for Owned {
    fn drop(&mut self) {
        self.close();
    }
}

impl Link for Owned {
    fn transport(&self) -> Transport {
        Transport::Local
    }

    fn send(&self, mut frame: Frame, pace: Pace) -> Result<Option<Ticket>, OutOfMemory> {
        let storages: Vec<_> = frame.attachments.drain(..).map(|it| it.storage).collect();
        let (ticket, attachments) = match storages.is_empty() || one_in(3) {
            true => (None, Attachments::Here(storages)),
            false => {
                let (ticket, coming) = self.0.transfer(storages);
                (Some(ticket), coming)
            }
        };
        self.0.side().batch.push((frame.bytes.clone(), attachments));
        if pace != Pace::Batched {
            self.flush();
        }
        Ok(ticket)
    }

    fn close(&self) {
        self.0.tell(|side| side.has_ended = true);
        let mut side = self.0.side();
        side.wire = None;
        side.awaited.clear();
    }

    fn withdraw(&self, Ticket(ticket): Ticket) -> bool {
        self.0.other().side().awaited.remove(&ticket).is_some()
    }

    fn flush(&self) {
        self.0.flush();
    }

    fn backlog(&self) -> usize {
        self.0.side().backlog
    }
}

impl Reader for End {
    fn receive(&mut self, sink: &mut Sink<'_>) -> Result<bool, LinkError> {
        self.flush();
        let arrived = std::mem::take(&mut self.side().arrived);
        if arrived.is_empty() && self.side().has_ended {
            return Err(LinkError::Closed);
        }
        let any = !arrived.is_empty();
        for (bytes, attachments) in arrived {
            sink(&bytes, attachments)?;
        }
        Ok(any)
    }

    fn set_asleep(&mut self, bell: &Bell, asleep: bool) -> io::Result<()> {
        self.side().bell = asleep.then(|| bell.clone());
        Ok(())
    }
}
