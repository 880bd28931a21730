//! Bulk lanes: further connections that carry large attachments, so that frames never wait for them.
//!
//! The frame goes ahead on the link itself and announces the transfer. Its pieces then spread over
//! the lanes, written from the tensor and read into its final place. The worker that dialled the
//! link opens the lanes, when either side first needs them.

mod incoming;
mod outgoing;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use self::incoming::Incoming;
use self::outgoing::Outgoing;
use super::record::Record;
use super::socket::Socket;
use super::{Attachments, ByteStream};
use crate::wire::{Attachment, Malformed};

/// An authenticated connection that belongs to an open link.
pub(crate) type Lane = Box<dyn ByteStream>;

/// When a peer closes or dies, a lane may show it first. The link's last frames get this long to come in.
const GRACE: Duration = Duration::from_millis(100);

/// Precedes each piece: its transfer, its number in that transfer, and its length.
type PieceHead = [u64; 3];

/// What a link needs in order to have lanes.
pub(super) struct Setup {
    pub(super) runtime: Handle,
    pub(super) max_message_size: usize,
    /// One for each lane, on the side that dialled. Nothing happens until they are polled.
    pub(super) dials: Vec<BoxFuture<'static, io::Result<Lane>>>,
}

pub(super) struct Lanes {
    pub(super) runtime: Handle,
    pub(super) max_message_size: usize,
    socket: Arc<Socket>,
    outgoing: Arc<Outgoing>,
    incoming: Arc<Incoming>,
    dials: Mutex<Vec<BoxFuture<'static, io::Result<Lane>>>>,
    /// `None` once the link is closed.
    tasks: Mutex<Option<JoinSet<()>>>,
}

impl Lanes {
    /// A lane that fails ends `socket`, and so the link.
    pub(super) fn new(setup: Setup, socket: Arc<Socket>) -> Self {
        Self {
            runtime: setup.runtime,
            max_message_size: setup.max_message_size,
            socket,
            outgoing: Arc::default(),
            incoming: Arc::default(),
            dials: Mutex::new(setup.dials),
            tasks: Mutex::new(Some(JoinSet::new())),
        }
    }

    /// Starts a transfer that has been announced. Transfers are announced in the order of their numbers.
    pub(super) fn send(&self, transfer: u64, attachments: Vec<Attachment>) {
        self.open();
        self.outgoing.push(transfer, attachments);
    }

    /// True if some of the transfer was unsent. The peer must then be told.
    pub(super) fn withdraw(&self, transfer: u64) -> bool {
        self.outgoing.withdraw(transfer)
    }

    /// Makes room for the transfer that `record` announces.
    pub(super) fn expect(&self, record: &Record<'_>) -> Result<Attachments, Malformed> {
        self.open();
        Ok(self
            .incoming
            .expect(record.transfer(), &record.lengths(self.max_message_size)?))
    }

    /// Drops what has come of a transfer that the peer withdrew.
    pub(super) fn abandon(&self, transfer: u64) {
        self.incoming.abandon(transfer);
    }

    #[inline]
    pub(super) fn backlog(&self) -> usize {
        self.outgoing.backlog()
    }

    pub(super) fn add(&self, lane: Lane) {
        self.spawn(Box::pin(std::future::ready(Ok(lane))));
    }

    pub(super) fn close(&self) {
        drop(self.tasks.lock().take());
        self.outgoing.clear();
        self.incoming.close();
    }

    fn open(&self) {
        let dials = std::mem::take(&mut *self.dials.lock());
        dials.into_iter().for_each(|dial| self.spawn(dial));
    }

    fn spawn(&self, lane: BoxFuture<'static, io::Result<Lane>>) {
        let (outgoing, incoming) = (self.outgoing.clone(), self.incoming.clone());
        let socket = self.socket.clone();
        let carry = async move {
            let (reader, writer) = tokio::io::split(lane.await?);
            tokio::try_join!(incoming.read_from(reader), outgoing.write_to(writer))
        };
        if let Some(tasks) = &mut *self.tasks.lock() {
            let task = async move {
                let Err(error) = carry.await;
                tokio::time::sleep(GRACE).await;
                socket.fail_with_lane(error.to_string());
            };
            tasks.spawn_on(task, &self.runtime);
        }
    }
}
