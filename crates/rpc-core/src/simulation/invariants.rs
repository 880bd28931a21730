//! What must hold in every run. That no run hangs is the director's own check.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;

use super::Host;
use super::faults::{Fault, LIMIT};
use super::journal::{self, Call, Journal};
use super::world::Time;
use crate::call::Hub;
use crate::id::{Seat, WorkerKey};
use crate::peer::ReferenceCounts;
use crate::{CallError, CallErrorKind};

type Check = Result<(), String>;

fn each_agent(check: impl Fn(&Arc<Hub>) -> Check) -> Check {
    Host::all().into_iter().try_for_each(|host| {
        let checked = host.hub().as_ref().map_or(Ok(()), &check);
        checked.map_err(|problem| format!("{host:?} {problem}"))
    })
}

/// In a calm: no call is left, and all credit is back.
pub(super) fn calls_are_over() -> Check {
    each_agent(|hub| {
        hub.tally().ok_or("has calls or letters left")?;
        let seats = (0..hub.seats() as u32).map(|seat| WorkerKey::Seat(Seat(seat)));
        for peer in seats.filter(|&peer| hub.link_status(peer).is_some()) {
            for depth in [None, Some(0), Some(1)] {
                let ready = hub.ready(peer, depth).now_or_never();
                drop(ready.ok_or(format!("lacks credit with {peer}"))?);
            }
        }
        Ok(())
    })
}

/// Once no reference is left: no value is.
pub(super) fn values_are_freed() -> Check {
    each_agent(|hub| match (hub.owned_values(), hub.reference_counts()) {
        (0, counts) if counts == ReferenceCounts::default() => Ok(()),
        left => Err(format!("has values or hand-overs left: {left:?}")),
    })
}

/// In a calm: a worker lists all that run, unless it has declared them dead. An elastic group lists no others.
pub(super) fn members_agree() -> Check {
    each_agent(|hub| {
        let listed = hub.members().into_iter();
        let listed: Vec<_> = listed.map(|(seat, _)| Host::at(hub, seat)).collect();
        let dead = Host::of(hub).life().deaths;
        let is_wrong = |host: &Host| match host.hub() {
            Some(_) => !listed.contains(host) && !dead.contains_key(host),
            None => listed.contains(host) && hub.is_elastic(),
        };
        let wrong = Host::all().into_iter().find(is_wrong);
        wrong.map_or(Ok(()), |host| Err(format!("is wrong about {host:?}")))
    })
}

/// At the end: no cycle or task keeps an agent's inside.
pub(super) fn agents_are_freed() -> Check {
    let is_kept = |host: &Host| host.with(|machine| machine.hub.strong_count() > 0);
    let kept = Host::all().into_iter().find(is_kept);
    kept.map_or(Ok(()), |host| {
        Err(format!("the agent of {host:?} is never freed"))
    })
}

pub(super) fn check_journal(is_elastic: bool, has_short_queue: bool) {
    let journal = journal::with(|journal| journal.clone());
    let run = Run {
        journal,
        is_elastic,
        has_short_queue,
    };
    run.functions_run_once_and_errors_say_whether_they_may_have();
    run.calls_fail_only_for_a_reason();
    run.calls_end_in_time();
    run.calls_on_a_value_start_in_order();
    run.no_value_is_freed_while_it_is_held();
    run.only_the_silent_are_declared_dead();
    run.workers_join_unless_one_is_lost();
    match is_elastic {
        true => run.an_elastic_worker_leaves_only_when_its_calls_are_done(),
        false => run.a_group_ends_only_when_all_is_done(),
    }
    run.shutdown_loses_nobody_for_no_reason();
}

struct Run {
    journal: Journal,
    is_elastic: bool,
    has_short_queue: bool,
}

fn by(time: Option<Time>, limit: Time) -> bool {
    time.is_some_and(|time| time <= limit)
}

/// The graceful shutdowns: when, whose, and without whom.
fn endings() -> Vec<(Time, Host, Vec<Host>)> {
    let ending = |host: Host| Some((host.life().stopped?, host, host.life().lost?));
    Host::all().into_iter().filter_map(ending).collect()
}

/// These two also hold if it was the stop at that very time which ended it.
fn is_awaited_after(call: &Call, time: Time) -> bool {
    let is_stop = |error: &CallError| *error.kind() == CallErrorKind::ShutDown;
    (call.ended.as_ref())
        .is_some_and(|(ended, outcome)| *ended > time || outcome.as_ref().is_err_and(is_stop))
}

fn is_served_after(call: &Call, time: Time) -> bool {
    (call.served)
        .is_some_and(|(ended, has_returned)| ended > time || call.is_detached && !has_returned)
}

impl Run {
    fn has_fault(&self, is_one: impl Fn(Fault) -> bool) -> bool {
        self.journal.faults.iter().any(|&(_, fault)| is_one(fault))
    }

    fn may_lose_workers(&self) -> bool {
        self.has_fault(|fault| fault.is_long() || fault.victim().is_some())
    }

    fn is_given_up(&self, host: Host, time: Time) -> bool {
        let has_declared = |other: Host| by(other.life().deaths.get(&host).map(|it| it.0), time);
        by(host.life().gone(), time) || Host::all().into_iter().any(has_declared)
    }

    /// A holder that is given up no longer counts, and nor do those that it was handing the value to.
    fn is_written_off(&self, value: usize, time: Time) -> bool {
        let value = &self.journal.values[value];
        let mut concerned = value.holders.keys().chain([&value.owner]);
        concerned.any(|&host| self.is_given_up(host, time))
    }

    /// The workers that a call has come through, and its callee.
    fn path(&self, call: &Call) -> Vec<Host> {
        let chain =
            std::iter::successors(Some(call), |call| Some(&self.journal.calls[call.parent?]));
        chain.map(|call| call.caller).chain([call.callee]).collect()
    }

    fn errors(&self) -> impl Iterator<Item = (&Call, Time, &CallErrorKind)> {
        self.journal.calls.iter().filter_map(|call| {
            let (time, outcome) = call.ended.as_ref()?;
            Some((call, *time, outcome.as_ref().err()?.kind()))
        })
    }

    fn functions_run_once_and_errors_say_whether_they_may_have(&self) {
        for call in &self.journal.calls {
            let runs = self.journal.starts.iter().filter(|&&it| it == call.number);
            let allowed = match &call.ended {
                Some((_, Ok(()))) => 1..=1,
                Some((_, Err(error))) if !error.may_have_run() => 0..=0,
                _ => 0..=1,
            };
            let runs = runs.count();
            assert!(allowed.contains(&runs), "it has run {runs} times: {call:?}");
        }
    }

    fn calls_fail_only_for_a_reason(&self) {
        use CallErrorKind::*;
        let has_reset = self.has_fault(|fault| matches!(fault, Fault::Reset(..)));
        for (call, time, kind) in self.errors() {
            let has_reason = match kind {
                Overloaded(_) => self.has_short_queue,
                // The call that makes the value is another's, and may have had a deadline.
                NotMade { cause, .. } => match **cause {
                    Overloaded(_) => self.has_short_queue,
                    TimedOut | Cancelled | PeerLeft => true,
                    OutOfMemory(_) => false,
                    _ => self.has_fault(|_| true),
                },
                TimedOut => call.timeout.is_some() || call.parent.is_some(),
                LinkBroken(_) => {
                    has_reset
                        || [call.caller, call.callee]
                            .iter()
                            .any(|&it| self.is_given_up(it, time))
                }
                PeerDead(_) => self.is_given_up(call.callee, time),
                PeerLeft => {
                    by(call.callee.life().arrived, time) || by(call.callee.life().gone(), time)
                }
                ShutDown => by(call.caller.life().gone(), time),
                Gone => call
                    .target
                    .is_some_and(|value| self.is_written_off(value, time)),
                _ => false,
            };
            assert!(has_reason, "it has failed for no reason: {call:?}");
        }
    }

    fn calls_end_in_time(&self) {
        let is_delay = |fault| {
            matches!(
                fault,
                Fault::Partition(..) | Fault::Freeze(..) | Fault::Unplug(_)
            )
        };
        for call in &self.journal.calls {
            let Some((ended, _)) = call.ended else {
                continue;
            };
            if self
                .has_fault(|fault| matches!(fault, Fault::Freeze(host, _) if host == call.caller))
            {
                continue;
            }
            let deadline = call
                .timeout
                .map(|timeout| call.sent + timeout + Duration::from_millis(2));
            let notice = if self.has_fault(is_delay) {
                LIMIT
            } else {
                Duration::from_secs(1)
            };
            let death = call
                .callee
                .life()
                .crashed
                .map(|crashed| crashed.max(call.sent) + notice);
            let limit = deadline.into_iter().chain(death).min();
            assert!(
                limit.is_none_or(|limit| ended <= limit),
                "it has ended late: {call:?}"
            );
        }
    }

    fn calls_on_a_value_start_in_order(&self) {
        let mut last = BTreeMap::new();
        for call in self
            .journal
            .starts
            .iter()
            .map(|&number| &self.journal.calls[number])
        {
            if let Some(value) = call.target {
                let earlier = last.insert((call.caller, value), call.number);
                assert!(earlier < Some(call.number), "it was overtaken: {call:?}");
            }
        }
    }

    fn no_value_is_freed_while_it_is_held(&self) {
        for (number, value) in self.journal.values.iter().enumerate() {
            let Some(freed) = value.freed else { continue };
            let is_held = value.holders.values().any(|&until| until > freed);
            assert!(
                !is_held || self.is_written_off(number, freed),
                "value {number} was freed early: {value:?}"
            );
        }
    }

    fn only_the_silent_are_declared_dead(&self) {
        for judge in Host::all().into_iter().filter(|host| !host.has_crashed()) {
            for (dead, (time, reason)) in judge.life().deaths {
                // In an elastic group, the roster spreads any member's judgement.
                let judges = |host| host == judge || self.is_elastic;
                let was_silent = self.has_fault(|fault| match fault {
                    Fault::Freeze(host, _) => fault.is_long() && host == dead,
                    Fault::Partition(a, b, _) => {
                        fault.is_long() && (a == dead && judges(b) || b == dead && judges(a))
                    }
                    _ => false,
                });
                let deaths = dead.life().deaths.into_iter();
                let shuns = deaths
                    .filter(|(_, it)| it.0 <= time || Some(it.0) == dead.life().first_observed)
                    .any(|(host, _)| judges(host));
                assert!(
                    was_silent || shuns || by(dead.life().gone(), time),
                    "{judge:?} has declared {dead:?} dead: {reason}"
                );
            }
        }
    }

    fn workers_join_unless_one_is_lost(&self) {
        for host in Host::all() {
            if let Some(Err(error)) = host.life().joined {
                let is_excused = match self.is_elastic {
                    true => self.has_fault(Fault::is_long),
                    false => self.may_lose_workers(),
                };
                assert!(is_excused, "{host:?} could not join: {error}");
            }
        }
    }

    /// When the first worker of a fixed group ends, all that it counts on have arrived and have no call left.
    fn a_group_ends_only_when_all_is_done(&self) {
        let Some((time, first, lost)) = endings().into_iter().min() else {
            return;
        };
        for host in Host::all().into_iter().filter(|host| !lost.contains(host)) {
            assert!(
                by(host.life().arrived, time),
                "{first:?} has not waited for {host:?}"
            );
        }
        let counts = |host: &Host| !lost.contains(host) && !by(host.life().ended_badly(), time);
        for call in (self.journal.calls.iter()).filter(|call| self.path(call).iter().all(counts)) {
            let is_over = !is_awaited_after(call, time) && !is_served_after(call, time);
            assert!(is_over, "{first:?} has not waited for {call:?}");
        }
    }

    fn an_elastic_worker_leaves_only_when_its_calls_are_done(&self) {
        for (time, host, _) in endings() {
            for call in &self.journal.calls {
                let is_cut_short = call.caller == host && is_awaited_after(call, time)
                    || call.callee == host && is_served_after(call, time);
                assert!(!is_cut_short, "{host:?} has not waited for {call:?}");
            }
        }
    }

    /// No exchange of messages can make the last one safe. So a worker whose link is reset just as its group
    /// finishes can miss the goodbyes, and takes those that have finished for lost.
    fn shutdown_loses_nobody_for_no_reason(&self) {
        for host in Host::all() {
            for lost in host.life().lost.into_iter().flatten() {
                let stopped = lost.life().stopped.unwrap_or_default();
                let misses_goodbye = self.journal.faults.iter().any(|&(time, fault)| {
                    matches!(fault, Fault::Reset(a, b) if [a, b].iter().any(|it| [host, lost].contains(it))) && time + LIMIT / 3 > stopped
                });
                assert!(
                    self.may_lose_workers() || misses_goodbye,
                    "{host:?} has lost {lost:?}"
                );
            }
        }
    }
}
