//! Turns the end of queued work into a future, on a thread that sleeps when nobody waits.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use futures::channel::oneshot;
use rpc_core::device::{DeviceError, Pending};
use rpc_sim_streams::Mark;

use super::ENGINE;

/// How soon work behind a gate is tried again.
const RETRY: Duration = Duration::from_millis(1);

type Waiter = (Mark, oneshot::Sender<()>);

static BROKEN: AtomicBool = AtomicBool::new(false);

static WAITERS: LazyLock<Sender<Waiter>> = LazyLock::new(|| {
    let (sender, arrivals) = mpsc::channel();
    thread::spawn(move || {
        let mut waiting: Vec<Waiter> = Vec::new();
        loop {
            waiting.extend(match waiting.is_empty() {
                true => arrivals.recv().ok(),
                false => arrivals.recv_timeout(RETRY).ok(),
            });
            waiting.extend(arrivals.try_iter());
            for (_, waiter) in waiting.extract_if(.., |(mark, _)| has_finished(mark)) {
                // The future may have been dropped.
                let _ = waiter.send(());
            }
        }
    });
    sender
});

/// Runs as much of `mark` as can run, and says whether that was all of it.
pub(super) fn has_finished(mark: &Mark) -> bool {
    ENGINE.advance(mark);
    ENGINE.query(mark)
}

/// Ends when `mark` has finished, or the devices have broken.
pub(super) fn finished(mark: Mark) -> Pending<()> {
    let (waiter, done) = oneshot::channel();
    WAITERS.send((mark, waiter)).expect("the thread never ends");
    Box::pin(async {
        done.await.expect("every waiter is told");
        health()
    })
}

pub(super) fn health() -> Result<(), DeviceError> {
    match BROKEN.load(SeqCst) {
        true => Err(DeviceError::Failed("the sim devices are broken".into())),
        false => Ok(()),
    }
}

pub(super) fn break_devices() {
    // First, so that whoever sees dropped work as finished also sees the error.
    BROKEN.store(true, SeqCst);
    ENGINE.halt();
}
