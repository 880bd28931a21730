//! A handler thread's life: run jobs, poll the links that they came from, and then sleep.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use super::handlers::{Order, Seat};
use super::hub::Hub;
use super::lease::TICK;
use super::serve::{Job, Running};
use super::session::Session;
use super::{spin, turns};
use crate::clock::Moment;
use crate::error::CallErrorKind;

/// A spare thread ends after sleeping this long.
const LINGER: Duration = Duration::from_secs(10);
/// A link leaves a thread's beat once it has brought no job for this long.
const QUIET: Duration = Duration::from_millis(5);
/// In a batch of quick jobs only one in this many is timed, as the clock would take a twentieth of each.
const TIME_EVERY: u32 = 16;
/// A thread with a long queue still reads the link this often, which keeps its lease good.
const POLL_EVERY: u32 = 512;
const CHECK_EVERY: Duration = Duration::from_millis(100);
/// What the main thread has, since handlers are ordinary user code.
const STACK: usize = 8 << 20;

scoped_tls::scoped_thread_local!(static SHIFT: Shift);

struct Shift {
    hub: Arc<Hub>,
    thread: Thread,
    /// The links that this thread polls: those that have brought jobs lately.
    beat: RefCell<Vec<Arc<Session>>>,
    /// When it last looked for such links among those whose jobs other threads took.
    surveyed: Cell<Moment>,
    seat: Cell<Seat>,
    woken: Arc<Woken>,
    waker: Waker,
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        // Only a hint. A handler that is not polled again here is polled by the runtime.
        self.0.store(true, Relaxed);
    }
}

pub(super) fn spawn(hub: Arc<Hub>) -> io::Result<Thread> {
    let work = move || {
        let (runtime, woken) = (hub.user_runtime.clone(), Arc::<Woken>::default());
        let _entered = (runtime.enter(), hub.observer.span.clone().entered());
        let (beat, seat, waker) = (
            RefCell::default(),
            Cell::new(Seat::None),
            woken.clone().into(),
        );
        let shift = Shift {
            hub,
            thread: thread::current(),
            beat,
            surveyed: Cell::default(),
            seat,
            woken,
            waker,
        };
        SHIFT.set(&shift, || shift.work());
    };
    let builder = thread::Builder::new()
        .name("rpc-handler".to_owned())
        .stack_size(STACK);
    Ok(builder.spawn(work)?.thread().clone())
}

/// A handler that forks leaves its shift to the parent.
#[inline]
fn is_on_shift() -> bool {
    SHIFT.is_set() && SHIFT.with(|shift| !shift.hub.is_inherited())
}

/// Runs a wait of ours. On a handler thread, other handlers can run meanwhile.
pub(super) fn blocking<T>(wait: impl FnOnce() -> T) -> T {
    if !is_on_shift() {
        return wait();
    }
    SHIFT.with(|shift| {
        let seat = shift.seat.get();
        leave_pool();
        let result = wait();
        shift.hub.take_back(shift.seat.replace(seat), seat);
        result
    })
}

/// Gives up this thread's place among the `handler_threads` for the rest of its handler, if it has one.
/// That is for a handler that is about to wait for a call in some way that the agent cannot see.
pub fn leave_pool() {
    if is_on_shift() {
        SHIFT.with(|shift| {
            shift.rest();
            let seat = shift.hub.set_aside(shift.thread.id(), shift.seat.get());
            shift.seat.set(seat);
        });
    }
}

/// Blocks on a future of ours, with or without an async runtime around.
pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    let Ok(output) = blocking(|| sleep_on::<T, Infallible>(future, None));
    output
}

/// Blocks on a future of this crate. It calls `check` ten times a second, and stops if that fails.
pub fn block_on_while<T, E>(
    future: impl Future<Output = T>,
    check: &mut Check<'_, E>,
) -> Result<T, E> {
    blocking(|| sleep_on(future, Some(check)))
}

pub(super) type Check<'a, E> = dyn FnMut() -> Result<(), E> + 'a;

pub(super) fn sleep_on<T, E>(
    future: impl Future<Output = T>,
    mut check: Option<&mut Check<'_, E>>,
) -> Result<T, E> {
    // Inside a task whose budget is spent, tokio's primitives would never become ready.
    let mut future = pin!(tokio::task::coop::unconstrained(future));
    let waker = Arc::new(Sleeper(thread::current())).into();
    let mut due = Moment::now() + CHECK_EVERY;
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Ok(output);
        }
        match &mut check {
            None => thread::park(),
            Some(check) if Moment::now() >= due => {
                check()?;
                due = Moment::now() + CHECK_EVERY;
            }
            Some(_) => thread::park_timeout(due.since(Moment::now())),
        }
    }
}

struct Sleeper(Thread);

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Hub {
    /// Starts a job, unless nobody waits for it any more or it must be held back.
    #[inline(always)]
    pub(super) fn start_job(&self, job: Job, batched: bool, now: Moment) -> Option<Running> {
        let served = job.responder.served();
        if served.is_cancelled() || served.deadline() <= now {
            return None;
        }
        self.unless_held(job)?.start(batched)
    }
}

impl Shift {
    fn work(&self) {
        let (hub, mut now, mut tired) = (&self.hub, Moment::now(), false);
        let (mut jobs, mut stale, mut is_bound) = (0u32, false, false);
        loop {
            let order = hub.next_order(
                &self.thread,
                self.seat.replace(Seat::None),
                std::mem::take(&mut tired),
                now,
            );
            match order {
                Order::Run {
                    job,
                    seat,
                    lease,
                    more,
                } => {
                    self.seat.set(seat);
                    turns::set_company(more);
                    self.add_to_beat(&job.responder.served().session, now);
                    let session = &job.responder.served().session;
                    if !lease {
                        self.rest();
                    } else if more && (!session.handoff.is_awake() || jobs % POLL_EVERY == 0) {
                        // Or else the I/O thread would keep the queue full, and so keep the link.
                        hub.poll(session, now);
                        hub.leave(session);
                    }
                    jobs = jobs.wrapping_add(1);
                    let timed = !(lease && more) || jobs % TIME_EVERY == 0;
                    if timed && std::mem::take(&mut stale) {
                        now = Moment::now();
                    }
                    let (function, start) = (job.function, now);
                    is_bound = function.is_bound();
                    if let Some(running) = hub.start_job(job, lease && more, now) {
                        self.drive(running, lease && more, now);
                    }
                    stale = !timed;
                    if timed {
                        now = Moment::now();
                        function.took(now.since(start));
                    }
                }
                Order::Spawn(job) => {
                    if let Some(running) = hub.start_job(job, false, now) {
                        running.spawn();
                    }
                }
                Order::Refuse(job) => {
                    let limit = hub.settings.max_threads;
                    let reason = format!(
                        "{limit} plain handlers are running or waiting (TENSOR_RPC_MAX_THREADS)"
                    );
                    job.responder
                        .fail(CallErrorKind::Overloaded(reason).not_run());
                }
                Order::Scout => tired = !self.scout(&mut now, is_bound),
                Order::Park if self.park() => now = Moment::now(),
                Order::Park | Order::Exit => return self.rest(),
            }
        }
    }

    /// Polls an async handler here for as long as it only yields, as it does while it spins for a
    /// nested call. Once it really waits, it moves to the runtime.
    #[inline(always)]
    fn drive(&self, mut running: Running, batched: bool, start: Moment) {
        let mut cx = Context::from_waker(&self.waker);
        while running.advance(&mut cx, batched).is_pending() {
            let yielded = self.woken.0.swap(false, Relaxed);
            if !yielded
                || self.hub.handlers.has_work()
                || Moment::now().since(start) > 2 * spin::LONGEST
            {
                running.spawn();
                return;
            }
        }
    }

    #[inline]
    fn add_to_beat(&self, session: &Arc<Session>, now: Moment) {
        session.last_job.store(now.0, Relaxed);
        let mut beat = self.beat.borrow_mut();
        if !beat.iter().any(|known| Arc::ptr_eq(known, session)) {
            beat.push(session.clone());
        }
    }

    /// Hands this thread's links to the I/O thread.
    fn rest(&self) {
        for session in self.beat.borrow().iter() {
            self.hub.rest(session);
        }
    }

    /// Polls until there is a job, which is true, or spinning no longer pays. `is_bound` is of the last job.
    #[inline]
    fn scout(&self, now: &mut Moment, is_bound: bool) -> bool {
        let (hub, handlers, mut beat) = (&self.hub, &self.hub.handlers, self.beat.borrow_mut());
        let busy =
            |session: &Arc<Session>| now.since(Moment(session.last_job.load(Relaxed))) < QUIET;
        // Each link costs every look some time, so those that have gone quiet are put to sleep.
        for session in beat.extract_if(.., |session| !busy(session)) {
            hub.rest(&session);
        }
        if hub.leases.are_open() && now.since(self.surveyed.get()) > TICK {
            self.surveyed.set(*now);
            beat.clear();
            beat.extend(hub.sessions().filter(busy));
        }
        let mut spin = handlers.patience.spin(*now);
        if is_bound {
            spin = spin.stretched();
        }
        while spin.is_worth_it() {
            if hub.poll_all(&beat, *now) {
                spin.renew(*now);
            }
            if handlers.has_work() {
                handlers.patience.paid();
                return true;
            }
            let Some(later) = spin.pause() else { break };
            *now = later;
        }
        handlers.patience.failed();
        drop(beat);
        self.rest();
        *now = Moment::now();
        false
    }

    /// Sleeps until summoned, which is true, or until this thread is no longer needed.
    fn park(&self) -> bool {
        self.rest();
        self.beat.borrow_mut().clear();
        let (me, since) = (self.thread.id(), Moment::now());
        while !self.hub.is_summoned(me) {
            if Moment::now().since(since) >= LINGER && self.hub.handlers.retire(me) {
                return false;
            }
            thread::park_timeout(LINGER);
        }
        true
    }
}
