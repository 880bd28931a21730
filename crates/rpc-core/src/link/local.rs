//! The link between agents of one process: a queue, over which storage is handed as it is.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use crossbeam_queue::SegQueue;

use super::sleep::SleepFlag;
use super::{Attachments, Bell, Ends, Link, LinkError, Pace, Reader, Sink, Ticket};
use crate::id::Transport;
use crate::memory::OutOfMemory;
use crate::wire::Frame;

/// The most frames that one look delivers.
const BATCH: usize = 256;

/// One direction.
#[derive(Default)]
struct Queue {
    frames: SegQueue<Frame>,
    asleep: AtomicU32,
    bell: OnceLock<Bell>,
    closed: AtomicBool,
}

impl Queue {
    fn notify(&self) {
        if self.asleep.claim() {
            // `wait` only orders this read: the bell was set before the flag was raised.
            self.bell.wait().ring();
        }
    }
}

struct LocalLink {
    outgoing: Arc<Queue>,
    incoming: Arc<Queue>,
}

fn ends(outgoing: Arc<Queue>, incoming: Arc<Queue>) -> Ends {
    Ends {
        reader: Box::new(incoming.clone()),
        link: Arc::new(LocalLink { outgoing, incoming }),
    }
}

/// Both agents' ends of a new link.
pub(super) fn pair() -> (Ends, Ends) {
    let (there, back) = (Arc::<Queue>::default(), Arc::<Queue>::default());
    (ends(there.clone(), back.clone()), ends(back, there))
}

/// A link from an agent to itself.
pub(super) fn loopback() -> Ends {
    let queue = Arc::<Queue>::default();
    ends(queue.clone(), queue)
}

impl Link for LocalLink {
    fn transport(&self) -> Transport {
        Transport::Local
    }

    fn send(&self, mut frame: Frame, _: Pace) -> Result<Option<Ticket>, OutOfMemory> {
        for attachment in &mut frame.attachments {
            // A part of a storage is copied, or else it would bring the rest along.
            if !attachment.is_whole() || attachment.is_foreign() {
                attachment.snapshot()?;
            }
        }
        self.outgoing.frames.push(frame);
        self.outgoing.notify();
        Ok(None)
    }

    fn close(&self) {
        for queue in [&self.outgoing, &self.incoming] {
            queue.closed.store(true, Ordering::Release); // pairs with the load in `receive`
            queue.notify();
        }
    }
}

impl Reader for Arc<Queue> {
    fn receive(&mut self, sink: &mut Sink<'_>) -> Result<bool, LinkError> {
        // Read first, so that the frames sent before the link closed are all seen below.
        let closed = self.closed.load(Ordering::Acquire);
        let mut any = false;
        for mut frame in std::iter::from_fn(|| self.frames.pop()).take(BATCH) {
            let storages = frame
                .attachments
                .drain(..)
                .map(|attachment| attachment.storage)
                .collect();
            sink(&frame.bytes, Attachments::Here(storages))?;
            any = true;
        }
        if closed && !any {
            Err(LinkError::Closed)
        } else {
            Ok(any)
        }
    }

    fn set_asleep(&mut self, bell: &Bell, asleep: bool) -> io::Result<()> {
        self.bell.get_or_init(|| bell.clone());
        if asleep {
            self.asleep.raise()
        } else {
            self.asleep.lower()
        }
        Ok(())
    }
}
