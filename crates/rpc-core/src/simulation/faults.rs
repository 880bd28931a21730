//! What can go wrong in a run.

use std::time::Duration;

use super::Host;
use super::world::{self, Time, below, millis, now, one_in, one_of, tell};
use crate::link::simulated;

/// The agents' heartbeat limit.
pub(super) const LIMIT: Duration = Duration::from_secs(15);
/// The most faults before a run's calm, and the most after.
pub(super) const MOST_FAULTS: usize = 4;
/// Delays of up to this long add up to no death, even if all of a run's follow each other.
const BRIEF_MILLIS: u64 = 1200;

#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    Reset(Host, Host),
    /// Nothing gets from the first to the second, and perhaps nothing back.
    Partition(Host, Host, Duration),
    Freeze(Host, Duration),
    /// No handler can start.
    Busy(Host, Duration),
    StoreDown(Duration),
    /// Its system closes its connections, and refuses new ones.
    Kill(Host),
    /// It is never heard from again.
    Unplug(Host),
    /// Its program drops the agent.
    Quit(Host),
}

impl Fault {
    /// Only a `harsh` one can cost a worker its place.
    pub(super) fn draw(harsh: bool) -> Self {
        let mut hosts = Host::all();
        let (a, b) = (hosts.remove(below(hosts.len())), one_of(&hosts));
        let (brief, long) = (millis(1..BRIEF_MILLIS), millis(9_000..25_000));
        match below(if harsh { 14 } else { 8 }) {
            0..4 => Self::Reset(a, b),
            4 => Self::Partition(a, b, brief),
            5 => Self::Freeze(a, brief),
            6 => Self::Busy(a, one_of(&[brief, brief + LIMIT])),
            7 => Self::StoreDown(brief),
            8 | 9 => Self::Kill(a),
            10 => Self::Unplug(a),
            11 => Self::Quit(a),
            12 => Self::Partition(a, b, long),
            _ => Self::Freeze(a, long),
        }
    }

    /// Whether it lasts long enough to be taken for a death.
    pub(super) fn is_long(self) -> bool {
        matches!(self, Self::Partition(.., time) | Self::Freeze(_, time) if time.as_millis() > BRIEF_MILLIS.into())
    }

    /// The host whose life it ends.
    pub(super) fn victim(self) -> Option<Host> {
        match self {
            Self::Kill(host) | Self::Unplug(host) | Self::Quit(host) => Some(host),
            _ => None,
        }
    }

    /// Says how long it lasts.
    pub(super) fn strike(self) -> Duration {
        tell(format_args!("FAULT {self:?}"));
        world::with(|world| world.journal.faults.push((now(), self)));
        let prolong = |until: &mut Time, time| {
            *until = (now() + time).max(*until);
            time
        };
        match self {
            Self::Reset(a, b) => simulated::reset(a, b),
            Self::Partition(a, b, time) => {
                let cut = |from: Host, to| {
                    from.with(|it| prolong(it.cut_until.entry(to).or_default(), time))
                };
                if !one_in(3) {
                    cut(b, a);
                }
                return cut(a, b);
            }
            Self::Freeze(host, time) => return host.with(|it| prolong(&mut it.frozen_until, time)),
            Self::Busy(host, time) => return host.with(|it| prolong(&mut it.busy_until, time)),
            Self::StoreDown(time) => {
                return world::with(|world| prolong(&mut world.store_down_until, time));
            }
            Self::Kill(host) => {
                host.with(|it| _ = it.life.crashed.get_or_insert(now()));
                simulated::hang_up(host);
            }
            Self::Unplug(host) => host.with(|it| {
                it.life.crashed.get_or_insert(now());
                it.is_unplugged = true;
            }),
            // Dropping `join` ends the agent's runtime, which here is everybody's.
            Self::Quit(host) if host.life().joined.is_none() => return Self::Kill(host).strike(),
            Self::Quit(host) => host.with(|it| _ = it.life.quit.get_or_insert(now())),
        }
        let program = self
            .victim()
            .and_then(|host| host.with(|it| it.program.clone()));
        program.inspect(|program| program.abort());
        Duration::ZERO
    }
}
