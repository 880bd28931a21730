//! The sending side of a TCP link: it writes at once, and queues what the system has no room for.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::MAX_FOLLOWING;
use super::cipher::Outlet;
use crate::id::Transport;
use crate::link::lanes::{Lanes, Setup};
use crate::link::record::{Kind, Record, span};
use crate::link::socket::Socket;
use crate::link::{Lane, Link, Pace, Ticket};
use crate::memory::OutOfMemory;
use crate::wire::{Attachment, Frame};

/// While other calls share the link, attachments above this size take the lanes. So do all, once
/// this much is waiting for the connection.
const CROWDED_FOLLOWING: usize = 128 << 10;
/// A batch leaves at this size, so that the peer works on it while the next one is made.
const BATCH: usize = 32 << 10;
/// Waiting records are kept in buffers of about this size, which are freed as they leave.
const CHUNK: usize = 64 << 10;
const MAX_PARTS: usize = 64;

pub(super) struct TcpLink {
    transport: Transport,
    pub(super) socket: Arc<Socket>,
    pub(super) lanes: Lanes,
    queue: Mutex<Queue>,
    /// `queue.waiting()`, readable without the lock.
    unsent: AtomicUsize,
    this: Weak<Self>,
}

/// What is yet to be written: what `outlet` holds, `chunks`, and then `tail`.
#[derive(Default)]
struct Queue {
    outlet: Outlet,
    chunks: VecDeque<Chunk>,
    tail: Vec<u8>,
    /// How much of the first of these has been written.
    written: usize,
    /// The bytes in them that have not.
    unsent: usize,
    last_transfer: u64,
    /// Whether a task is waiting for the socket to have room.
    draining: bool,
}

enum Chunk {
    Records(Vec<u8>),
    Attachment(Attachment),
    /// Ends a transfer. Until it is written, the transfer can be withdrawn.
    Verdict {
        transfer: u64,
        counts: [u8; 1],
    },
}

impl Chunk {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Records(bytes) => bytes,
            Self::Attachment(attachment) => attachment.bytes(),
            Self::Verdict { counts, .. } => counts,
        }
    }
}

impl Queue {
    #[inline]
    fn waiting(&self) -> usize {
        self.unsent + self.outlet.held()
    }

    #[inline]
    fn push_record(&mut self, record: Record<'_>) {
        if self.tail.len() >= CHUNK {
            self.seal_tail();
        }
        let parts = record.parts();
        let len: usize = parts.iter().map(|part| part.len()).sum();
        self.tail.extend_from_slice(&(len as u32).to_le_bytes());
        parts
            .iter()
            .for_each(|part| self.tail.extend_from_slice(part));
        self.unsent += 4 + len;
    }

    fn push_chunk(&mut self, chunk: Chunk) {
        self.seal_tail();
        self.unsent += chunk.bytes().len();
        self.chunks.push_back(chunk);
    }

    fn seal_tail(&mut self) {
        if !self.tail.is_empty() {
            self.chunks
                .push_back(Chunk::Records(std::mem::take(&mut self.tail)));
        }
    }

    /// Writes until all is written or the socket is full.
    fn write(&mut self, socket: &Socket) -> io::Result<()> {
        while self.outlet.flush(socket)? && self.unsent > 0 {
            let all = self.chunks.iter().map(Chunk::bytes).chain([&self.tail[..]]);
            let mut parts: SmallVec<_, 4> = all.take(MAX_PARTS).map(IoSlice::new).collect();
            parts[0].advance(self.written);
            let sent = self.outlet.send(socket, &parts)?;
            drop(parts);
            if sent == 0 {
                break;
            }
            (self.unsent, self.written) = (self.unsent - sent, self.written + sent);
            while let Some(chunk) = self
                .chunks
                .pop_front_if(|chunk| chunk.bytes().len() <= self.written)
            {
                self.written -= chunk.bytes().len();
            }
        }
        if self.unsent == 0 {
            self.tail.clear();
            self.written = 0;
        }
        Ok(())
    }

    fn discard(&mut self) {
        self.outlet.discard();
        (self.chunks, self.tail, self.written, self.unsent) = Default::default();
    }
}

impl TcpLink {
    pub(super) fn new(
        transport: Transport,
        socket: Arc<Socket>,
        outlet: Outlet,
        setup: Setup,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            transport,
            lanes: Lanes::new(setup, socket.clone()),
            socket,
            queue: Mutex::new(Queue {
                outlet,
                ..Queue::default()
            }),
            unsent: AtomicUsize::new(0),
            this: this.clone(),
        })
    }

    /// Flushes, if this thread has left anything unsent.
    #[inline]
    pub(super) fn catch_up(&self) {
        if self.unsent.load(Relaxed) > 0 {
            self.flush();
        }
    }

    fn write(&self, queue: &mut Queue) {
        if queue.write(&self.socket).is_err() {
            // The reader reports the end, after the frames that came before it.
            self.socket.shut_down();
            queue.discard();
        }
        self.unsent.store(queue.waiting(), Relaxed);
        if queue.waiting() > 0 && !std::mem::replace(&mut queue.draining, true) {
            let this = self.this.upgrade().expect("a borrowed link is alive");
            self.lanes.runtime.spawn(async move {
                if this.drain().await.is_err() {
                    this.socket.shut_down();
                }
            });
        }
    }

    async fn drain(&self) -> io::Result<()> {
        let socket = self.socket.watch_for_room()?;
        loop {
            socket.writable().await?.clear_ready();
            let mut queue = self.queue.lock();
            self.write(&mut queue);
            if queue.waiting() == 0 {
                // Under the lock, since the next such task registers the same socket.
                drop(socket);
                queue.draining = false;
                return Ok(());
            }
        }
    }
}

impl Link for TcpLink {
    fn transport(&self) -> Transport {
        self.transport
    }

    fn is_encrypted(&self) -> bool {
        self.queue.lock().outlet.0.is_some()
    }

    fn send(&self, mut frame: Frame, pace: Pace) -> Result<Option<Ticket>, OutOfMemory> {
        if frame.attachments.is_empty() {
            let mut queue = self.queue.lock();
            queue.push_record(Record::new(Kind::Frame, 0, &[], &frame.bytes));
            match pace == Pace::Batched && queue.waiting() < BATCH || queue.draining {
                true => self.unsent.store(queue.waiting(), Relaxed),
                false => self.write(&mut queue),
            }
            return Ok(None);
        }

        frame.snapshot_foreign()?;
        let spans: Vec<_> = frame
            .attachments
            .iter()
            .map(|bytes| span(0, bytes.len()))
            .collect();
        let most = if pace == Pace::Alone {
            MAX_FOLLOWING
        } else {
            CROWDED_FOLLOWING
        };
        let mut queue = self.queue.lock();
        queue.last_transfer += 1;
        let transfer = queue.last_transfer;
        if frame.attached() > most || queue.waiting() > CROWDED_FOLLOWING {
            queue.push_record(Record::new(Kind::Laned, transfer, &spans, &frame.bytes));
            self.write(&mut queue);
            self.lanes
                .send(transfer, std::mem::take(&mut frame.attachments));
            return Ok(Some(Ticket(transfer)));
        }
        queue.push_record(Record::new(Kind::Frame, transfer, &spans, &frame.bytes));
        frame
            .attachments
            .drain(..)
            .for_each(|bytes| queue.push_chunk(Chunk::Attachment(bytes)));
        queue.push_chunk(Chunk::Verdict {
            transfer,
            counts: [1],
        });
        self.write(&mut queue);
        Ok((queue.waiting() > 0).then_some(Ticket(transfer)))
    }

    fn close(&self) {
        self.socket.shut_down();
        self.lanes.close();
        self.queue.lock().discard();
    }

    fn withdraw(&self, Ticket(number): Ticket) -> bool {
        let mut queue = self.queue.lock();
        if self.lanes.withdraw(number) {
            queue.push_record(Record::new(Kind::Withdrawn, number, &[], &[]));
            self.write(&mut queue);
            return true;
        }
        queue.chunks.iter_mut().any(|chunk| match chunk {
            Chunk::Verdict { transfer, counts } if *transfer == number => {
                *counts = [0];
                true
            }
            _ => false,
        })
    }

    fn flush(&self) {
        self.write(&mut self.queue.lock());
    }

    fn socket(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }

    fn backlog(&self) -> usize {
        self.lanes.backlog() + self.unsent.load(Relaxed)
    }

    fn add_lane(&self, lane: Lane) {
        self.lanes.add(lane);
    }
}
