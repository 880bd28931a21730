//! The sending side of a shared-memory link.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::oneshot;

use super::fill::{self, Fill};
use super::ring::Producer;
use super::ring_memory::Ring;
use crate::clock::Moment;
use crate::device::Storage;
use crate::id::Transport;
use crate::link::lanes::{Lanes, Setup};
use crate::link::record::{Kind, Record, Span, span};
use crate::link::sleep::SleepFlag;
use crate::link::socket::Socket;
use crate::link::{Lane, Link, Pace, Ticket};
use crate::memory::{Buffer, OutOfMemory, Segment};
use crate::wire::{Attachment, Frame, MAX_ATTACHMENTS};

/// A batch is published at this size. Each publication takes a cache line from a polling reader.
const BATCH: usize = 4 << 10;

pub(super) struct ShmLink {
    pub(super) segment: Arc<Segment>,
    pub(super) socket: Arc<Socket>,
    pub(super) lanes: Lanes,
    /// The peer's transfers that are being copied. `None` once the link is closed.
    pub(super) awaited: Mutex<Option<FxHashMap<u64, oneshot::Sender<Vec<Storage>>>>>,
    outgoing: Mutex<Outgoing>,
    ring: Ring,
    /// Whether a flush may have anything to do.
    unsent: AtomicBool,
    /// The bytes in `outgoing.overflow`.
    overflowed: AtomicUsize,
    /// The counterpart of the ring's `adopted`: what has been put into blocks for the peer.
    offered: AtomicUsize,
    this: Weak<Self>,
}

struct Outgoing {
    producer: Producer,
    /// Records that wait for room in the ring.
    overflow: VecDeque<Vec<u8>>,
    last_transfer: u64,
    /// Our transfers that are being copied, and have not been withdrawn.
    filling: FxHashSet<u64>,
}

impl Outgoing {
    fn next_transfer(&mut self) -> u64 {
        self.last_transfer += 1;
        self.last_transfer
    }
}

impl ShmLink {
    pub(super) fn new(
        segment: Arc<Segment>,
        producer: Producer,
        socket: Arc<Socket>,
        setup: Setup,
    ) -> Arc<Self> {
        let ring = producer.ring.clone();
        let outgoing = Outgoing {
            producer,
            overflow: VecDeque::new(),
            last_transfer: 0,
            filling: FxHashSet::default(),
        };
        Arc::new_cyclic(|this| Self {
            segment,
            lanes: Lanes::new(setup, socket.clone()),
            socket,
            awaited: Mutex::new(Some(FxHashMap::default())),
            outgoing: Mutex::new(outgoing),
            ring,
            unsent: AtomicBool::new(false),
            overflowed: AtomicUsize::new(0),
            offered: Default::default(),
            this: this.clone(),
        })
    }

    /// Makes the peer's I/O thread look at the link.
    pub(super) fn ring_bell(&self) {
        // A full socket has rung already, and a broken one is the reader's to report.
        let _ = self.socket.send(&[IoSlice::new(&[0])]);
    }

    /// Runs `write` on the ring, publishes what it wrote, and wakes the peer if it sleeps.
    fn writing<T>(&self, write: impl FnOnce(&mut Outgoing) -> T) -> T {
        self.writing_at(Pace::Crowded, write)
    }

    #[inline]
    fn writing_at<T>(&self, pace: Pace, write: impl FnOnce(&mut Outgoing) -> T) -> T {
        let mut outgoing = self.outgoing.lock();
        for owed in self.segment.take_owed().chunks(MAX_ATTACHMENTS) {
            let spans: Vec<_> = owed
                .iter()
                .map(|range| span(range.start, range.len()))
                .collect();
            self.post(&mut outgoing, Record::new(Kind::Returned, 0, &spans, &[]));
        }
        let result = write(&mut outgoing);
        let waits = pace == Pace::Batched && outgoing.producer.unpublished() < BATCH;
        let published = !waits && outgoing.producer.publish();
        self.unsent
            .store(waits || !outgoing.overflow.is_empty(), Relaxed);
        drop(outgoing);
        if published && self.ring.control().asleep.claim() {
            self.ring_bell();
        }
        result
    }

    #[inline]
    fn post(&self, outgoing: &mut Outgoing, record: Record<'_>) {
        let parts = record.parts();
        if !outgoing.overflow.is_empty() || !outgoing.producer.push(&parts) {
            let bytes = parts.concat();
            self.overflowed.fetch_add(bytes.len(), Relaxed);
            outgoing.overflow.push_back(bytes);
        }
    }

    /// Flushes, if this thread has left anything unsent.
    #[inline]
    pub(super) fn catch_up(&self) {
        if self.unsent.load(Relaxed) {
            self.flush();
        }
    }

    /// Sends attachments that found no room in the segment.
    fn send_by_lanes(&self, mut frame: Frame) -> Result<Option<Ticket>, OutOfMemory> {
        frame.snapshot_foreign()?;
        let spans: Vec<_> = frame
            .attachments
            .iter()
            .map(|bytes| span(0, bytes.len()))
            .collect();
        Ok(Some(self.writing(|outgoing| {
            let transfer = outgoing.next_transfer();
            self.post(
                outgoing,
                Record::new(Kind::Laned, transfer, &spans, &frame.bytes),
            );
            self.lanes
                .send(transfer, std::mem::take(&mut frame.attachments));
            Ticket(transfer)
        })))
    }

    /// Sends the frame ahead, and copies its attachments on the agent's threads.
    fn send_while_filling(&self, frame: &[u8], fill: Fill, bytes: usize) -> Ticket {
        let transfer = self.writing(|outgoing| {
            let transfer = outgoing.next_transfer();
            outgoing.filling.insert(transfer);
            self.post(outgoing, Record::new(Kind::Filling, transfer, &[], frame));
            transfer
        });
        let this = self.this.upgrade().expect("a borrowed link is alive");
        self.lanes.runtime.spawn(async move {
            let link = this.clone();
            let filled = fill
                .in_parallel(move || link.outgoing.lock().filling.contains(&transfer))
                .await;
            this.writing(
                |outgoing| match (outgoing.filling.remove(&transfer), filled) {
                    (true, Some(blocks)) => {
                        this.post(
                            outgoing,
                            Record::new(Kind::Filled, transfer, &hand_over(blocks), &[]),
                        );
                    }
                    (wanted, _) => {
                        this.offered.fetch_sub(bytes, Relaxed);
                        if wanted {
                            this.post(outgoing, Record::new(Kind::Filled, transfer, &[], &[]));
                        }
                    }
                },
            );
        });
        Ticket(transfer)
    }
}

fn hand_over(blocks: Vec<Buffer>) -> Vec<Span> {
    let place = |buffer: Buffer| {
        let len = buffer.len();
        span(
            buffer
                .into_block()
                .expect("filled buffers are blocks")
                .hand_over(),
            len,
        )
    };
    blocks.into_iter().map(place).collect()
}

impl Link for ShmLink {
    fn transport(&self) -> Transport {
        Transport::SharedMemory
    }

    fn send(&self, mut frame: Frame, mut pace: Pace) -> Result<Option<Ticket>, OutOfMemory> {
        let mut spans = Vec::new();
        if !frame.attachments.is_empty() {
            let (bytes, foreign) = (
                frame.attached(),
                frame.attachments.iter().any(Attachment::is_foreign),
            );
            let Some(fill) = Fill::plan(&self.segment, &mut frame.attachments) else {
                return self.send_by_lanes(frame);
            };
            if fill.len() > fill::AT_ONCE && !foreign {
                self.offered.fetch_add(bytes, Relaxed);
                return Ok(Some(self.send_while_filling(&frame.bytes, fill, bytes)));
            }
            let blocks = match foreign && fill.len() >= fill::WORTH_HELP {
                true => fill.with_help(&self.lanes.runtime),
                false => fill.at_once(),
            };
            spans = hand_over(blocks.ok_or(OutOfMemory(bytes))?);
            self.offered.fetch_add(bytes, Relaxed);
            // The next call may be slow to copy too.
            pace = Pace::Crowded;
        }
        self.writing_at(pace, |outgoing| {
            self.post(outgoing, Record::new(Kind::Frame, 0, &spans, &frame.bytes))
        });
        Ok(None)
    }

    fn close(&self) {
        self.socket.shut_down();
        self.lanes.close();
        self.segment.close();
        self.awaited.lock().take();
        self.outgoing.lock().filling.clear();
    }

    fn withdraw(&self, Ticket(transfer): Ticket) -> bool {
        self.writing(|outgoing| {
            let stopped = outgoing.filling.remove(&transfer) || self.lanes.withdraw(transfer);
            if stopped {
                self.post(outgoing, Record::new(Kind::Withdrawn, transfer, &[], &[]));
            }
            stopped
        })
    }

    fn flush(&self) {
        self.writing(
            |Outgoing {
                 producer, overflow, ..
             }| {
                while let Some(record) = overflow.pop_front_if(|record| producer.push(&[record])) {
                    self.overflowed.fetch_sub(record.len(), Relaxed);
                }
            },
        );
    }

    fn backlog(&self) -> usize {
        let adopted = self.ring.control().adopted.load(Relaxed);
        self.lanes.backlog()
            + self.offered.load(Relaxed).saturating_sub(adopted)
            + self.overflowed.load(Relaxed)
    }

    fn allocate(&self, len: usize) -> Option<Buffer> {
        let mut block = self.segment.allocate(len)?;
        block.populate(0..len).ok()?;
        block.show_to_users();
        let mut buffer = Buffer::from_block(block, len);
        buffer.as_mut_slice().fill(0);
        Some(buffer)
    }

    fn add_lane(&self, lane: Lane) {
        self.lanes.add(lane);
    }

    fn age(&self, now: Moment) {
        // Tells the peer of dropped blocks, if no frame has done so.
        self.flush();
        self.segment.age(now);
    }
}
