//! The threads that complete futures, and so run their callbacks.
//!
//! One thread does all the work, since more would only contend for the GIL. But a callback may block.
//! So there is always a spare thread, which takes over once nothing has been started for a while.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use pyo3::prelude::*;

use crate::interpreter;

const STALLED: Duration = Duration::from_millis(1);
/// A thread ends after this long without work.
const LINGER: Duration = Duration::from_secs(10);
/// What the main thread has, since callbacks are ordinary user code.
const STACK: usize = 8 << 20;

pub(crate) trait Task: Send + Sync {
    /// Whether it still needs doing. It is asked without the GIL.
    fn is_due(&self) -> bool;

    fn run(&self, py: Python<'_>);
}

/// Keeps objects alive for a thread that must not take the GIL, and has them released with it.
pub(crate) struct Keeper(Option<Arc<Released>>, Arc<Completers>);

struct Released(#[expect(dead_code, reason = "held for its drop")] Vec<Py<PyAny>>);

impl Keeper {
    pub(crate) fn new(objects: Vec<Py<PyAny>>, completers: &Arc<Completers>) -> Self {
        Self(Some(Arc::new(Released(objects))), completers.clone())
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        if let Some(released) = self.0.take() {
            self.1.push(released);
        }
    }
}

impl Task for Released {
    fn is_due(&self) -> bool {
        true
    }

    fn run(&self, _: Python<'_>) {}
}

#[derive(Default)]
pub(crate) struct Completers {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    tasks: VecDeque<Arc<dyn Task>>,
    /// How many threads are not running a task.
    free: usize,
    /// Whether one of those is watching the clock or waiting for the GIL, and so needs no waking.
    is_watched: bool,
    /// When the latest task was started, if it is still running.
    started: Option<Instant>,
}

impl Completers {
    /// It never waits for the GIL, so any thread may call it.
    pub(crate) fn push(self: &Arc<Self>, task: Arc<dyn Task>) {
        let mut state = self.state.lock();
        state.tasks.push_back(task);
        self.summon(&mut state);
    }

    fn summon(self: &Arc<Self>, state: &mut State) {
        if state.is_watched || state.tasks.is_empty() {
            return;
        }
        if state.free > 0 {
            self.changed.notify_one();
            return;
        }
        let (this, builder) = (self.clone(), thread::Builder::new().stack_size(STACK));
        // With no thread to be had, the tasks wait for a busy one, or for the next attempt.
        let spawned = builder
            .name("rpc-callback".to_owned())
            .spawn(move || this.work());
        state.free += usize::from(spawned.is_ok());
    }

    fn work(self: &Arc<Self>) {
        let mut state = self.state.lock();
        loop {
            if state.is_watched || !state.has_due_task() {
                let timed_out = self.changed.wait_for(&mut state, LINGER).timed_out();
                if timed_out && (state.is_watched || state.tasks.is_empty()) {
                    break;
                }
                continue;
            }
            state.is_watched = true;
            if let Some(rest) = (state.started).and_then(|at| STALLED.checked_sub(at.elapsed())) {
                MutexGuard::unlocked(&mut state, || thread::sleep(rest));
                state.is_watched = false;
                continue;
            }
            let drain = || interpreter::attach(|py| self.drain(py));
            if MutexGuard::unlocked(&mut state, drain).is_none() {
                break;
            }
        }
        state.free -= 1;
    }

    fn drain(self: &Arc<Self>, py: Python<'_>) {
        let mut state = self.state.lock();
        state.is_watched = false;
        while let Some(task) = state.tasks.pop_front() {
            let started = Some(Instant::now());
            (state.started, state.free) = (started, state.free - 1);
            self.summon(&mut state);
            MutexGuard::unlocked(&mut state, move || task.run(py));
            state.free += 1;
            if state.started != started {
                // Another thread has taken over.
                return;
            }
            state.started = None;
        }
    }
}

impl State {
    fn has_due_task(&mut self) -> bool {
        while self.tasks.pop_front_if(|task| !task.is_due()).is_some() {}
        !self.tasks.is_empty()
    }
}
