//! A plug-in's own way to a peer, and the channel over which its two ends talk.

use std::fmt;
use std::sync::Arc;

use super::{Device, DeviceError, Extent, Pending, Storage};

/// One end of a way between devices of one kind that does not pass through a link.
///
/// It lives as long as one link does. The sender *pushes* a message's storages, the link carries a
/// *claim*, and the receiver turns that into storages. No method may wait for a device or for the peer:
/// they run on callers' threads, and on those that read the link.
pub trait Route: Send + Sync {
    /// Starts to move `extents` to the peer's `target`. `done` is called once, on any thread and with
    /// none of the plug-in's locks held, unless the route is closed first.
    ///
    /// Foreign extents may change once this returns, by work on the current stream. So that stream must
    /// follow their copy, or they must be replaced by snapshots.
    fn push(&self, extents: Vec<Extent>, target: Device, done: PushDone);

    /// The storages, of these sizes on `device`, that the peer's [`Placement`] stands for. An error
    /// costs the link.
    fn claim(
        &self,
        claim: &[u8],
        device: Device,
        lens: &[usize],
    ) -> Result<Vec<Storage>, DeviceError>;

    /// Copies to deliver in place of storages that were just claimed, if those are not to be kept, as
    /// when the memory that the two ends share runs short. An error costs only the call.
    fn rehouse(&self, _claimed: &[Storage]) -> Option<Pending<Vec<Storage>>> {
        None
    }

    /// Takes what the other end gave to [`Channel::send`]. An error costs the link.
    fn note(&self, note: &[u8]) -> Result<(), DeviceError>;

    /// The link has ended, and notes and claims may have been lost. The peer may well be alive.
    fn close(&self);
}

/// Takes the outcome of a push.
pub type PushDone = Box<dyn FnOnce(Result<Push, DeviceError>) + Send>;

/// How a push ended.
pub enum Push {
    /// The bytes are where the peer can use them as soon as it has the claim.
    Placed(Box<dyn Placement>),
    /// They are to travel through the host instead.
    Declined {
        /// What was pushed, or snapshots of it.
        extents: Vec<Extent>,
        /// Why, for the log and the link's status.
        reason: String,
    },
}

/// Bytes that wait for the peer. Dropping it takes them back.
pub trait Placement: Send {
    /// The name of the way that they took, for the link's status.
    fn path(&self) -> &'static str;

    /// Gives them up. The result reaches the peer's [`Route::claim`] once, unless the link ends.
    fn into_claim(self: Box<Self>) -> Vec<u8>;
}

/// Carries notes, in order, to the plug-in of the same kind at the other end of one link.
#[derive(Clone)]
pub struct Channel {
    pub(crate) peer: Arc<str>,
    pub(crate) devices: Arc<[Device]>,
    pub(crate) send: Arc<SendNote>,
}

type SendNote = dyn Fn(&[u8]) + Send + Sync;

impl Channel {
    /// The longest note, in bytes.
    pub const MAX_NOTE: usize = 16 << 10;

    /// The name of the worker at the other end, which may be this one.
    pub fn peer(&self) -> &str {
        &self.peer
    }

    /// This agent's devices of the plug-in's kind. No other may be touched on the peer's word.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// Sends a note. It never waits or calls the plug-in, and does nothing once the link has ended.
    ///
    /// # Panics
    /// If the note is longer than [`Self::MAX_NOTE`].
    pub fn send(&self, note: &[u8]) {
        assert!(note.len() <= Self::MAX_NOTE, "a note is too long");
        (self.send)(note);
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Channel").field(&self.peer).finish()
    }
}
