//! Takes each call on a value to that value's cell, in the order that its caller sent them.
//!
//! Frames arrive in order, but their large tensors may follow later. Such a call holds up only its own
//! caller's later calls on that value, in a *convoy*, and joins the cell's queue once it is whole.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

use super::cell::{Waiter, tell_all};
use super::{Access, Cell, Hold, Mode, Turn};
use crate::call::context::{self, Served};
use crate::call::hub::{Hub, Peer};
use crate::call::serve::Job;
use crate::call::session::Session;
use crate::clock::Moment;
use crate::error::{CallErrorKind, Failure};
use crate::id::ValueKey;

/// A call that has waited this long for its turn is logged, since it may be part of a cycle.
const SUSPICIOUS: Duration = Duration::from_secs(10);

/// How long a call waits for the turn that it is nested in to end.
const NESTED_GRACE: Duration = Duration::from_millis(500);

/// Those of one link.
#[derive(Default)]
pub(in crate::call) struct Convoys {
    by_value: Mutex<FxHashMap<ValueKey, Convoy>>,
    /// How many there are. Only the link's reader adds to them.
    count: AtomicUsize,
}

#[derive(Default)]
struct Convoy {
    /// The number of the first of `calls`.
    first: usize,
    /// Each is `Some` once it is whole, or has been lost.
    calls: VecDeque<Option<Option<Job>>>,
}

/// A call's place in a convoy. If it is dropped, the later calls go on without it.
pub(in crate::call) struct Place {
    session: Arc<Session>,
    key: ValueKey,
    cell: Arc<Cell>,
    number: usize,
    job: Option<Job>,
}

impl Convoys {
    #[inline]
    pub(in crate::call) fn are_none(&self) -> bool {
        self.count.load(Acquire) == 0 // pairs with the store in `Place::drop`
    }
}

impl Session {
    pub(in crate::call) fn join_convoy(self: &Arc<Self>, key: ValueKey, cell: Arc<Cell>) -> Place {
        let mut convoys = self.convoys.by_value.lock();
        let convoy = convoys.entry(key).or_default();
        let number = convoy.first + convoy.calls.len();
        convoy.calls.push_back(None);
        self.convoys.count.store(convoys.len(), Relaxed);
        let (session, job) = (self.clone(), None);
        Place {
            session,
            key,
            cell,
            number,
            job,
        }
    }
}

impl Place {
    pub(in crate::call) fn fill(mut self, job: Job) {
        self.job = Some(job);
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let (hub, mut convoys) = (&self.session.hub, self.session.convoys.by_value.lock());
        let convoy = convoys.get_mut(&self.key).expect("it has this place");
        convoy.calls[self.number - convoy.first] = Some(self.job.take());
        let mut answers = Vec::new();
        while let Some(job) = convoy.calls.pop_front_if(|call| call.is_some()) {
            convoy.first += 1;
            answers.extend(
                job.flatten()
                    .and_then(|job| hub.ask_for_turn(&self.cell, job)),
            );
        }
        if convoy.calls.is_empty() {
            convoys.remove(&self.key);
            self.session.convoys.count.store(convoys.len(), Release);
        }
        drop(convoys);
        tell_all(answers);
    }
}

impl Hub {
    /// Gives the job back if it has its turn at once.
    #[inline]
    pub(in crate::call) fn queue_for(&self, cell: &Arc<Cell>, job: Job) -> Option<Job> {
        let (waiter, turn) = self.ask_for_turn(cell, job)?;
        waiter.tell(turn)
    }

    #[inline]
    fn ask_for_turn(&self, cell: &Arc<Cell>, job: Job) -> Option<(Waiter, Result<Turn, Failure>)> {
        let (served, mode) = (
            job.responder.served(),
            job.function.mode.expect("it is a method"),
        );
        let nested_in = served
            .target
            .and_then(|key| served.metadata.turn_on(self.own_seat, key));
        let answer = cell.enter(mode, nested_in, Waiter::Call(job));
        if answer.is_none() {
            self.refs.has_queues.store(true, Relaxed);
            self.watch_nested(cell, nested_in);
        }
        answer
    }

    fn watch_nested(&self, cell: &Arc<Cell>, nested_in: Option<u32>) {
        if let Some(epoch) = nested_in {
            let cell = Arc::downgrade(cell);
            self.runtime.spawn(async move {
                tokio::time::sleep(NESTED_GRACE).await;
                cell.upgrade().inspect(|cell| cell.refuse_nested(epoch));
            });
        }
    }

    /// Whether this worker has calls to itself that have not ended.
    pub(crate) fn is_calling_itself(&self) -> bool {
        !self.is_inherited() && self.own().state.lock().outbox.len() > 0
    }

    /// Lets the calls behind a cancelled one go on.
    pub(in crate::call) fn leave_queue(self: &Arc<Self>, served: &Served) {
        let key = served.target.filter(|_| !served.is_answered());
        if let Some(cell) = key.and_then(|key| self.cell(key, served.session.peer.seat)) {
            cell.advance();
        }
    }

    /// For the I/O thread, at each heartbeat.
    pub(in crate::call) fn report_long_waits(&self, now: Moment) {
        if !self.refs.has_queues.swap(false, Relaxed) {
            return;
        }
        let of_peer = |peer: &Arc<Peer>| peer.inbox.lock().unanswered();
        let mut calls: Vec<_> = self.peers().iter().flat_map(of_peer).collect();
        calls.retain(|call| call.0.is_waiting_for_turn());
        self.refs.has_queues.fetch_or(!calls.is_empty(), Relaxed);
        calls.retain(|call| now.since(call.0.arrived) > SUSPICIOUS && call.0.mark_reported());
        if let Some(call) = calls.first() {
            tracing::warn!(
                caller = call.caller().name(),
                calls = calls.len(),
                "calls have waited over {SUSPICIOUS:?} for their turn on an object; \
                 its value may be slow to make, or its running method may be waiting for them"
            );
        }
    }
}

impl Hold {
    /// Waits for a turn on a value of this worker's own, as long as a call would.
    pub(crate) async fn borrow(&self, mode: Mode) -> Result<Access, Failure> {
        let hub = &self.hub;
        let cell = match () {
            () if hub.is_inherited() => Err(CallErrorKind::Forked),
            () if hub.is_stopped() => Err(CallErrorKind::ShutDown),
            () if self.owner != hub.own_seat => Err(CallErrorKind::NotOwner),
            () => hub.cell(self.key, hub.own_seat).ok_or(CallErrorKind::Gone),
        };
        let cell = Leaving(cell.map_err(CallErrorKind::not_run)?);
        let nested_in = context::with_current(|served| {
            let own = served?
                .turn()
                .filter(|turn| (turn.owner, turn.key) == (self.owner, self.key));
            own.map(|turn| turn.epoch)
                .or_else(|| served?.metadata.turn_on(self.owner, self.key))
        });
        let (sender, granted) = oneshot::channel();
        let entered = cell.0.enter(mode, nested_in, Waiter::Local(sender));
        hub.watch_nested(&cell.0, nested_in.filter(|_| entered.is_none()));
        let turn = match entered {
            Some((_, turn)) => turn,
            None => tokio::select! {
                biased;
                () = hub.until(|| hub.is_stopped()) => Err(CallErrorKind::ShutDown.not_run()),
                Ok(turn) = granted => turn,
                () = hub.sleep(hub.settings.call_timeout) => Err(CallErrorKind::TimedOut.not_run()),
            },
        };
        Ok(turn?.open().0)
    }
}

/// Lets the queue go on, should a local waiter give up at its front.
struct Leaving(Arc<Cell>);

impl Drop for Leaving {
    fn drop(&mut self) {
        self.0.advance();
    }
}
