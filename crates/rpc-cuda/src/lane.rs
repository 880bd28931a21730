//! Threads for jobs that may block, so that callers, links and the progress thread never do.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};
use std::{mem, thread};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::driver::is_forked;

/// Allocates and opens memory, which calls wait for, and keeps the timers.
pub(crate) static SUPPLY: Lane = Lane::new("rpc-cuda-supply");
/// Frees and closes memory, which may wait for all work on the device.
pub(crate) static DISPOSAL: Lane = Lane::new("rpc-cuda-free");
/// Drops the owners of memory that was lent to us, which runs the user's code.
pub(crate) static OWNERS: Lane = Lane::new("rpc-cuda-owners");

/// A thread that runs jobs in the order in which they fall due. It starts with the first.
pub(crate) struct Lane {
    name: &'static str,
    state: Mutex<State>,
    news: Condvar,
}

struct State {
    jobs: BTreeMap<(Instant, u64), Box<dyn FnOnce() + Send>>,
    submitted: u64,
    finished: u64,
    started: bool,
}

impl Lane {
    const fn new(name: &'static str) -> Self {
        let state = State {
            jobs: BTreeMap::new(),
            submitted: 0,
            finished: 0,
            started: false,
        };
        Self {
            name,
            state: Mutex::new(state),
            news: Condvar::new(),
        }
    }

    pub(crate) fn run(&'static self, job: impl FnOnce() + Send + 'static) {
        self.run_after(Duration::ZERO, job);
    }

    pub(crate) fn run_after(&'static self, delay: Duration, job: impl FnOnce() + Send + 'static) {
        if is_forked() {
            return mem::forget(job);
        }
        let mut state = self.state.lock();
        state.submitted += 1;
        let key = (Instant::now() + delay, state.submitted);
        state.jobs.insert(key, Box::new(job));
        state.started = state.started || start_thread(self.name, || self.serve());
        self.news.notify_one();
    }

    /// Runs `job` once in each `period`, until it returns false.
    pub(crate) fn repeat(
        &'static self,
        period: Duration,
        mut job: impl FnMut() -> bool + Send + 'static,
    ) {
        self.run_after(period, move || {
            if job() {
                self.repeat(period, job);
            }
        });
    }

    pub(crate) fn is_idle(&self) -> bool {
        let state = self.state.lock();
        state.finished == state.submitted
    }

    fn serve(&self) {
        let mut state = self.state.lock();
        loop {
            match state.jobs.first_entry() {
                None => self.news.wait(&mut state),
                Some(next) if next.key().0 > Instant::now() => {
                    let due = next.key().0;
                    self.news.wait_until(&mut state, due);
                }
                Some(next) => {
                    let job = next.remove();
                    MutexGuard::unlocked(&mut state, || survive(job));
                    state.finished += 1;
                }
            }
        }
    }
}

/// Says whether it started. If not, the caller tries again with its next job.
pub(crate) fn start_thread(name: &str, body: impl FnOnce() + Send + 'static) -> bool {
    let started = thread::Builder::new().name(name.to_owned()).spawn(body);
    let failed = |error: &_| tracing::error!(%error, "cannot start the thread {name}");
    started.inspect_err(failed).is_ok()
}

/// Runs a job on a thread that must outlive it. The panic hook has reported any panic.
pub(crate) fn survive(job: impl FnOnce()) {
    _ = catch_unwind(AssertUnwindSafe(job));
}
