//! The queue of calls to serve, and which of the agent's handler threads takes the next.
//!
//! At most one thread is the *scout*: it has promised to look at the queue soon, so nobody else need
//! be woken for a new job. A scout that takes a slow job gives up the role first, which summons the
//! next thread if more jobs wait. It keeps the role through a quick job only under a lease.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{Thread, ThreadId};

use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use super::function::Entry;
use super::hub::Hub;
use super::serve::Job;
use super::shift;
use super::spin::Patience;
use crate::clock::Moment;
use crate::error::CallErrorKind;
use crate::observe::Load;
use crate::settings::Settings;

/// How many threads may be inside async handlers that compute before their first wait.
const MOST_STARTING: usize = 64;

pub(super) struct Handlers {
    state: Mutex<State>,
    /// Whether a job can be taken, for the scout to watch without the lock.
    has_work: AtomicBool,
    pub(super) patience: Patience,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    /// Plain jobs that found every place taken.
    placeless: VecDeque<Job>,
    /// By depth: the handlers of bindings that wait, if any do or any are held back.
    crowds: FxHashMap<u16, Crowd>,
    scout: Option<ThreadId>,
    /// What the scout is running under a lease.
    errand: Option<&'static Entry>,
    /// Whether a job has been taken since the last tick.
    moved: bool,
    /// The last to park is the first to be woken, so that the others can time out.
    parked: Vec<Thread>,
    /// How many plain handlers are running, and how many are waiting in our API.
    running: usize,
    waiting: usize,
    /// How many threads are starting an async handler without a lease.
    starting: usize,
    places: usize,
    crowd_size: usize,
    max_threads: usize,
    closed: bool,
}

/// A binding's programs queue any number of calls whose handlers wait for nested ones. So that they do
/// not run into the cap on threads, only so many of one depth wait at once. That cannot deadlock, as
/// the calls that they wait for are deeper.
#[derive(Default)]
struct Crowd {
    waiting: usize,
    held: VecDeque<Job>,
}

/// What a job is counted as, until its thread next asks for one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Seat {
    None,
    /// With its depth, if it is a binding's.
    Plain(Option<u16>),
    /// A plain one that has given up its place, or needs none.
    Aside(Option<u16>),
    Async,
}

/// What a handler thread is to do next.
pub(super) enum Order {
    /// With a lease, the thread stays the scout. `more` says that further jobs wait.
    Run {
        job: Job,
        seat: Seat,
        lease: bool,
        more: bool,
    },
    /// Enough threads are busy with async handlers: this one belongs on the runtime.
    Spawn(Job),
    Refuse(Job),
    Scout,
    /// The thread is listed as parked.
    Park,
    Exit,
}

impl State {
    fn has_place(&self) -> bool {
        self.running < self.places
    }

    fn has_work(&self) -> bool {
        let has_room = |crowd: &Crowd| !crowd.held.is_empty() && crowd.waiting < self.crowd_size;
        !self.jobs.is_empty()
            || self.has_place()
                && (!self.placeless.is_empty()
                    || !self.crowds.is_empty() && self.crowds.values().any(has_room))
    }

    #[inline]
    fn next_job(&mut self) -> Option<Job> {
        if !self.crowds.is_empty() {
            return self.next_among_crowds();
        }
        self.next_with_place()
    }

    #[inline]
    fn next_with_place(&mut self) -> Option<Job> {
        if self.has_place() && !self.placeless.is_empty() {
            return self.placeless.pop_front();
        }
        loop {
            let job = self.jobs.pop_front()?;
            if self.has_place() || !job.needs_place() {
                return Some(job);
            }
            self.placeless.push_back(job);
        }
    }

    #[inline(never)]
    fn next_among_crowds(&mut self) -> Option<Job> {
        let (size, has_place) = (self.crowd_size, self.has_place());
        self.crowds
            .retain(|_, crowd| crowd.waiting > 0 || !crowd.held.is_empty());
        let mut with_room = self
            .crowds
            .values_mut()
            .filter(|crowd| has_place && crowd.waiting < size);
        if let Some(job) = with_room.find_map(|crowd| crowd.held.pop_front()) {
            return Some(job);
        }
        loop {
            let job = self.next_with_place()?;
            match job.crowd().and_then(|depth| self.crowds.get_mut(&depth)) {
                Some(crowd) if crowd.waiting >= size => crowd.held.push_back(job),
                _ => return Some(job),
            }
        }
    }

    /// Moves a thread's count from one seat to another.
    #[inline]
    fn change_seat(&mut self, from: Seat, to: Seat) {
        for (seat, step) in [(from, -1), (to, 1)] {
            let count = match seat {
                Seat::None => continue,
                Seat::Plain(_) => &mut self.running,
                Seat::Async => &mut self.starting,
                Seat::Aside(depth) => {
                    if let Some(depth) = depth {
                        let crowd = self.crowds.entry(depth).or_default();
                        crowd.waiting = crowd.waiting.wrapping_add_signed(step);
                    }
                    &mut self.waiting
                }
            };
            *count = count.wrapping_add_signed(step);
        }
    }

    fn resign(&mut self, thread: ThreadId) {
        if self.scout == Some(thread) {
            (self.scout, self.errand) = (None, None);
        }
    }

    fn take_all(&mut self) -> Vec<Job> {
        let held = self
            .crowds
            .values_mut()
            .flat_map(|crowd| crowd.held.drain(..));
        self.jobs
            .drain(..)
            .chain(self.placeless.drain(..))
            .chain(held)
            .collect()
    }
}

impl Handlers {
    pub(super) fn new(settings: &Settings) -> Self {
        let state = State {
            places: settings.handler_threads.min(settings.max_threads),
            crowd_size: settings.handler_threads.max(settings.max_threads / 8),
            max_threads: settings.max_threads,
            ..State::default()
        };
        Self {
            state: Mutex::new(state),
            has_work: AtomicBool::new(false),
            patience: Patience::default(),
        }
    }

    #[inline]
    pub(super) fn has_work(&self) -> bool {
        self.has_work.load(Relaxed)
    }

    /// Takes a thread that has been parked for long off the list, unless it is the last one there.
    pub(super) fn retire(&self, thread: ThreadId) -> bool {
        let parked = &mut self.state.lock().parked;
        let before = parked.len();
        parked.retain(|parked| before == 1 || parked.id() != thread);
        parked.len() < before
    }

    pub(super) fn count(&self, load: &mut Load) {
        let state = self.state.lock();
        let held: usize = state.crowds.values().map(|crowd| crowd.held.len()).sum();
        load.handlers_queued = state.jobs.len() + state.placeless.len() + held;
        (load.handlers_running, load.handlers_waiting) = (state.running, state.waiting);
    }

    /// Gives back the room of a burst that is over.
    pub(super) fn shrink(&self) {
        let mut state = self.state.lock();
        if state.jobs.is_empty() && state.placeless.is_empty() {
            state.jobs.shrink_to(64);
            state.placeless.shrink_to_fit();
        }
    }

    /// Cancels the jobs that have not started, and ends each thread once it is idle.
    pub(super) fn close(&self) {
        let mut state = self.state.lock();
        state.closed = true;
        state.parked.drain(..).for_each(|thread| thread.unpark());
        let jobs = state.take_all();
        drop((state, jobs));
    }
}

impl Hub {
    #[inline]
    pub(super) fn submit(self: &Arc<Self>, jobs: impl IntoIterator<Item = Job>) {
        let mut state = self.handlers.state.lock();
        if state.closed {
            return drop((state, jobs));
        }
        #[cfg(test)]
        if crate::simulation::is_on() {
            return jobs.into_iter().for_each(|job| self.simulate_shift(job));
        }
        state.jobs.extend(jobs);
        self.settle(state);
    }

    /// Ends every change of the state: if there is work and no scout, it summons one.
    #[inline]
    fn settle(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        let has_work = state.has_work();
        self.handlers.has_work.store(has_work, Relaxed);
        if !has_work || state.scout.is_some() {
            return;
        }
        match state
            .parked
            .pop()
            .map_or_else(|| shift::spawn(self.clone()), Ok)
        {
            Ok(thread) => {
                state.scout = Some(thread.id());
                drop(state);
                thread.unpark();
            }
            Err(error) => {
                let jobs = state.take_all();
                drop(state);
                let failure =
                    CallErrorKind::Overloaded(format!("it cannot start a thread: {error}"))
                        .not_run();
                jobs.into_iter()
                    .for_each(|job| job.responder.fail(failure.clone()));
            }
        }
    }

    /// `left` is the seat of the thread's last job. `tired` says that it has scouted in vain.
    #[inline(always)]
    pub(super) fn next_order(
        self: &Arc<Self>,
        me: &Thread,
        left: Seat,
        tired: bool,
        now: Moment,
    ) -> Order {
        let mut state = self.handlers.state.lock();
        state.change_seat(left, Seat::None);
        let is_scout = *state.scout.get_or_insert(me.id()) == me.id();
        if is_scout {
            state.errand = None;
        }
        // Quick jobs are done soonest by one thread, and the scout has promised to look.
        let leave_to_scout = !is_scout
            && state
                .jobs
                .front()
                .is_some_and(|job| job.function.is_quick());
        let Some(job) = (!leave_to_scout).then(|| state.next_job()).flatten() else {
            self.handlers.has_work.store(state.has_work(), Relaxed);
            if is_scout && !tired && !state.closed {
                return Order::Scout;
            }
            state.resign(me.id());
            if state.closed {
                return Order::Exit;
            }
            state.parked.push(me.clone());
            return Order::Park;
        };
        state.moved = true;
        let lease = is_scout && job.function.is_quick() && self.leases.ask(now, state.jobs.len());
        let seat = match (job.is_plain(), lease) {
            (true, _) if state.running + state.waiting >= state.max_threads => {
                return Order::Refuse(job);
            }
            (false, false) if state.starting >= MOST_STARTING => return Order::Spawn(job),
            (true, _) if job.needs_place() => Seat::Plain(job.crowd()),
            (true, _) => Seat::Aside(None),
            (false, false) => Seat::Async,
            (false, true) => Seat::None,
        };
        state.change_seat(Seat::None, seat);
        match lease {
            true => state.errand = Some(job.function),
            false => state.resign(me.id()),
        }
        let more = state.has_work();
        self.settle(state);
        Order::Run {
            job,
            seat,
            lease,
            more,
        }
    }

    /// Whether a parked thread has been taken off the list, and so is needed.
    pub(super) fn is_summoned(&self, me: ThreadId) -> bool {
        let state = self.handlers.state.lock();
        state.scout == Some(me) || state.closed
    }

    /// Gives the thread's role, and its place if it has one, up to others. Yields its new seat.
    pub(super) fn set_aside(self: &Arc<Self>, me: ThreadId, seat: Seat) -> Seat {
        let aside = match seat {
            Seat::Plain(depth) => Seat::Aside(depth),
            seat => seat,
        };
        let mut state = self.handlers.state.lock();
        state.change_seat(seat, aside);
        state.resign(me);
        self.settle(state);
        aside
    }

    /// The thread goes on at once, even if that is one more than there are places: it holds a thread anyway.
    pub(super) fn take_back(self: &Arc<Self>, aside: Seat, seat: Seat) {
        let mut state = self.handlers.state.lock();
        state.change_seat(aside, seat);
        self.settle(state);
    }

    /// For the I/O thread: replaces a scout that is out under a lease, if it has been out for a whole
    /// tick or `in_any_case`. True if jobs had to wait for it.
    pub(super) fn recall_scout(self: &Arc<Self>, in_any_case: bool) -> bool {
        let mut state = self.handlers.state.lock();
        let stuck = !std::mem::take(&mut state.moved) && !in_any_case;
        let Some(function) = state.errand.take_if(|_| stuck || in_any_case) else {
            return false;
        };
        if stuck {
            function.mark_slow();
        }
        state.scout = None;
        let delayed = stuck && state.has_work();
        self.settle(state);
        delayed
    }
}
