//! The agent's I/O thread. It reads the links that nobody else is reading, and keeps the time: leases,
//! deadlines, letters and heartbeats. It runs no user code, so a busy worker still shows that it is alive.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use super::CallContext;
use super::connect::NO_ANSWER;
use super::hub::{Hub, Peer};
use super::lease::{Finding, TICK};
use super::session::{Seen, Session};
use crate::clock::Moment;
use crate::error::CallErrorKind;
use crate::id::Seat;
use crate::link::{Bell, BellListener, Handoff, Tower};
use crate::memory::{self, pool::Keeper};
use crate::observe::Load;
use crate::peer::{Pulse, Standing};
use crate::wire::{Frame, Kind};

/// Deadlines are found by a scan, so that a call costs no timer. Scans are this far apart for each
/// call in flight, which keeps their share of a core small.
const SCAN_PAUSE_PER_CALL: Duration = Duration::from_nanos(500);

/// How other threads get the I/O thread's attention.
pub(super) struct Watch {
    pub(super) tower: Arc<Tower>,
    pulse: Pulse,
    /// No call's deadline is earlier.
    alarm: AtomicU64,
    /// Whether any session may be holding calls back.
    pub(super) holding: AtomicBool,
    ended: AtomicBool,
}

impl Watch {
    pub(super) fn new(tower: Arc<Tower>, pulse: Pulse) -> Self {
        let (holding, ended) = Default::default();
        Self {
            tower,
            pulse,
            alarm: AtomicU64::new(Moment::NEVER.0),
            holding,
            ended,
        }
    }

    pub(super) fn bell(&self, worker: Seat) -> Bell {
        self.tower.bell(worker.index())
    }

    /// Call it after recording a call with this deadline.
    #[inline]
    pub(super) fn wake_by(&self, deadline: Moment, now: Moment) {
        if deadline.0 < self.alarm.load(SeqCst) {
            self.alarm.fetch_min(deadline.0, SeqCst);
            // A later deadline is noticed at the next heartbeat.
            if deadline.since(now) < 2 * self.pulse.period {
                self.tower.wake();
            }
        }
    }

    pub(super) fn end(&self) {
        self.ended.store(true, SeqCst);
        self.tower.wake();
    }
}

/// When the I/O thread next has each of its duties.
pub(super) struct Schedule {
    keeper: Keeper,
    /// When it last woke.
    now: Moment,
    tick: Moment,
    beat: Moment,
    scan: Moment,
}

impl Schedule {
    pub(super) fn new(watch: &Watch) -> Self {
        let now = Moment::now();
        Self {
            keeper: Keeper::new(),
            now,
            tick: Moment::NEVER,
            beat: now + watch.pulse.period,
            scan: now,
        }
    }

    fn alarm(&self, watch: &Watch) -> Moment {
        Moment(watch.alarm.load(SeqCst)).max(self.scan)
    }
}

impl Hub {
    pub(super) fn start_watch(self: &Arc<Self>, bells: BellListener) -> io::Result<()> {
        let hub = self.clone();
        #[cfg(test)]
        if crate::simulation::is_on() {
            self.runtime.spawn(hub.simulate_watch(bells));
            return Ok(());
        }
        std::thread::Builder::new()
            .name("rpc-io".to_owned())
            .spawn(move || hub.observer.span.in_scope(|| hub.keep_watch(bells)))
            .map(drop)
    }

    fn keep_watch(self: &Arc<Self>, mut bells: BellListener) {
        let mut schedule = Schedule::new(&self.watch);
        while let Some(longest) = self.next_wait(&mut schedule) {
            self.do_duties(bells.wait(longest), &mut schedule);
        }
        if let Some(meters) = &self.observer.meters {
            meters.show(&Load::default());
        }
    }

    /// How long the I/O thread may wait for a bell, unless it is to end.
    pub(super) fn next_wait(&self, next: &mut Schedule) -> Option<Duration> {
        let watch = &self.watch;
        let ticking =
            self.leases.are_open() || watch.holding.load(SeqCst) || self.refs.has_mail.load(SeqCst);
        next.tick = match ticking {
            true => next.tick.min(next.now + TICK),
            false => Moment::NEVER,
        };
        let due = next.alarm(watch).min(next.tick).min(next.beat);
        (!watch.ended.load(SeqCst)).then(|| due.since(Moment::now()))
    }

    /// Reads the links whose bells have `rung`, and does whatever is due.
    pub(super) fn do_duties(
        self: &Arc<Self>,
        rung: impl Iterator<Item = usize>,
        next: &mut Schedule,
    ) {
        for number in rung {
            if let Some(session) = self.at(Seat(number as u32)).session() {
                self.read(&session, Moment::now(), Handoff::answer);
            }
        }
        let now = Moment::now();
        next.now = now;
        if now >= next.alarm(&self.watch) {
            next.scan = now + SCAN_PAUSE_PER_CALL * self.expire_calls(now);
        }
        if now >= next.tick {
            self.check_leases();
            self.release_held();
            self.send_letters();
            next.tick = Moment::NEVER;
        }
        if now >= next.beat {
            self.peers().iter().for_each(|peer| self.beat(peer, now));
            self.forget_the_gone();
            self.handlers.shrink();
            self.shrink_ledger();
            self.report_long_waits(now);
            memory::age(&next.keeper, now);
            if let Some(meters) = &self.observer.meters {
                meters.show(&self.load());
            }
            next.beat = Moment::now() + self.watch.pulse.period;
        }
    }

    /// Ends the calls, made and served, that are past their deadline. Says how many it looked at.
    fn expire_calls(self: &Arc<Self>, now: Moment) -> u32 {
        // First, so that a call which this scan misses sets the alarm itself.
        self.watch.alarm.store(Moment::NEVER.0, SeqCst);
        let (mut next, mut count) = (Moment::NEVER, 0);
        for peer in self.peers().iter() {
            let state = peer.state.lock();
            let (overdue, earliest) = state.outbox.overdue(now);
            (next, count) = (next.min(earliest), count + state.outbox.len());
            drop(state);
            overdue
                .into_iter()
                .for_each(|id| self.abandon(peer, id, CallErrorKind::TimedOut));
            // The caller cancels these too, unless it is frozen or cut off.
            let calls = peer.inbox.lock().unanswered();
            for CallContext(served) in calls {
                count += 1;
                match served.deadline() {
                    deadline if deadline <= now => served.cancel(),
                    deadline => next = next.min(deadline),
                }
            }
        }
        self.watch.alarm.fetch_min(next.0, SeqCst);
        u32::try_from(count).unwrap_or(u32::MAX)
    }

    /// Picks up what the holders of leases have left lying for a whole tick.
    fn check_leases(self: &Arc<Self>) {
        if !self.leases.are_open() {
            return;
        }
        let (mut used, mut lost) = (false, false);
        for session in self.sessions() {
            session.flush();
            match session.polled.swap(false, Relaxed) {
                true => used = true,
                false => lost |= self.rest(&session) == Seen::Frames,
            }
        }
        lost |= self.recall_scout(false);
        let finding = match (lost, used) {
            (true, _) => Finding::BetLost,
            (false, true) => Finding::Used,
            (false, false) => Finding::Unused,
        };
        if self.leases.settle(finding) {
            self.sessions().for_each(|session| self.reclaim(&session));
            self.recall_scout(true);
        }
    }

    /// As `rest`, but it takes the reader's role in any case. So a poller either is seen here, or
    /// sees afterwards that leases are closed.
    fn reclaim(self: &Arc<Self>, session: &Arc<Session>) {
        session.flush();
        self.read(session, Moment::now(), Handoff::rest);
    }

    /// Checks on one peer, shows it that we are alive, and tidies what is kept for it.
    fn beat(self: &Arc<Self>, peer: &Arc<Peer>, now: Moment) {
        let mut state = peer.state.lock();
        state.outbox.shrink();
        let (session, dialling) = (state.session.clone(), state.dialling);
        drop(state);
        peer.inbox.lock().shrink();
        if let Some(session) = &session {
            session.link.age(now);
        }
        if peer.seat == self.own_seat {
            return;
        }
        let heard = peer.heard.swap(false, Relaxed) || session.is_none() && !dialling;
        let is_silent = peer.state.lock().silence.check(heard, self.watch.pulse);
        if is_silent {
            let limit = self.settings.heartbeat_timeout;
            let reason = match session {
                Some(_) => format!("it gave no sign of life within {limit:?}"),
                None => {
                    let state = peer.state.lock();
                    let trouble = Some(&*state.trouble).filter(|it| !it.is_empty());
                    let trouble = trouble.unwrap_or(NO_ANSWER);
                    format!("it could not be reached within {limit:?} ({trouble})")
                }
            };
            self.part_with(peer, Standing::Dead(reason));
        } else if let Some(session) = session {
            // The peer may beat more slowly than this worker's limit allows, and is then asked.
            session.signal(Frame::signal(
                if heard { Kind::Heartbeat } else { Kind::Ping },
                0,
            ));
        }
    }
}
