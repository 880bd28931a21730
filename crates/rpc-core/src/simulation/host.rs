//! The machines that workers run on, and what holds them and the network between them up.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Weak};

use tokio::task::AbortHandle;
use tokio::time::sleep;

use super::journal::Life;
use super::world::{self, Time, latency, now, wait_out};
use crate::call::Hub;
use crate::id::Seat;

/// The machine of one life of a worker. A worker that restarts gets another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Host(usize);

#[derive(Default)]
pub(super) struct Machine {
    /// The number in its worker's name.
    pub(super) rank: usize,
    pub(super) program: Option<AbortHandle>,
    pub(super) hub: Weak<Hub>,
    pub(super) frozen_until: Time,
    /// Its handler threads are all taken until then.
    pub(super) busy_until: Time,
    /// Nothing from it reaches these until then.
    pub(super) cut_until: BTreeMap<Host, Time>,
    pub(super) is_unplugged: bool,
    pub(super) life: Life,
}

impl Host {
    pub(super) fn new(rank: usize) -> Self {
        world::with(|world| {
            world.machines.push(Machine {
                rank,
                ..Machine::default()
            });
            Self(world.machines.len() - 1)
        })
    }

    pub(super) fn all() -> Vec<Self> {
        (0..world::with(|world| world.machines.len()))
            .map(Self)
            .collect()
    }

    /// A worker gives this as its language, which the roster takes to all its peers.
    pub(super) fn language(self) -> String {
        self.0.to_string()
    }

    pub(crate) fn speaking(language: &str) -> Self {
        Self(language.parse().expect("a host's number"))
    }

    pub(crate) fn of(hub: &Hub) -> Self {
        Self::at(hub, hub.own_seat())
    }

    pub(super) fn at(hub: &Hub, seat: Seat) -> Self {
        Self::speaking(hub.language_of(seat))
    }

    /// Its rank, unless a later host has that.
    pub(super) fn last_of_its_rank(self) -> Option<usize> {
        world::with(|world| {
            let (rank, later) = (world.machines[self.0].rank, &world.machines[self.0 + 1..]);
            later.iter().all(|it| it.rank != rank).then_some(rank)
        })
    }

    pub(super) fn with<T>(self, act: impl FnOnce(&mut Machine) -> T) -> T {
        world::with(|world| act(&mut world.machines[self.0]))
    }

    pub(super) fn life(self) -> Life {
        self.with(|machine| machine.life.clone())
    }

    /// Its agent's inside, from when it has joined until it stops.
    pub(super) fn hub(self) -> Option<Arc<Hub>> {
        let hub = self.with(|machine| machine.hub.upgrade());
        hub.filter(|hub| !hub.is_stopped())
    }

    /// What is left of its agent then runs down unheard.
    pub(crate) fn has_crashed(self) -> bool {
        self.with(|machine| machine.life.crashed.is_some())
    }

    pub(crate) async fn thawed(self) {
        wait_out(|world| world.machines[self.0].frozen_until).await;
    }

    pub(super) async fn pause(self, time: Time) {
        sleep(time).await;
        self.thawed().await;
    }

    pub(crate) async fn has_a_thread(self) {
        wait_out(|world| world.machines[self.0].busy_until).await;
        self.pause(latency() / 4).await;
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host {}", self.0)
    }
}

/// The way of something that has just been sent.
pub(crate) struct Journey {
    from: Host,
    to: Host,
    earliest: Time,
}

impl Journey {
    pub(crate) fn new(from: Host, to: Host) -> Self {
        let earliest = now().max(from.with(|machine| machine.frozen_until)) + latency();
        Self { from, to, earliest }
    }

    /// A partition only delays it, as TCP tries again.
    pub(crate) async fn end(self) {
        wait_out(|world| {
            let [from, to] = [self.from, self.to].map(|host| &world.machines[host.0]);
            match from.is_unplugged || to.is_unplugged {
                true => Time::MAX,
                false => (self.earliest.max(to.frozen_until))
                    .max(from.cut_until.get(&self.to).copied().unwrap_or_default()),
            }
        })
        .await;
    }
}
