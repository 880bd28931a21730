//! The place of one value on its owner, and whose turn it is to use it.
//!
//! Turns are given in the order asked for, once the value has been made. Shared ones run side by side,
//! and an exclusive one alone. A call that is nested in a turn would wait for itself, so it goes ahead
//! if both are shared. If not, it fails unless that turn soon ends, which shows that nothing waited.

use std::any::{Any, type_name};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::value::{Shared, Value};
use crate::call::function::Outcome;
use crate::call::serve::Job;
use crate::device::Device;
use crate::error::{CallErrorKind, Failure};

/// How a value is used.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Shared,
    Exclusive,
}

/// In place of a count of turns.
const ALONE: u32 = u32::MAX;

#[derive(Default)]
pub(in crate::call) struct Cell(Mutex<State>);

#[derive(Default)]
struct State {
    content: Content,
    /// How many shared turns are under way, or [`ALONE`].
    turns: u32,
    /// Counts the times that the value has come into use, so that a nested call can name its turn.
    epoch: u32,
    /// Boxed, since most cells have none and there are millions.
    queue: Option<Box<Queue>>,
}

/// Each waiter, with the epoch of any turn that it is nested in.
type Queue = VecDeque<(Mode, Option<u32>, Waiter)>;

#[derive(Default)]
enum Content {
    #[default]
    Awaited,
    /// The call that makes it has come.
    Underway,
    Made(Value),
    Failed(Failure),
}

pub(super) enum Waiter {
    Call(Job),
    Local(oneshot::Sender<Result<Turn, Failure>>),
}

impl Waiter {
    fn has_left(&self) -> bool {
        match self {
            Self::Call(job) => job.responder.served().is_cancelled(),
            Self::Local(sender) => sender.is_closed(),
        }
    }

    fn is_detached(&self) -> bool {
        matches!(self, Self::Call(job) if job.responder.served().is_detached())
    }

    /// Call it with no lock held. A call that has its turn is given back, to be submitted.
    pub(super) fn tell(self, turn: Result<Turn, Failure>) -> Option<Job> {
        match (self, turn) {
            (Self::Call(job), Ok(turn)) => {
                return Some(Job {
                    turn: Some(turn),
                    ..job
                });
            }
            (Self::Call(job), Err(failure)) => job.responder.fail(failure),
            (Self::Local(sender), turn) => drop(sender.send(turn)),
        }
        None
    }
}

type Answer = (Waiter, Result<Turn, Failure>);

thread_local! {
    /// While this thread is telling answers: those that it has yet to tell.
    static UNTOLD: RefCell<Option<VecDeque<Answer>>> = const { RefCell::new(None) };
}

/// A failure can fail the next value of a chain, and that the next, so they queue and do not recurse.
pub(super) fn tell_all(answers: impl IntoIterator<Item = Answer>) {
    let is_outermost = UNTOLD.with_borrow_mut(|untold| {
        let is_outermost = untold.is_none();
        untold.get_or_insert_default().extend(answers);
        is_outermost
    });
    if is_outermost {
        while let Some((waiter, answer)) =
            UNTOLD.with_borrow_mut(|untold| untold.as_mut()?.pop_front())
        {
            waiter.tell(answer).into_iter().for_each(Job::submit);
        }
        UNTOLD.set(None);
    }
}

impl State {
    /// Whether a turn can start now, if it is first in line. An error means never.
    fn admits(&self, mode: Mode) -> Result<bool, Failure> {
        match &self.content {
            Content::Made(_) => Ok(self.turns == 0 || mode == Mode::Shared && self.turns != ALONE),
            Content::Failed(failure) => Err(failure.clone()),
            Content::Awaited | Content::Underway => Ok(false),
        }
    }

    fn grant(&mut self, cell: &Arc<Cell>, mode: Mode) -> Turn {
        self.epoch = self.epoch.wrapping_add(u32::from(self.turns == 0));
        self.turns = match mode {
            Mode::Shared => self.turns + 1,
            Mode::Exclusive => ALONE,
        };
        Turn(Some(cell.clone()))
    }
}

impl Cell {
    /// Asks for a turn. `nested_in` is the epoch of a turn on this value that waits for this one. The
    /// waiter comes back with its answer, unless it has been queued.
    #[inline]
    pub(super) fn enter(
        self: &Arc<Self>,
        mode: Mode,
        nested_in: Option<u32>,
        waiter: Waiter,
    ) -> Option<(Waiter, Result<Turn, Failure>)> {
        let mut state = self.0.lock();
        let is_nested = state.turns != 0 && nested_in == Some(state.epoch);
        let answer = match state.admits(mode) {
            Ok(true) if is_nested || state.queue.is_none() => Ok(state.grant(self, mode)),
            // Under the lock, since whoever cancels a call looks at the queue afterwards.
            Ok(_) if waiter.has_left() => Err(CallErrorKind::Cancelled.not_run()),
            Ok(_) => {
                state
                    .queue
                    .get_or_insert_default()
                    .push_back((mode, nested_in, waiter));
                return None;
            }
            Err(failure) => Err(failure),
        };
        Some((waiter, answer))
    }

    /// Lets the waiters at the front of the queue go on, or leave.
    pub(super) fn advance(self: &Arc<Self>) {
        self.advance_from(self.0.lock());
    }

    #[inline]
    fn advance_from(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        let Some(mut queue) = state.queue.take() else {
            return;
        };
        let mut answers = SmallVec::<_, 2>::new();
        while let Some((mode, _, waiter)) = queue.front() {
            let answer = match state.admits(*mode) {
                _ if waiter.has_left() => Err(CallErrorKind::Cancelled.not_run()),
                Ok(true) => Ok(state.grant(self, *mode)),
                Ok(false) => break,
                Err(failure) => Err(failure),
            };
            answers.extend(queue.pop_front().map(|(.., waiter)| (waiter, answer)));
        }
        state.queue = Some(queue).filter(|queue| !queue.is_empty());
        drop(state);
        tell_all(answers);
    }

    /// Fails the waiters that are nested in the turn of this epoch, if that is still under way.
    pub(super) fn refuse_nested(self: &Arc<Self>, epoch: u32) {
        let mut state = self.0.lock();
        let is_under_way = state.turns != 0 && state.epoch == epoch;
        let Some(queue) = state.queue.as_mut().filter(|_| is_under_way) else {
            return;
        };
        let is_stuck = |(_, nested_in, waiter): &(_, Option<u32>, Waiter)| {
            *nested_in == Some(epoch) && !waiter.is_detached()
        };
        let (stuck, rest): (VecDeque<_>, _) = queue.drain(..).partition(is_stuck);
        **queue = rest;
        self.advance_from(state);
        let refusal = |(_, _, waiter)| (waiter, Err(CallErrorKind::Reentrant.not_run()));
        tell_all(stuck.into_iter().map(refusal));
    }

    /// The call that makes the value has come, and will end it one way or the other.
    pub(in crate::call) fn begin(&self) {
        let content = &mut self.0.lock().content;
        if matches!(content, Content::Awaited) {
            *content = Content::Underway;
        }
    }

    /// Only the first outcome counts.
    pub(in crate::call) fn finish(self: &Arc<Self>, outcome: Result<Value, CallErrorKind>) {
        let mut state = self.0.lock();
        if matches!(state.content, Content::Awaited | Content::Underway) {
            let failed = |why: CallErrorKind| Content::Failed(why.not_run());
            state.content = outcome.map_or_else(failed, Content::Made);
            self.advance_from(state);
        }
    }

    /// As a failed [`Self::finish`], unless the call that makes the value has come.
    pub(super) fn fail_if_awaited(self: &Arc<Self>, why: impl FnOnce() -> CallErrorKind) {
        let mut state = self.0.lock();
        if matches!(state.content, Content::Awaited) {
            state.content = Content::Failed(why().not_run());
            self.advance_from(state);
        }
    }

    /// Nothing holds the value any more. The calls that have come still get their turns.
    pub(super) fn abandon(self: &Arc<Self>) {
        self.fail_if_awaited(|| CallErrorKind::Gone);
    }
}

/// The right to use a value. The next waiter's turn starts when it is dropped.
pub(in crate::call) struct Turn(Option<Arc<Cell>>);

impl Turn {
    /// With the turn's epoch, and the device that the value has been placed on.
    #[inline]
    pub(in crate::call) fn open(self) -> (Access, u32, Option<Device>) {
        let mut state = self.0.as_ref().expect("it has not ended").0.lock();
        let (alone, epoch) = (state.turns == ALONE, state.epoch);
        let Content::Made(value) = &mut state.content else {
            unreachable!("turns are given on values that have been made");
        };
        let shared = if alone {
            value.shared.take()
        } else {
            value.shared.clone()
        };
        let device = value.device.as_deref().copied();
        drop(state);
        (Access { shared, turn: self }, epoch, device)
    }

    #[inline]
    fn end(&mut self, shared: Option<Shared>) {
        let Some(cell) = self.0.take() else { return };
        let mut state = cell.0.lock();
        // The cell has a handle too, or gets this one, so no destructor runs here.
        if let (Content::Made(value), Some(shared)) = (&mut state.content, shared) {
            value.shared.get_or_insert(shared);
        }
        state.turns = if state.turns == ALONE {
            0
        } else {
            state.turns - 1
        };
        cell.advance_from(state);
    }
}

impl Drop for Turn {
    #[inline]
    fn drop(&mut self) {
        self.end(None);
    }
}

/// A turn that is under way.
pub(crate) struct Access {
    shared: Option<Shared>,
    turn: Turn,
}

impl Access {
    #[inline]
    pub(crate) fn get<T: Any>(&self) -> Result<&T, Failure> {
        let value = self
            .shared
            .as_deref()
            .and_then(|value| value.downcast_ref());
        value.ok_or_else(not_a::<T>)
    }

    /// For an exclusive turn.
    #[inline]
    pub(crate) fn get_mut<T: Any>(&mut self) -> Result<&mut T, Failure> {
        let value = self.shared.as_mut().and_then(Arc::get_mut);
        value
            .and_then(|value| value.downcast_mut())
            .ok_or_else(not_a::<T>)
    }

    pub(crate) fn encode(&self) -> Outcome {
        let cell = self.turn.0.as_ref().expect("it has not ended");
        let Content::Made(Value { encoder, .. }) = cell.0.lock().content else {
            unreachable!("turns are given on values that have been made");
        };
        encoder(self.shared.as_deref().expect("it has not ended"))
    }
}

impl Drop for Access {
    #[inline]
    fn drop(&mut self) {
        self.turn.end(self.shared.take());
    }
}

#[cold]
fn not_a<T>() -> Failure {
    let cause = format!("the reference is not to a {}", type_name::<T>());
    CallErrorKind::BadArguments(cause).not_run()
}
