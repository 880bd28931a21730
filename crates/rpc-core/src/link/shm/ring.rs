//! A ring of records in shared memory, with one producer and one consumer.
//!
//! Each record starts on a cache line with a word that holds its length. The consumer polls that very
//! word, so one cache miss brings both the news and the first bytes. Zero means "not yet": before the
//! producer publishes a record, it zeroes the word of the next one. Records are published in batches by
//! holding back the first one's word. Its upper half then tells the batch's size, so that the consumer can
//! fetch all of it at once.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;

use super::ring_memory::{AtomicU32, AtomicUsize, CAPACITY, MAX_RECORD, Ring};
use crate::link::sleep::SleepFlag;
use crate::wire::Malformed;
#[cfg(memfd)]
use {
    crate::memory::{Segment, Side},
    std::sync::Arc,
};

pub(super) const LINE: usize = 64;
/// How far ahead lines are fetched.
const AHEAD: usize = 8 << 10;
pub(super) const WORD: usize = size_of::<usize>();
/// In place of a length: the next record is at the start of the ring.
const WRAP: usize = usize::MAX;
/// The consumer reports its position only this often, which keeps that line quiet.
const REPORT_EVERY: usize = CAPACITY / 16;
// So an empty ring has room for any record, even after skipping almost as much at the end.
const _: () = assert!(2 * slot(MAX_RECORD) + REPORT_EVERY + LINE <= CAPACITY);

const fn slot(len: usize) -> usize {
    (WORD + len).next_multiple_of(LINE)
}

/// The shared state of one ring. All zeros is its initial value.
#[derive(Default)]
#[repr(C)]
pub(super) struct Control {
    /// Released by the consumer; acquired by the producer before it overwrites anything.
    consumed: CachePadded<AtomicUsize>,
    /// Raised by the consumer, claimed by the producer.
    pub(super) asleep: CachePadded<AtomicU32>,
    /// Raised by the producer when the ring is full, claimed by the consumer.
    wants_room: CachePadded<AtomicU32>,
    /// How many bytes in blocks the consumer has taken over.
    pub(super) adopted: CachePadded<AtomicUsize>,
}

/// This side's ends of the two rings. Call it once for each side of a new segment.
#[cfg(memfd)]
pub(super) fn open(segment: &Arc<Segment>, side: Side) -> (Producer, Consumer) {
    let ours = usize::from(side == Side::Guest);
    (
        Producer::new(Ring::new(segment, ours)),
        Consumer::new(Ring::new(segment, 1 - ours)),
    )
}

pub(super) struct Producer {
    pub(super) ring: Ring,
    position: usize,
    /// The consumer's position when it was last looked up.
    consumed: usize,
    /// The position and the word of the first record that is not yet published.
    held: Option<(usize, usize)>,
}

impl Producer {
    pub(super) fn new(ring: Ring) -> Self {
        Self {
            ring,
            position: 0,
            consumed: 0,
            held: None,
        }
    }

    /// How many bytes have been written and not published.
    #[inline]
    pub(super) fn unpublished(&self) -> usize {
        self.held
            .map_or(0, |(position, _)| self.position - position)
    }

    /// Shows the consumer all that has been written. False if that was nothing.
    #[inline]
    pub(super) fn publish(&mut self) -> bool {
        // Pairs with the load in `next`.
        let Some((position, word)) = self.held.take() else {
            return false;
        };
        let batch = (self.position - position) << u32::BITS;
        self.ring.word(position).store(word | batch, Release);
        true
    }

    /// Writes `parts` as one record. If there is no room, asks the consumer to say when there is.
    #[inline]
    pub(super) fn push(&mut self, parts: &[&[u8]]) -> bool {
        let len = parts.iter().map(|part| part.len()).sum();
        assert!(0 < len && len <= MAX_RECORD);
        let until_end = CAPACITY - self.position % CAPACITY;
        let start = self.position + if slot(len) > until_end { until_end } else { 0 };
        let end = start + slot(len);
        if !self.has_room_until(end + LINE) {
            return false;
        }
        self.ring.word(end).store(0, Relaxed);
        // SAFETY: the slot lies within the ring, and the consumer has left it.
        unsafe { self.ring.write(start, parts) };
        let mut word = len;
        if start != self.position {
            self.ring
                .word(start)
                .store(std::mem::replace(&mut word, WRAP), Relaxed);
        }
        match self.held {
            Some(_) => self.ring.word(self.position).store(word, Relaxed),
            None => self.held = Some((self.position, word)),
        }
        // The consumer's cache still has the lines ahead, from the last time round.
        self.ring.prefetch(end + AHEAD, slot(len).min(AHEAD), true);
        self.position = end;
        true
    }

    #[inline]
    fn has_room_until(&mut self, end: usize) -> bool {
        let Self { ring, consumed, .. } = self;
        let fits = |consumed: usize| end.wrapping_sub(consumed) <= CAPACITY;
        if fits(*consumed) {
            return true;
        }
        *consumed = ring.control().consumed.load(Acquire);
        if !fits(*consumed) {
            ring.control().wants_room.raise();
            *consumed = ring.control().consumed.load(Acquire);
        }
        fits(*consumed)
    }
}

pub(super) struct Consumer {
    pub(super) ring: Ring,
    position: usize,
    reported: usize,
}

impl Consumer {
    pub(super) fn new(ring: Ring) -> Self {
        Self {
            ring,
            position: 0,
            reported: 0,
        }
    }

    /// The next record. Its room is given back by a later [`Self::report`].
    #[inline]
    pub(super) fn next(&mut self) -> Result<Option<&[u8]>, Malformed> {
        let mut word = self.ring.word(self.position).load(Acquire);
        if word == WRAP {
            self.position = self.position.next_multiple_of(CAPACITY);
            word = self.ring.word(self.position).load(Acquire);
        }
        let (len, batch) = (word as u32 as usize, word >> u32::BITS);
        if len == 0 {
            return Ok(None);
        }
        let start = self.position;
        if len > MAX_RECORD || start % CAPACITY + slot(len) > CAPACITY {
            return Err(Malformed("its record does not fit the ring"));
        }
        self.position += slot(len);
        let coming = slot(len).max(batch.min(AHEAD));
        self.ring.prefetch(start + LINE, coming - LINE, false);
        // SAFETY: the record lies within the ring. The producer leaves it alone until `report`, which
        // cannot be called during this borrow. That the peer keeps to this rests on trust in members.
        Ok(Some(unsafe { self.ring.read(start, len) }))
    }

    /// Gives back the room of the records read. True if the producer must be told.
    #[inline]
    pub(super) fn report(&mut self) -> bool {
        if self.position - self.reported < REPORT_EVERY {
            return false;
        }
        self.reported = self.position;
        self.ring.control().consumed.store(self.position, Release);
        self.ring.control().wants_room.claim()
    }
}

#[cfg(all(test, memfd))]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;
    use crate::link::shm::ring_memory::HEAD;

    fn ring() -> (Producer, Consumer) {
        let segment = Segment::create(HEAD, 0).unwrap();
        (
            open(&segment, Side::Creator).0,
            open(&segment, Side::Guest).1,
        )
    }

    proptest! {
        #![proptest_config(crate::seeded(48))]

        #[test]
        fn records_come_out_whole_and_in_order_and_a_full_ring_asks_for_room(
            steps in prop::collection::vec((prop_oneof![1..200usize, 1..=MAX_RECORD], 0..4usize), 1..120),
        ) {
            let (mut producer, mut consumer) = ring();
            let mut expected = VecDeque::new();
            for (number, (len, reads)) in steps.into_iter().enumerate() {
                let record = vec![number as u8 | 1; len];
                let (first, second) = record.split_at(len / 3);
                if !producer.push(&[first, second]) {
                    producer.publish();
                    while let Some(record) = consumer.next().unwrap() {
                        prop_assert!(Some(record) == expected.pop_front().as_deref());
                    }
                    prop_assert!(consumer.report());
                    prop_assert!(producer.push(&[first, second]));
                }
                expected.push_back(record);
                for _ in 1..reads {
                    producer.publish();
                    prop_assert!(consumer.next().unwrap() == expected.pop_front().as_deref());
                    consumer.report();
                }
            }
        }
    }

    #[test]
    fn a_length_that_leaves_the_ring_is_refused() {
        for (position, len) in [(0, MAX_RECORD + 1), (0, WRAP), (CAPACITY - LINE, LINE)] {
            let (producer, mut consumer) = ring();
            producer.ring.word(position).store(len, Release);
            consumer.position = position;
            assert!(consumer.next().is_err());
        }
    }
}
