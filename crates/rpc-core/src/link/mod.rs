//! Links: the ways that frames get from one worker to another.
//!
//! A link has no thread. Any thread may send on it without blocking, and its receiving side is driven
//! by whoever holds its [`Handoff`]. All links promise the same:
//!
//! 1. Frames arrive in the order sent. Large attachments may follow later, so that they delay nothing.
//! 2. Sending never waits for the peer, and receiving never waits for the user.
//! 3. Attachments arrive as storage that the receiver may keep for ever.
//! 4. An error ends the link. It shows when the link is next read.

mod bell;
mod carrier;
mod dial;
mod endpoint;
#[cfg(all(memfd, any(test, fuzzing)))]
pub(crate) mod fuzz;
mod grpc;
mod handoff;
mod handshake;
mod inquiry;
mod lanes;
mod listeners;
mod local;
mod pipe;
mod record;
#[cfg(all(test, tensor_rpc_loom))]
#[path = "shm/ring_loom.rs"]
mod ring_loom;
mod route;
#[cfg(memfd)]
mod shm;
#[cfg(test)]
pub(crate) mod simulated;
mod sleep;
mod socket;
mod tcp;
mod visitor;

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

pub(crate) use bell::{Bell, Listener as BellListener, Tower};
pub use carrier::{ByteStream, Carrier, Listening};
pub(crate) use dial::{DialError, NOT_OFFERED};
pub(crate) use endpoint::{Contact, Endpoint};
pub(crate) use handoff::Handoff;
pub(crate) use handshake::{NEWS, Offer, Verdict};
pub(crate) use inquiry::{Directory, Inquiry, workers_on_this_host};
pub(crate) use lanes::Lane;
pub(crate) use listeners::Listeners;
pub(crate) use route::Route;
use tokio::sync::oneshot;
pub(crate) use visitor::Visitor;

use crate::clock::Moment;
use crate::device::Storage;
use crate::id::Transport;
use crate::memory::{Buffer, OutOfMemory};
use crate::wire::{Frame, Malformed};

/// The sending side of a link.
pub(crate) trait Link: Send + Sync {
    fn transport(&self) -> Transport;

    fn is_encrypted(&self) -> bool {
        false
    }

    /// Sends or queues a frame. A ticket means that its attachments are still on their way.
    fn send(&self, frame: Frame, pace: Pace) -> Result<Option<Ticket>, OutOfMemory>;

    /// Ends the link, for the peer too, and frees what it holds.
    fn close(&self);

    /// Stops a transfer. True if its attachments will certainly never arrive.
    fn withdraw(&self, _ticket: Ticket) -> bool {
        false
    }

    /// Sends the frames that were held back for a batch. Reading the link does so too.
    fn flush(&self) {}

    /// A socket that is readable whenever there is something to receive, if looking costs a system call.
    fn socket(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// How many bytes have been sent, and have not reached the peer.
    fn backlog(&self) -> usize {
        0
    }

    /// A zeroed buffer that this link can send with no copy, if it has such a thing.
    fn allocate(&self, _len: usize) -> Option<Buffer> {
        None
    }

    /// Takes a further connection that the peer has opened for large attachments.
    fn add_lane(&self, _lane: Lane) {}

    /// Gives idle memory back. Called every second or two.
    fn age(&self, _now: Moment) {}
}

/// The receiving side of a link.
pub(crate) trait Reader: Send {
    /// Delivers a bounded amount of what has come in. False if nothing had.
    fn receive(&mut self, sink: &mut Sink<'_>) -> Result<bool, LinkError>;

    /// While a link is asleep, whatever comes in next rings the bell. Its end rings it too.
    fn set_asleep(&mut self, bell: &Bell, asleep: bool) -> io::Result<()>;

    /// Clears what rang the bell, so that it can ring again.
    fn acknowledge(&mut self) {}
}

/// Takes each frame's bytes and attachments. It may send, and must not run user code.
pub(crate) type Sink<'a> = dyn FnMut(&[u8], Attachments) -> Result<(), Malformed> + 'a;

/// The two sides of an open link.
pub(crate) struct Ends {
    pub(crate) link: Arc<dyn Link>,
    pub(crate) reader: Box<dyn Reader>,
}

/// A received frame's attachments.
pub(crate) enum Attachments {
    Here(Vec<Storage>),
    /// They follow, unless they are withdrawn. If either side runs out of memory, an empty list does.
    Coming(oneshot::Receiver<Vec<Storage>>),
}

impl Attachments {
    fn withdrawn() -> Self {
        Self::Coming(oneshot::channel().1)
    }
}

/// What else the sender has going on this link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pace {
    /// Nothing: no other call can be held up by this frame.
    Alone,
    /// Other calls.
    Crowded,
    /// A stream of calls: the frame may wait for the next flush.
    Batched,
}

/// Names a transfer that is under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket(pub(crate) u64);

/// Why a link ended.
#[derive(Debug, thiserror::Error)]
pub(crate) enum LinkError {
    #[error("the connection was closed")]
    Closed,
    #[error("a bulk lane failed: {0}")]
    Lane(String),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error(transparent)]
    OutOfMemory(#[from] OutOfMemory),
}

#[cfg(all(test, not(tensor_rpc_loom)))]
mod tests;
