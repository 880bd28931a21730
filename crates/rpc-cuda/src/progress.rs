//! The thread that polls marks, and tells those who wait for them.
//!
//! The driver's own callbacks would not do: they hold up their stream, and never come after an error.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rpc_core::device::{DeviceError, Pending};

use crate::Result;
use crate::driver::{Mark, Marks};
use crate::lane::{start_thread, survive};

/// How long it polls without a pause after any news. That covers a copy of a gibibyte on one GPU.
const SPIN: Duration = Duration::from_millis(2);
/// After that, it pauses for this share of the time since, up to the longest pause.
const PAUSE_SHARE: u32 = 16;
const LONGEST_PAUSE: Duration = Duration::from_millis(1);
/// How long it stays awake with nothing to poll, since calls tend to follow one another.
const LINGER: Duration = Duration::from_micros(200);

struct Watch {
    marks: Marks,
    error: Option<DeviceError>,
    then: Box<dyn FnOnce(Result<()>) + Send>,
}

struct Inbox {
    watches: Vec<Watch>,
    started: bool,
}

static INBOX: Mutex<Inbox> = Mutex::new(Inbox {
    watches: Vec::new(),
    started: false,
});
static NEWS: Condvar = Condvar::new();
static UNFINISHED: AtomicUsize = AtomicUsize::new(0);

/// Calls `then` once `marks` have passed or their device has failed: here, if that is already known.
/// It must not block. Those who wait for the same marks are called in the order in which they came.
pub(crate) fn after(marks: Marks, then: impl FnOnce(Result<()>) + Send + 'static) {
    if marks.have_passed() {
        return then(Ok(()));
    }
    UNFINISHED.fetch_add(1, Relaxed);
    let (error, then) = (None, Box::new(then));
    let mut inbox = INBOX.lock();
    inbox.watches.push(Watch { marks, error, then });
    inbox.started = inbox.started || start_thread("rpc-cuda-poll", run);
    drop(inbox);
    NEWS.notify_one();
}

/// Ends when `marks` have passed.
pub(crate) fn passed(marks: Marks) -> Pending<()> {
    let (sender, outcome) = promise();
    after(marks, move |passed| _ = sender.send(passed));
    outcome
}

/// The outcome of a job on one of this crate's threads, and where that job puts it.
pub(crate) fn promise<T: Send + 'static>() -> (oneshot::Sender<Result<T>>, Pending<T>) {
    let (sender, receiver) = oneshot::channel();
    let lost = |_| Err(DeviceError::Failed("a job of rpc-cuda panicked".to_owned()));
    (
        sender,
        Box::pin(async move { receiver.await.unwrap_or_else(lost) }),
    )
}

/// Whether nobody waits for a device.
pub(crate) fn is_idle() -> bool {
    UNFINISHED.load(Relaxed) == 0
}

fn run() {
    let (mut watches, mut last_news) = (Vec::new(), Instant::now());
    loop {
        let (mut inbox, quiet) = (INBOX.lock(), last_news.elapsed());
        if inbox.watches.is_empty() {
            if watches.is_empty() && quiet > LINGER {
                NEWS.wait(&mut inbox);
            } else if quiet > SPIN {
                NEWS.wait_for(&mut inbox, LONGEST_PAUSE.min(quiet / PAUSE_SHARE));
            }
        }
        let mut any_news = !inbox.watches.is_empty();
        watches.append(&mut inbox.watches);
        drop(inbox);

        poll(&mut watches);
        let is_over = |watch: &mut Watch| watch.error.is_some() || watch.marks.have_passed();
        for Watch { error, then, .. } in watches.extract_if(.., is_over) {
            survive(|| then(error.map_or(Ok(()), Err)));
            UNFINISHED.fetch_sub(1, Relaxed);
            any_news = true;
        }
        match any_news {
            true => last_news = Instant::now(),
            false => thread::yield_now(),
        }
    }
}

/// Asks the driver about each mark, except those behind one that has not passed.
fn poll(watches: &mut [Watch]) {
    let mut ahead: Vec<&Mark> = Vec::new();
    for Watch { marks, error, .. } in watches {
        for mark in marks.iter() {
            if ahead.iter().any(|earlier| earlier.precedes(mark)) {
                break;
            }
            match mark.poll() {
                Ok(true) => continue,
                Ok(false) => ahead.push(mark),
                Err(failure) => *error = Some(failure),
            }
            break;
        }
    }
}
