//! Checks with loom that the ring tears, loses and repeats no record, and leaves neither side asleep for good.

#[expect(dead_code, reason = "the link uses the rest")]
#[path = "ring.rs"]
mod ring;

use loom::sync::{Arc, Notify};
use loom::thread;

use self::ring::{Consumer, Producer};
use self::ring_memory::{MAX_RECORD, Ring};
use crate::link::sleep::SleepFlag;

/// A ring of eight lines, in which loom sees every access.
#[allow(unsafe_code)]
mod ring_memory {
    use std::cell::UnsafeCell;
    use std::sync::Arc;
    use std::sync::atomic::Ordering::Relaxed;

    pub(super) use loom::sync::atomic::{AtomicU32, AtomicUsize};

    use super::ring::{Control, LINE, WORD};

    pub(super) const CAPACITY: usize = 8 * LINE;
    pub(super) const MAX_RECORD: usize = 3 * LINE - WORD;

    #[derive(Clone)]
    pub(super) struct Ring(Arc<Memory>);

    struct Memory {
        control: Control,
        lines: [Line; CAPACITY / LINE],
        bytes: UnsafeCell<[u8; CAPACITY]>,
    }

    // SAFETY: loom runs one thread at a time.
    unsafe impl Sync for Memory {}

    #[derive(Default)]
    struct Line {
        word: AtomicUsize,
        /// Stands for its bytes, so that loom reports a race on them.
        contents: loom::cell::UnsafeCell<()>,
    }

    impl Ring {
        pub(super) fn new() -> Self {
            let (control, lines) = Default::default();
            Self(Arc::new(Memory {
                control,
                lines,
                bytes: UnsafeCell::new([0; CAPACITY]),
            }))
        }

        pub(super) fn control(&self) -> &Control {
            &self.0.control
        }

        pub(super) fn word(&self, position: usize) -> &AtomicUsize {
            &self.lines(position, 0)[0].word
        }

        pub(super) fn prefetch(&self, _position: usize, _len: usize, _to_write: bool) {}

        pub(super) unsafe fn write(&self, position: usize, parts: &[&[u8]]) {
            let record = parts.concat();
            for (index, line) in self.lines(position, record.len()).iter().enumerate() {
                line.contents.with_mut(|_| ());
                if index > 0 {
                    // A long record runs over the words of its later lines.
                    line.word.store(record[0].into(), Relaxed);
                }
            }
            // SAFETY: loom has just found no race, and the model keeps no record that it has read.
            let bytes = unsafe { &mut *self.0.bytes.get() };
            bytes[position % CAPACITY + WORD..][..record.len()].copy_from_slice(&record);
        }

        pub(super) unsafe fn read(&self, position: usize, len: usize) -> &[u8] {
            (self.lines(position, len).iter()).for_each(|line| line.contents.with(|_| ()));
            // SAFETY: as in `write`.
            let bytes = unsafe { &*self.0.bytes.get() };
            &bytes[position % CAPACITY + WORD..][..len]
        }

        fn lines(&self, position: usize, len: usize) -> &[Line] {
            &self.0.lines[position % CAPACITY / LINE..][..(WORD + len).div_ceil(LINE)]
        }
    }
}

/// Sends batches of records of these lengths. Both sides sleep as the link does, so loom reports a lost
/// wake-up as a deadlock.
fn all_arrive(batches: &'static [&'static [usize]]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(move || {
        let (ring, has_room, has_news) = (
            Ring::new(),
            Arc::new(Notify::new()),
            Arc::new(Notify::new()),
        );
        let (mut producer, mut consumer) = (Producer::new(ring.clone()), Consumer::new(ring));
        let (room, news) = (has_room.clone(), has_news.clone());
        let sender = thread::spawn(move || {
            let publish = |producer: &mut Producer| {
                if producer.publish() && producer.ring.control().asleep.claim() {
                    news.notify();
                }
            };
            let mut numbers = 1..;
            for batch in batches {
                for (&len, number) in batch.iter().zip(&mut numbers) {
                    while !producer.push(&[&vec![number; len]]) {
                        publish(&mut producer);
                        room.wait();
                    }
                }
                publish(&mut producer);
            }
        });

        let mut is_asleep = false;
        for (len, number) in batches.concat().into_iter().zip(1..) {
            loop {
                if let Some(record) = consumer.next().unwrap() {
                    assert_eq!(record, vec![number; len]);
                    break;
                }
                if consumer.report() {
                    has_room.notify();
                }
                match std::mem::take(&mut is_asleep) {
                    true => has_news.wait(),
                    false => {
                        consumer.ring.control().asleep.raise();
                        is_asleep = true;
                    }
                }
            }
        }
        assert_eq!(consumer.next().unwrap(), None);
        sender.join().unwrap();
    });
}

#[test]
fn a_batch_is_seen_whole_or_not_at_all() {
    all_arrive(&[&[1, 100], &[1, 1]]);
}

#[test]
fn a_full_ring_goes_round_once_the_consumer_has_left_its_start() {
    all_arrive(&[&[MAX_RECORD], &[MAX_RECORD], &[MAX_RECORD], &[1]]);
}

#[test]
fn a_batch_goes_round_the_end() {
    all_arrive(&[&[100, MAX_RECORD], &[100, 100, 1]]);
}
