//! The values that this worker owns, and the references that it holds.
//!
//! - `books` drives the [`Ledger`], which counts references, over the links
//! - a `cell` has one `value`, and gives calls their turns on it
//! - `queueing` takes a call that has come in to its cell, in its caller's order
//!
//! The ledger's lock is taken last of all, and nothing is dropped or sent under it.

mod books;
mod cell;
mod queueing;
mod value;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use tokio::runtime::Handle;

pub(super) use self::books::Receiving;
pub(crate) use self::cell::Access;
pub use self::cell::Mode;
pub(super) use self::cell::{Cell, Turn};
pub(super) use self::queueing::Convoys;
use self::value::Reaper;
pub use self::value::{Encoder, Value};
use super::Hub;
use crate::error::CallErrorKind;
use crate::id::{Seat, ValueKey, WorkerInfo};
use crate::peer::Ledger;
use crate::wire::Reference;

type Books = Ledger<Arc<Cell>, Vec<Reference>, CallErrorKind>;

pub(super) struct Refs {
    pub(super) group: u64,
    ledger: Mutex<Books>,
    /// Whether the ledger may have a letter for the I/O thread to send.
    pub(super) has_mail: AtomicBool,
    /// Whether any call may be waiting for its turn on a value.
    has_queues: AtomicBool,
    reaper: Arc<Reaper>,
}

impl Refs {
    pub(super) fn new(group: u64, own: Seat, user_runtime: Handle) -> Self {
        Self {
            group,
            ledger: Mutex::new(Ledger::new(own)),
            has_mail: AtomicBool::new(false),
            has_queues: AtomicBool::new(false),
            reaper: Reaper::new(user_runtime),
        }
    }
}

/// One reference, as its owner counts them. All clones of a handle share one.
pub(crate) struct Hold {
    pub(crate) hub: Arc<Hub>,
    pub(crate) owner: Seat,
    pub(crate) key: ValueKey,
    /// Whether a binding's call to make the value has timed out, and runs on.
    pub(crate) is_late: AtomicBool,
}

impl Hold {
    /// The first reference to a value that is yet to be made.
    pub(super) fn new(hub: &Arc<Hub>, owner: Seat) -> Arc<Self> {
        let key = match hub.is_inherited() {
            true => ValueKey::default(),
            false => hub.refs.ledger.lock().name_value(owner),
        };
        Self::of(hub, owner, key)
    }

    fn of(hub: &Arc<Hub>, owner: Seat, key: ValueKey) -> Arc<Self> {
        let (hub, is_late) = (hub.clone(), AtomicBool::new(false));
        Arc::new(Self {
            hub,
            owner,
            key,
            is_late,
        })
    }

    pub(crate) fn owner(&self) -> &WorkerInfo {
        &self.hub.at(self.owner).info
    }

    pub(crate) fn group(&self) -> u64 {
        self.hub.refs.group
    }

    pub(crate) fn to_reference(self: &Arc<Self>) -> Reference {
        Reference {
            group: self.group(),
            owner: self.owner,
            key: self.key,
            pin: Some(self.clone()),
        }
    }

    pub(crate) fn from_reference(reference: Reference) -> Option<Arc<Self>> {
        reference.pin?.downcast().ok()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // It has no effects, so it is safe under any lock.
        if !self.hub.is_inherited() {
            (self.hub).with_ledger(|ledger| ledger.release(self.owner, self.key));
        }
    }
}
