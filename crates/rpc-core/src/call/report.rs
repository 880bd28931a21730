//! What a hub says of itself to an onlooker. It waits for no handler.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::hub::{Hub, Peer};
use super::{CallContext, DevicePath, LinkStatus};
use crate::clock::Moment;
use crate::id::{Seat, Transport, WorkerKey};
use crate::link::{NOT_OFFERED, Visitor};
use crate::memory;
use crate::observe::Load;
use crate::observe::record::Side;
use crate::peer::{Sketch, Standing};
use crate::status::{CallName, CallReport, Link, PeerReport, Report, Stage, Statement};

/// A report has this many of the oldest calls that its worker makes, and as many that it serves.
const MOST_CALLS: usize = 100;

fn oldest<T>(calls: impl IntoIterator<Item = T>, since: impl Fn(&T) -> Moment) -> Vec<T> {
    let mut calls: Vec<_> = calls.into_iter().collect();
    if calls.len() > MOST_CALLS {
        calls.select_nth_unstable_by_key(MOST_CALLS, &since);
        calls.truncate(MOST_CALLS);
    }
    calls.sort_by_key(since);
    calls
}

impl Hub {
    pub(super) async fn answer_onlooker(&self, onlooker: Visitor) {
        let is_listed = |seat| {
            self.peer(WorkerKey::Seat(seat))
                .is_some_and(|it| self.is_listed(it))
        };
        let statement = Statement {
            report: self.report(),
            directory: (onlooker.offer.directory).then(|| self.endpoint.directory(is_listed)),
        };
        if let Err(error) = onlooker.tell(&statement).await {
            tracing::debug!(%error, "an onlooker did not take its answer");
        }
    }

    /// An elastic group lists its members, and those of the dead whose names have not been taken again.
    fn is_listed(&self, peer: &Peer) -> bool {
        let has_its_name = || self.seat_of(WorkerKey::Name(peer.info.name())) == Some(peer.seat);
        let has_left = || {
            matches!(
                self.standing(peer.seat),
                Standing::Finished | Standing::Left
            )
        };
        !self.is_elastic() || peer.seat == self.own_seat || has_its_name() && !has_left()
    }

    pub(super) fn load(&self) -> Load {
        let (references, usage) = (self.reference_counts(), memory::usage());
        let mut load = Load {
            pool_used_bytes: usage.used,
            pool_spare_bytes: usage.spare,
            shared_bytes: usage.shared,
            shared_values: references.shared_values,
            references: references.foreign_references,
            ..Load::default()
        };
        self.handlers.count(&mut load);
        for peer in self.peers().iter() {
            load.calls_awaited += peer.state.lock().outbox.sketches().count();
            load.calls_owed += peer.inbox.lock().unanswered().len();
        }
        load
    }

    fn report(&self) -> Report {
        let (peers, now) = (self.peers(), Moment::now());
        let made = peers.iter().flat_map(|peer| {
            let state = peer.state.lock();
            let calls = oldest(state.outbox.sketches(), |(.., sketch)| sketch.since);
            let own =
                |(id, is_queued, sketch): (_, _, &Sketch)| (peer, id, is_queued, sketch.clone());
            calls.into_iter().map(own).collect::<Vec<_>>()
        });
        let made = oldest(made, |(.., sketch)| sketch.since).into_iter();
        let served = peers.iter().flat_map(|peer| peer.inbox.lock().unanswered());
        let served = oldest(served, |call| call.0.arrived).into_iter();
        let seats = (0..self.seats() as u32).map(|seat| self.at(Seat(seat)));
        let others = seats.filter(|peer| self.is_listed(peer));
        Report {
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            pid: std::process::id(),
            is_shutting_down: self.has_arrived.load(Relaxed),
            devices: self.own().assignment.devices.iter().copied().collect(),
            load: self.load(),
            peers: others.filter_map(|peer| self.report_peer(peer)).collect(),
            calls: (made.map(|call| self.report_made(call, now)))
                .chain(served.map(|call| report_served(&call, now)))
                .collect(),
        }
    }

    /// `None` if there is nothing to say of it.
    fn report_peer(&self, peer: &Peer) -> Option<PeerReport> {
        let state = peer.state.lock();
        let session = state.session.clone();
        let gone = match &state.standing {
            Standing::Present => None,
            Standing::Finished | Standing::Left => Some("it has shut down".to_owned()),
            Standing::Dead(reason) => Some(format!("it is dead: {reason}")),
        };
        let trouble = Some(state.trouble.clone()).filter(|it| session.is_none() && !it.is_empty());
        drop(state);
        let link = session.filter(|_| peer.seat != self.own_seat);
        let report = PeerReport {
            name: peer.info.name().to_owned(),
            link: link.map(|session| in_words(session.status())),
            trouble: trouble.filter(|_| gone.is_none()),
            gone,
            device_map: peer.assignment.to.iter().collect(),
        };
        let has_news = report.link.is_some() || report.trouble.is_some() || report.gone.is_some();
        (has_news || !report.device_map.is_empty()).then_some(report)
    }

    fn report_made(
        &self,
        (peer, number, is_queued, sketch): (&Arc<Peer>, u64, bool, Sketch),
        now: Moment,
    ) -> CallReport {
        let name = |caller: &Peer, callee: &Peer, number| CallName {
            caller: caller.info.name().to_owned(),
            callee: callee.info.name().to_owned(),
            number,
        };
        CallReport {
            name: name(self.own(), peer, number),
            side: Side::Caller,
            function: sketch.function.into_owned(),
            seconds: now.since(sketch.since).as_secs_f64(),
            stage: match (is_queued, peer.session()) {
                (false, _) => Stage::Sent,
                (true, None) => Stage::AwaitsLink,
                (true, Some(_)) => Stage::AwaitsCredit,
            },
            nested_in: (sketch.parent).map(|(seat, id)| name(self.at(seat), self.own(), id.get())),
        }
    }
}

fn report_served(call: &CallContext, now: Moment) -> CallReport {
    let served = &call.0;
    CallReport {
        name: CallName {
            caller: call.caller().name().to_owned(),
            callee: call.info().name().to_owned(),
            number: served.id,
        },
        side: Side::Callee,
        function: served.label.as_deref().unwrap_or(served.function).into(),
        seconds: now.since(served.arrived).as_secs_f64(),
        stage: match () {
            () if served.has_started.load(Relaxed) => Stage::Running,
            () if !served.is_whole.load(Relaxed) => Stage::Arriving,
            () if served.is_waiting_for_turn() => Stage::AwaitsTurn,
            () => Stage::AwaitsThread,
        },
        nested_in: None,
    }
}

fn in_words(mut link: LinkStatus) -> Link {
    // The worker that dials does not even try those that its own setting leaves out.
    let faster: &[_] = match link.transport {
        Transport::Local | Transport::SharedMemory => &[],
        Transport::Tcp | Transport::Custom(_) => &[Transport::SharedMemory],
        Transport::Grpc => &[Transport::SharedMemory, Transport::Tcp],
    };
    for &kind in faster {
        if link.fallbacks.iter().all(|(tried, _)| *tried != kind) {
            link.fallbacks.push((kind, NOT_OFFERED.to_owned()));
        }
    }
    let path = |DevicePath {
                    source,
                    target,
                    path,
                    reason,
                }| match reason {
        Some(reason) => format!("{source} to {target}: {path} ({reason})"),
        None => format!("{source} to {target}: {path}"),
    };
    let fallbacks = link.fallbacks.into_iter();
    Link {
        transport: link.transport.to_string(),
        encrypted: link.encrypted,
        fallbacks: fallbacks
            .map(|(kind, why)| (kind.to_string(), why))
            .collect(),
        device_paths: link.devices.into_iter().map(path).collect(),
    }
}
