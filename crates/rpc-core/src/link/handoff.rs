//! Who reads a link: whoever waits on it, or else the I/O thread.
//!
//! Waking a thread costs many times more than a round trip through shared memory, so the reader's
//! role belongs to no thread. It is a lock that is held for one look at the link.
//!
//! A link is awake or asleep. [`Handoff::poll`] wakes it, and obliges the caller to see to it that
//! [`Handoff::rest`] is called later. While the link is asleep, whatever comes in rings its bell, and
//! the I/O thread calls [`Handoff::answer`]. So nothing that comes in is left unread.

use std::sync::atomic::Ordering::Relaxed;
#[cfg(not(all(test, tensor_rpc_loom)))]
use {parking_lot::Mutex, std::sync::atomic::AtomicBool};

#[cfg(all(test, tensor_rpc_loom))]
use self::loom_model::{AtomicBool, Mutex};
use super::{Bell, LinkError, Reader, Sink};

/// How many looks one thread spends on a busy link before it leaves the rest to the I/O thread.
const ROUNDS: usize = 4;

pub(crate) struct Handoff {
    role: Mutex<Box<dyn Reader>>,
    /// Written only by the holder of the role.
    asleep: AtomicBool,
    bell: Bell,
}

impl Handoff {
    /// The link starts awake, so its owner must call [`Self::rest`].
    pub(crate) fn new(reader: Box<dyn Reader>, bell: Bell) -> Self {
        Self {
            role: Mutex::new(reader),
            asleep: AtomicBool::new(false),
            bell,
        }
    }

    #[inline]
    pub(crate) fn is_awake(&self) -> bool {
        !self.asleep.load(Relaxed)
    }

    /// Looks at the link once, unless another thread is doing so. True if anything had come in.
    #[inline]
    pub(crate) fn poll(&self, sink: &mut Sink<'_>) -> Result<bool, LinkError> {
        let Some(mut reader) = self.role.try_lock() else {
            return Ok(false);
        };
        if !self.is_awake() {
            self.asleep.store(false, Relaxed);
            reader.set_asleep(&self.bell, false)?;
        }
        reader.receive(sink)
    }

    /// Puts the link to sleep, and looks again. True if anything had come in.
    ///
    /// It does no harm while others still poll: their next look wakes the link again.
    pub(crate) fn rest(&self, sink: &mut Sink<'_>) -> Result<bool, LinkError> {
        let mut reader = self.role.lock();
        if self.asleep.swap(true, Relaxed) {
            return Ok(false);
        }
        self.drain_asleep(&mut **reader, sink)
    }

    /// Reads what rang the bell.
    pub(crate) fn answer(&self, sink: &mut Sink<'_>) -> Result<bool, LinkError> {
        let mut reader = self.role.lock();
        reader.acknowledge();
        match self.is_awake() {
            // A poller has taken over. Putting the link to sleep would make the next frame ring too.
            true => reader.receive(sink),
            false => self.drain_asleep(&mut **reader, sink),
        }
    }

    fn drain_asleep(
        &self,
        reader: &mut dyn Reader,
        sink: &mut Sink<'_>,
    ) -> Result<bool, LinkError> {
        reader.set_asleep(&self.bell, true)?;
        for round in 0..ROUNDS {
            if !reader.receive(sink)? {
                return Ok(round > 0);
            }
        }
        self.bell.ring();
        Ok(true)
    }
}

#[cfg(all(test, tensor_rpc_loom))]
#[path = "handoff_loom.rs"]
mod loom_model;
