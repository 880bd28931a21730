//! The calls made to one peer: those that wait for a link or for credit, and those in flight.
//!
//! 1. A call's waiter is handed out once, whichever of reply, abandonment and failure comes first.
//! 2. A call departs at most once, so no function runs twice.
//! 3. A call spends credit from when it departs until its answer comes, even if it was abandoned,
//!    since the peer holds its bytes until then.
//! 4. Each [`Account`] has its own credit. So a nested call never waits for the calls that wait for
//!    it, and a small call never waits for large ones.
//! 5. Calls on one value depart in order. While any is queued they form a *convoy*, whose calls take
//!    the depth of any deeper one that follows them. That keeps the promise to nested calls.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::num::NonZero;

use rustc_hash::FxHashMap;

use crate::clock::Moment;
use crate::id::{Seat, ValueKey};

/// What a call costs beyond its bytes: about the bookkeeping on both sides.
const OVERHEAD: usize = 512;
/// The upper bounds of all classes of size but the last.
const CLASSES: [usize; 2] = [64 << 10, 8 << 20];

/// A nesting depth and a class of size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Account(usize);

impl Account {
    const PER_DEPTH: usize = CLASSES.len() + 1;

    #[inline]
    pub(crate) fn new(depth: u16, bytes: usize) -> Self {
        let class = CLASSES.iter().filter(|&&bound| bytes > bound).count();
        Self(usize::from(depth) * Self::PER_DEPTH + class)
    }

    fn depth(self) -> usize {
        self.0 / Self::PER_DEPTH
    }

    fn at_depth(depth: u16) -> impl Iterator<Item = Self> {
        (Self::new(depth, 0).0..).take(Self::PER_DEPTH).map(Self)
    }
}

#[derive(Default)]
struct Balance {
    in_flight: usize,
    queued: usize,
    /// It may still list calls that were abandoned, or have moved on with their convoy.
    queue: VecDeque<u64>,
}

struct Convoy {
    /// None of its calls is in an account of less depth.
    least_depth: usize,
    /// The first has not been sent. Later ones may have been abandoned.
    calls: VecDeque<u64>,
}

pub(crate) struct NewCall<F, W> {
    pub(crate) frame: F,
    pub(crate) waiter: W,
    pub(crate) account: Account,
    pub(crate) bytes: usize,
    pub(crate) deadline: Moment,
    /// The value that it is a method of.
    pub(crate) target: Option<ValueKey>,
    /// Whether it is sent before the outbox is next used, if it departs now. Its sender need not report that.
    pub(crate) at_once: bool,
    pub(crate) sketch: Sketch,
}

/// What an onlooker is told of a call.
#[derive(Clone, Default)]
pub(crate) struct Sketch {
    pub(crate) function: Cow<'static, str>,
    pub(crate) since: Moment,
    /// The caller and the number of the call that it is nested in.
    pub(crate) parent: Option<(Seat, NonZero<u64>)>,
}

/// A call to send now. Its sender then reports back with [`Outbox::sent`].
pub(crate) struct Departure<F> {
    pub(crate) id: u64,
    pub(crate) frame: F,
    pub(crate) deadline: Moment,
}

pub(crate) enum Admission<F> {
    Departs(Departure<F>),
    /// In this account, which may have credit for it if it is in a convoy.
    Queued(u64, Account),
}

/// How far an abandoned call had got.
pub(crate) enum Abandoned<F, T> {
    /// It never left.
    Queued(F),
    /// It is being sent. Its sender finds out from [`Outbox::sent`], and cancels it.
    Departing,
    /// It has been sent with this ticket, and must be cancelled.
    Sent(Option<T>),
    /// It was on a link that broke.
    InDoubt,
}

enum Stage<F, T> {
    Queued(Box<F>),
    Departing,
    Sent(Option<T>),
    /// Its link broke, and it waits for the news of why. It spends no credit, and its deadline holds.
    InDoubt,
}

struct Entry<F, W, T> {
    stage: Stage<F, T>,
    /// `None` once the call is abandoned.
    waiter: Option<W>,
    account: Account,
    cost: usize,
    deadline: Moment,
    detached: bool,
    /// The value in whose convoy it is.
    convoy: Option<ValueKey>,
    sketch: Sketch,
}

/// What happened to a call while it was being sent, and so is left to its sender.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Meanwhile {
    pub(crate) abandoned: bool,
    pub(crate) detached: bool,
}

/// `F` is a frame, `W` whoever waits for the answer, and `T` a link's ticket.
pub(crate) struct Outbox<F, W, T> {
    calls: FxHashMap<u64, Entry<F, W, T>>,
    balances: Vec<Balance>,
    convoys: FxHashMap<ValueKey, Convoy>,
    /// Accounts whose convoys were held up by a call that has now left.
    unblocked: Vec<Account>,
    last_id: u64,
    linked: bool,
    window: usize,
    queue_limit: usize,
}

impl<F, W, T: Copy> Outbox<F, W, T> {
    /// A call is let into a window or a queue that is not yet full, however large it is.
    pub(crate) fn new(window: usize, queue_limit: usize) -> Self {
        let (calls, balances, convoys, unblocked) = Default::default();
        Self {
            calls,
            balances,
            convoys,
            unblocked,
            last_id: 0,
            linked: false,
            window,
            queue_limit,
        }
    }

    /// How many calls have not ended.
    pub(crate) fn len(&self) -> usize {
        self.calls.len()
    }

    /// The bytes of the calls that have left and are not answered.
    pub(crate) fn in_flight(&self) -> usize {
        self.balances.iter().map(|balance| balance.in_flight).sum()
    }

    /// The calls that are waited for, each with its number and whether it is queued.
    pub(crate) fn sketches(&self) -> impl Iterator<Item = (u64, bool, &Sketch)> {
        let awaited = self.calls.iter().filter(|(_, it)| it.waiter.is_some());
        awaited.map(|(&id, it)| (id, matches!(it.stage, Stage::Queued(_)), &it.sketch))
    }

    pub(crate) fn waiter(&self, id: u64) -> Option<&W> {
        self.calls.get(&id)?.waiter.as_ref()
    }

    /// How many calls there have been.
    pub(crate) fn total(&self) -> u64 {
        self.last_id
    }

    #[inline]
    pub(crate) fn would_depart(&self, account: Account) -> bool {
        let clear = |balance: &Balance| balance.queued == 0 && balance.in_flight < self.window;
        self.linked && self.balances.get(account.0).is_none_or(clear)
    }

    /// Whether earlier calls on `target` are queued.
    #[inline]
    pub(crate) fn has_convoy(&self, target: Option<ValueKey>) -> bool {
        target.is_some_and(|target| self.convoys.contains_key(&target))
    }

    /// Whether a call of any size would depart at once.
    pub(crate) fn is_ready(&self, depth: u16) -> bool {
        Account::at_depth(depth).all(|account| self.would_depart(account))
    }

    fn is_full(&self, account: Account) -> bool {
        // Calls that wait only for the link have their credit already.
        let credit = if self.linked { 0 } else { self.window };
        self.balances[account.0].queued >= self.queue_limit.saturating_add(credit)
    }

    /// Whether this call is in a queue that is full.
    pub(crate) fn overflows(&self, id: u64) -> bool {
        (self.calls.get(&id))
            .is_some_and(|it| matches!(it.stage, Stage::Queued(_)) && self.is_full(it.account))
    }

    /// Gives the call back if its queue is full, unless the caller is `patient`.
    #[inline(always)]
    pub(crate) fn submit(
        &mut self,
        call: NewCall<F, W>,
        patient: bool,
    ) -> Result<Admission<F>, NewCall<F, W>> {
        let departs = !self.has_convoy(call.target) && self.would_depart(call.account);
        if self.balances.len() <= call.account.0 {
            self.balances.resize_with(
                (call.account.depth() + 1) * Account::PER_DEPTH,
                Balance::default,
            );
        }
        if !departs && !patient && self.is_full(call.account) {
            return Err(call);
        }
        self.last_id += 1;
        let (id, cost) = (self.last_id, call.bytes + OVERHEAD);
        let NewCall {
            frame,
            waiter,
            account,
            deadline,
            target,
            at_once,
            sketch,
            ..
        } = call;
        let convoy = target.filter(|_| !departs);
        if let Some(target) = convoy {
            self.join_convoy(target, id, account);
        }
        let balance = &mut self.balances[account.0];
        let (stage, admission) = if departs {
            balance.in_flight += cost;
            (
                if at_once {
                    Stage::Sent(None)
                } else {
                    Stage::Departing
                },
                Admission::Departs(Departure {
                    id,
                    frame,
                    deadline,
                }),
            )
        } else {
            balance.queued += cost;
            balance.queue.push_back(id);
            (
                Stage::Queued(Box::new(frame)),
                Admission::Queued(id, account),
            )
        };
        self.calls.insert(
            id,
            Entry {
                stage,
                waiter: Some(waiter),
                account,
                cost,
                deadline,
                detached: false,
                convoy,
                sketch,
            },
        );
        Ok(admission)
    }

    /// Adds a call to a convoy, and moves the earlier ones of less depth to its own.
    fn join_convoy(&mut self, target: ValueKey, id: u64, account: Account) {
        let (least_depth, calls) = (account.depth(), VecDeque::new());
        let convoy = (self.convoys.entry(target)).or_insert(Convoy { least_depth, calls });
        if std::mem::replace(&mut convoy.least_depth, least_depth) < least_depth {
            for id in &convoy.calls {
                if let Some(entry) = self.calls.get_mut(id)
                    && matches!(entry.stage, Stage::Queued(_))
                    && entry.account.depth() < least_depth
                {
                    let moved = Account(
                        least_depth * Account::PER_DEPTH + entry.account.0 % Account::PER_DEPTH,
                    );
                    self.balances[entry.account.0].queued -= entry.cost;
                    self.balances[moved.0].queued += entry.cost;
                    self.balances[moved.0].queue.push_back(*id);
                    for account in [std::mem::replace(&mut entry.account, moved), moved] {
                        if !self.unblocked.contains(&account) {
                            self.unblocked.push(account);
                        }
                    }
                }
            }
        }
        convoy.calls.push_back(id);
    }

    /// Call it after a call of this convoy has been sent, or has ended.
    fn advance_convoy(&mut self, target: ValueKey) {
        let Some(convoy) = self.convoys.get_mut(&target) else {
            return;
        };
        let has_left = |id: &mut u64| {
            (self.calls.get(id))
                .is_none_or(|entry| matches!(entry.stage, Stage::Sent(_) | Stage::InDoubt))
        };
        while convoy.calls.pop_front_if(has_left).is_some() {}
        match convoy.calls.front().map(|id| self.calls[id].account) {
            None => drop(self.convoys.remove(&target)),
            Some(account) if !self.unblocked.contains(&account) => self.unblocked.push(account),
            Some(_) => {}
        }
    }

    /// The next queued call for which there is credit: in `account`, or where a convoy can now go on.
    pub(crate) fn next_departure(&mut self, account: Account) -> Option<Departure<F>> {
        while let Some(&other) = self.unblocked.last() {
            match self.next_in(other) {
                None => self.unblocked.pop(),
                departure => return departure,
            };
        }
        self.next_in(account)
    }

    fn next_in(&mut self, account: Account) -> Option<Departure<F>> {
        let balance = self.balances.get_mut(account.0).filter(|_| self.linked)?;
        while balance.in_flight < self.window {
            let id = balance.queue.pop_front()?;
            let Some(entry) = self
                .calls
                .get_mut(&id)
                .filter(|entry| entry.account == account)
            else {
                continue;
            };
            if (entry.convoy).is_some_and(|target| self.convoys[&target].calls[0] != id) {
                // Whoever sends the call before it comes back for more.
                balance.queue.push_front(id);
                break;
            }
            let Stage::Queued(frame) = std::mem::replace(&mut entry.stage, Stage::Departing) else {
                unreachable!("only queued calls are in a queue");
            };
            balance.queued -= entry.cost;
            balance.in_flight += entry.cost;
            return Some(Departure {
                id,
                frame: *frame,
                deadline: entry.deadline,
            });
        }
        None
    }

    /// Records that a departing call is with the link.
    #[inline]
    pub(crate) fn sent(&mut self, id: u64, ticket: Option<T>) -> Meanwhile {
        let entry = self.calls.get_mut(&id);
        let Some(entry) = entry.filter(|entry| !matches!(entry.stage, Stage::InDoubt)) else {
            return Meanwhile::default();
        };
        entry.stage = Stage::Sent(ticket);
        let meanwhile = Meanwhile {
            abandoned: entry.waiter.is_none(),
            detached: entry.detached,
        };
        if let Some(target) = entry.convoy.take() {
            self.advance_convoy(target);
        }
        meanwhile
    }

    /// Ends a call that has left, and returns its credit. Yields its waiter, account and deadline.
    #[inline(always)]
    pub(crate) fn answer(&mut self, id: u64) -> Option<(Option<W>, Account, Moment)> {
        let std::collections::hash_map::Entry::Occupied(found) = self.calls.entry(id) else {
            return None;
        };
        if matches!(found.get().stage, Stage::Queued(_)) {
            return None;
        }
        let entry = found.remove();
        self.balances[entry.account.0].in_flight -= entry.cost;
        if let Some(target) = entry.convoy {
            self.advance_convoy(target);
        }
        Some((entry.waiter, entry.account, entry.deadline))
    }

    pub(crate) fn abandon(&mut self, id: u64) -> Option<(W, Abandoned<F, T>)> {
        let entry = self.calls.get_mut(&id)?;
        let waiter = entry.waiter.take()?;
        entry.deadline = Moment::NEVER;
        let abandoned = match std::mem::replace(&mut entry.stage, Stage::Departing) {
            Stage::Departing => Abandoned::Departing,
            Stage::InDoubt => {
                self.calls.remove(&id);
                Abandoned::InDoubt
            }
            Stage::Sent(ticket) => {
                entry.stage = Stage::Sent(None);
                Abandoned::Sent(ticket)
            }
            Stage::Queued(frame) => {
                let balance = &mut self.balances[entry.account.0];
                balance.queued -= entry.cost;
                let account = entry.account;
                let convoy = self.calls.remove(&id).and_then(|entry| entry.convoy);
                if convoy.is_some() && !self.unblocked.contains(&account) {
                    self.unblocked.push(account);
                }
                // Keeps a queue that never moves from growing with the calls that give up on it.
                if balance.queue.len() > 2 * self.calls.len() {
                    balance.queue.retain(|id| self.calls.contains_key(id));
                }
                if let Some(target) = convoy {
                    self.advance_convoy(target);
                }
                Abandoned::Queued(*frame)
            }
        };
        Some((waiter, abandoned))
    }

    /// Lifts a call's deadline. True if the peer must be told now; otherwise its sender does that.
    pub(crate) fn detach(&mut self, id: u64) -> bool {
        let Some(entry) = self
            .calls
            .get_mut(&id)
            .filter(|entry| entry.waiter.is_some())
        else {
            return false;
        };
        (entry.detached, entry.deadline) = (true, Moment::NEVER);
        matches!(entry.stage, Stage::Sent(_))
    }

    /// The calls that are past their deadline, and the next deadline after `now`.
    pub(crate) fn overdue(&self, now: Moment) -> (Vec<u64>, Moment) {
        let deadlines = || self.calls.iter().map(|(&id, entry)| (id, entry.deadline));
        let overdue = deadlines()
            .filter(|&(_, deadline)| deadline <= now)
            .map(|(id, _)| id);
        let next = deadlines()
            .map(|(_, deadline)| deadline)
            .filter(|&deadline| deadline > now)
            .min();
        (overdue.collect(), next.unwrap_or(Moment::NEVER))
    }

    /// There is a link. Yields the accounts whose queues can now move.
    pub(crate) fn link_up(&mut self) -> Vec<Account> {
        self.linked = true;
        let waiting = self
            .balances
            .iter()
            .enumerate()
            .filter(|(_, balance)| balance.queued > 0);
        waiting.map(|(index, _)| Account(index)).collect()
    }

    /// The link is gone. The calls that were on it are in doubt until [`Self::end_doubt`].
    pub(crate) fn link_down(&mut self) {
        self.linked = false;
        self.balances
            .iter_mut()
            .for_each(|balance| balance.in_flight = 0);
        self.calls.retain(|_, entry| {
            if !matches!(entry.stage, Stage::Queued(_)) {
                (entry.stage, entry.cost, entry.convoy) = (Stage::InDoubt, 0, None);
            }
            entry.waiter.is_some()
        });
        let targets: Vec<_> = self.convoys.keys().copied().collect();
        targets
            .into_iter()
            .for_each(|target| self.advance_convoy(target));
    }

    /// Ends the calls that were on a broken link, and yields their waiters.
    pub(crate) fn end_doubt(&mut self) -> Vec<W> {
        let ended = (self.calls).extract_if(|_, entry| matches!(entry.stage, Stage::InDoubt));
        ended.filter_map(|(_, entry)| entry.waiter).collect()
    }

    /// Ends the calls that never left, and yields their waiters and frames.
    pub(crate) fn clear_queues(&mut self) -> Vec<(W, F)> {
        for balance in &mut self.balances {
            (balance.queued, balance.queue) = Default::default();
        }
        self.convoys.clear();
        let queued = self
            .calls
            .extract_if(|_, entry| matches!(entry.stage, Stage::Queued(_)));
        let parts = |(_, entry): (u64, Entry<F, W, T>)| match entry.stage {
            Stage::Queued(frame) => Some((entry.waiter?, *frame)),
            _ => None,
        };
        queued.filter_map(parts).collect()
    }

    /// Gives back the room of a burst that is over.
    pub(crate) fn shrink(&mut self) {
        if self.calls.is_empty() {
            self.calls.shrink_to(64);
            self.convoys.shrink_to_fit();
            self.balances.truncate(Account::PER_DEPTH);
            self.balances.shrink_to_fit();
            self.balances
                .iter_mut()
                .for_each(|balance| balance.queue = VecDeque::new());
        }
    }
}

#[cfg(test)]
#[path = "outbox_tests.rs"]
mod tests;
