//! Queues work, and runs it when the host asks about it.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::clock::Stamp;
use crate::history::History;
use crate::work::Body;
use crate::{Access, Buffer, Footprint, Gate, Mark, Race, Step, Stream, Work};

/// How long a waiting thread sleeps before it tries blocked work again.
const RETRY: Duration = Duration::from_millis(1);

/// The streams of one simulated host, over all its devices. It has no threads of its own.
pub struct Engine {
    state: Mutex<State>,
    progress: Condvar,
    on_race: Box<dyn Fn(Race) + Send + Sync>,
}

#[derive(Default)]
struct State {
    queues: Vec<Queue>,
    /// The work that has run.
    finished: Mark,
    /// The work that the host knows to have run.
    observed: Mark,
    history: History,
    buffers: u64,
    submitted: u64,
    /// How many pieces of work threads are running now.
    running: usize,
    halted: bool,
}

#[derive(Default)]
struct Queue {
    /// What the next piece of work will follow.
    clock: Mark,
    tasks: VecDeque<Task>,
}

struct Task {
    stamp: Arc<Stamp>,
    serial: u64,
    body: Body,
    footprint: Footprint,
}

impl Engine {
    /// An engine with no streams, which passes each race to `on_race`.
    pub fn new(on_race: impl Fn(Race) + Send + Sync + 'static) -> Self {
        let mut state = State::default();
        state.queues.push(Queue::default());
        Self {
            state: Mutex::new(state),
            progress: Condvar::new(),
            on_race: Box::new(on_race),
        }
    }

    /// Adds a stream.
    pub fn stream(&self) -> Stream {
        let queues = &mut self.state.lock().queues;
        queues.push(Queue::default());
        Stream(queues.len() - 1)
    }

    /// Names a new allocation.
    pub fn buffer(&self) -> Buffer {
        let mut state = self.state.lock();
        state.buffers += 1;
        Buffer(state.buffers)
    }

    /// Queues `work` without running it.
    pub fn submit(&self, stream: Stream, work: Work) {
        let mut state = self.state.lock();
        if state.halted {
            return;
        }
        let stamp = state.stamp(stream, work.label);
        let races = state.history.add(&stamp, work.accesses);
        state.history.expect(&stamp, work.candidates);
        state.submitted += 1;
        let task = Task {
            stamp,
            serial: state.submitted,
            body: work.body,
            footprint: Footprint::default(),
        };
        state.queues[stream.0].tasks.push_back(task);
        drop(state);
        races.into_iter().for_each(&self.on_race);
    }

    /// Holds later work on `stream` until the gate is opened.
    pub fn gate(&self, stream: Stream) -> Gate {
        let (gate, work) = Gate::new();
        self.submit(stream, work);
        gate
    }

    /// Checks accesses that the host makes now, such as a free.
    pub fn host_access(&self, label: impl Into<String>, accesses: Vec<Access>) {
        let mut state = self.state.lock();
        if state.halted {
            return;
        }
        let stamp = state.stamp(Stream::HOST, label.into());
        state.finished.tick(Stream::HOST);
        state.observed.tick(Stream::HOST);
        let races = state.history.add(&stamp, accesses);
        drop(state);
        races.into_iter().for_each(&self.on_race);
    }

    /// Captures what `stream` has been given so far, and what it waits for.
    pub fn record(&self, stream: Stream) -> Mark {
        self.state.lock().queues[stream.0].clock.clone()
    }

    /// Captures the work of every stream.
    pub fn record_all(&self) -> Mark {
        let mut all = Mark::default();
        for queue in &self.state.lock().queues {
            all.join(&queue.clock);
        }
        all
    }

    /// Makes later work on `stream` follow `mark`.
    pub fn wait(&self, stream: Stream, mark: &Mark) {
        self.state.lock().queues[stream.0].clock.join(mark);
    }

    /// Whether `mark` had finished before this call. If not, runs as much of it as can run.
    ///
    /// So the first answer about fresh work is always no, and callers' paths for that get tested.
    pub fn query(&self, mark: &Mark) -> bool {
        let finished = self.state.lock().has_finished(mark);
        match finished {
            true => self.observe(mark),
            false => self.advance(mark),
        }
        finished
    }

    /// Blocks until `mark` has finished, which then precedes whatever the host does next.
    pub fn synchronize(&self, mark: &Mark) {
        self.drain(mark);
        self.observe(mark);
    }

    /// Blocks like [`Self::synchronize`] but orders nothing: for waits that callers may not rely on.
    pub fn drain(&self, mark: &Mark) {
        loop {
            self.advance(mark);
            let mut state = self.state.lock();
            if state.has_finished(mark) {
                return;
            }
            self.progress.wait_for(&mut state, RETRY);
        }
    }

    /// Runs as much of `mark` as can run now, and orders nothing.
    pub fn advance(&self, mark: &Mark) {
        self.run(mark);
        self.run_suspects();
    }

    /// Drops all queued and future work, as a broken device does, and so ends every wait.
    pub fn halt(&self) {
        let mut state = self.state.lock();
        state.halted = true;
        let queues = state.queues.iter_mut();
        let dropped: Vec<_> = queues.flat_map(|queue| queue.tasks.drain(..)).collect();
        // What the work owns may call the engine when it is dropped.
        drop(state);
        drop(dropped);
        self.progress.notify_all();
    }

    fn observe(&self, mark: &Mark) {
        self.run_suspects();
        let state = &mut *self.state.lock();
        state.observed.join(mark);
        state.history.prune(&state.observed);
    }

    fn run_suspects(&self) {
        let suspects = self.state.lock().history.suspects();
        self.run(&suspects);
    }

    fn run(&self, mark: &Mark) {
        let mut blocked = Vec::new();
        loop {
            let Some(mut task) = self.state.lock().take_next(mark, &blocked) else {
                return;
            };
            let stream = task.stamp.stream;
            let step = panic::catch_unwind(AssertUnwindSafe(|| (task.body)(&mut task.footprint)));
            self.state.lock().running -= 1;
            match step {
                Ok(Step::Done) => self.finish(task),
                Ok(Step::Blocked) => {
                    blocked.push(stream);
                    self.state.lock().queues[stream.0].tasks.push_front(task);
                }
                Err(payload) => {
                    // Otherwise other threads would wait for this work for ever.
                    self.halt();
                    panic::resume_unwind(payload);
                }
            }
        }
    }

    fn finish(&self, task: Task) {
        let accesses = task.footprint.finish();
        let races = self.state.lock().history.finish(&task.stamp, accesses);
        // Races are reported first, so that whoever sees the work finish also finds them.
        races.into_iter().for_each(&self.on_race);
        self.state.lock().finished.tick(task.stamp.stream);
        self.progress.notify_all();
    }
}

impl State {
    fn stamp(&mut self, stream: Stream, label: String) -> Arc<Stamp> {
        let clock = &mut self.queues[stream.0].clock;
        clock.join(&self.observed);
        clock.tick(stream);
        Arc::new(Stamp {
            label,
            stream,
            clock: clock.clone(),
        })
    }

    fn has_finished(&self, mark: &Mark) -> bool {
        let finished = |(stream, count)| self.finished.count(stream) >= count;
        // Running work may still be using memory that the waiter is about to release.
        (self.halted && self.running == 0) || mark.counts().all(finished)
    }

    /// Takes the newest work of `mark` that can run, since a missing wait shows in that order.
    fn take_next(&mut self, mark: &Mark, blocked: &[Stream]) -> Option<Task> {
        let heads = self.queues.iter().filter_map(|queue| queue.tasks.front());
        let next = heads
            .filter(|task| mark.includes(&task.stamp) && !blocked.contains(&task.stamp.stream))
            .filter(|task| self.can_run(&task.stamp))
            .max_by_key(|task| task.serial)?;
        let stream = next.stamp.stream;
        self.running += 1;
        self.queues[stream.0].tasks.pop_front()
    }

    /// The work before it on its own stream counts too: another thread may be running that.
    fn can_run(&self, stamp: &Stamp) -> bool {
        let met = |(stream, count)| {
            self.finished.count(stream) + u64::from(stream == stamp.stream) >= count
        };
        !self.halted && stamp.clock.counts().all(met)
    }
}
