//! Checks with loom that no order of pollers, sender and I/O thread leaves a frame unread.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub(super) use loom::sync::atomic::AtomicBool;
use loom::sync::atomic::AtomicU32;
use loom::sync::{Arc, MutexGuard};
use loom::thread;

use super::Handoff;
use crate::link::sleep::SleepFlag;
use crate::link::{Bell, LinkError, Reader, Sink, Tower};

/// loom's mutex, with the interface of parking_lot's.
pub(super) struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub(super) fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }

    pub(super) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock().ok()
    }
}

/// A ring reduced to its counters, with the orderings of the real one.
#[derive(Default)]
struct Ring {
    written: AtomicU32,
    read: AtomicU32,
    asleep: AtomicU32,
    rung: AtomicBool,
}

impl Reader for Arc<Ring> {
    fn receive(&mut self, _: &mut Sink<'_>) -> Result<bool, LinkError> {
        let written = self.written.load(Acquire);
        Ok(self.read.swap(written, Relaxed) != written)
    }

    fn set_asleep(&mut self, _: &Bell, asleep: bool) -> io::Result<()> {
        if asleep {
            self.asleep.raise()
        } else {
            self.asleep.lower()
        }
        Ok(())
    }
}

fn no_frame_is_left_unread(frames: u32, pollers: usize) {
    let bell = Tower::new().unwrap().0.bell(0);
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let ring = Arc::new(Ring::default());
        let handoff = Arc::new(Handoff::new(Box::new(ring.clone()), bell.clone()));
        let answer = |ring: &Ring, handoff: &Handoff| {
            if ring.rung.swap(false, Acquire) {
                handoff.answer(&mut |_, _| Ok(())).unwrap();
            }
        };
        let mut threads: Vec<_> = (0..pollers)
            .map(|_| {
                let (ring, handoff) = (ring.clone(), handoff.clone());
                thread::spawn(move || {
                    handoff.poll(&mut |_, _| Ok(())).unwrap();
                    handoff.rest(&mut |_, _| Ok(())).unwrap();
                    answer(&ring, &handoff);
                })
            })
            .collect();
        for frame in 1..=frames {
            ring.written.store(frame, Release);
            if ring.asleep.claim() {
                // Not a store, which loom would let the swap in `answer` overwrite without seeing it.
                ring.rung.swap(true, Release);
            }
        }
        threads.drain(..).for_each(|thread| thread.join().unwrap());
        answer(&ring, &handoff);
        assert_eq!(ring.read.load(Relaxed), frames);
        assert!(ring.asleep.claim(), "the next frame would not ring");
    });
}

#[test]
fn a_poller_that_leaves_loses_no_frame() {
    no_frame_is_left_unread(2, 1);
}

#[test]
fn two_pollers_that_leave_lose_no_frame() {
    no_frame_is_left_unread(1, 2);
}
