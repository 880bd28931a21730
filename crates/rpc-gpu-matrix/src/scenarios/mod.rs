//! The scenarios, written once for every backend.
//!
//! # Adding one
//!
//! Write `async fn what_it_shows(rig: &Rig)` in the file of its topic, and name it in that file's
//! `scenarios!` list with a [`Scope`]. A new file also goes into [`all`].
//!
//! - With [`Scope::SHARED`] it runs in every cell, on [`Rig::group`]. Afterwards the rig checks that
//!   every tensor took the cell's path, and that no worker holds device memory.
//! - With [`Scope::ALONE`] it has a process to itself, and starts a group from [`Rig::builder`].
//!   That costs more, so narrow its cells with [`Scope::only`].
//!
//! Loop over [`Rig::pairs`], and work through [`crate::backend`]. To show an ordering, shut a gate
//! before *untracked* work: a tensor's own record would order tracked work anyway. Try it with
//! `cargo xtask gpu-matrix --driver sim --only what_it_shows`.

/// Declares a file's `SCENARIOS`.
macro_rules! scenarios {
    ($($name:ident: $scope:expr,)+) => {
        pub(super) static SCENARIOS: &[super::Scenario] = &[$(super::Scenario {
            name: stringify!($name),
            scope: $scope,
            body: |rig| Box::pin($name(rig)),
        }),+];
    };
}

mod bad_frames;
mod callee;
mod caller;
mod cancellation;
mod counts;
mod drivers;
mod failures;
mod functions;
mod gates;
mod joining;
mod lifetimes;
mod load;
mod maps;
mod placement;
mod references;
mod results;
mod rig;
mod shapes;
mod slices;
mod tensors;

use std::time::Duration;

use futures::future::LocalBoxFuture;
pub(crate) use rig::Rig;

use crate::backend::Driver;
use crate::matrix::{Cell, Link, Map, Path};

const DRIVER: &str = "driver";
pub(crate) const SERVER: &str = "server";
const THIRD: &str = "third";

pub(crate) struct Scenario {
    pub(crate) name: &'static str,
    pub(crate) scope: Scope,
    pub(crate) body: fn(&Rig) -> LocalBoxFuture<'_, ()>,
}

pub(crate) fn all() -> impl Iterator<Item = &'static Scenario> {
    let topics = [
        maps::SCENARIOS,
        joining::SCENARIOS,
        caller::SCENARIOS,
        callee::SCENARIOS,
        results::SCENARIOS,
        references::SCENARIOS,
        placement::SCENARIOS,
        lifetimes::SCENARIOS,
        cancellation::SCENARIOS,
        shapes::SCENARIOS,
        slices::SCENARIOS,
        load::SCENARIOS,
        counts::SCENARIOS,
        failures::SCENARIOS,
        drivers::SCENARIOS,
        bad_frames::SCENARIOS,
    ];
    topics.into_iter().flatten()
}

/// Where and how a scenario runs.
#[derive(Clone, Copy)]
pub(crate) struct Scope {
    pub(crate) alone: bool,
    /// The cells that it belongs to. In the others it does not count as "not run".
    pub(crate) cells: fn(&Cell) -> bool,
    pub(crate) needs: Needs,
    pub(crate) heavy: bool,
    /// For all of its processes.
    pub(crate) variables: &'static [(&'static str, &'static str)],
}

/// What not every backend can give.
#[derive(Clone, Copy)]
pub(crate) enum Needs {
    Nothing,
    Cuda,
    StandIn,
    /// Devices that can be broken on purpose.
    Breakable,
    /// A host on which no driver is installed.
    NoDriver,
}

impl Scope {
    const SHARED: Self = Self {
        alone: false,
        cells: |_| true,
        needs: Needs::Nothing,
        heavy: false,
        variables: &[],
    };
    const ALONE: Self = Self {
        alone: true,
        ..Self::SHARED
    };

    const fn only(self, cells: fn(&Cell) -> bool) -> Self {
        Self { cells, ..self }
    }

    const fn needing(self, needs: Needs) -> Self {
        Self { needs, ..self }
    }

    const fn heavy(self) -> Self {
        Self {
            heavy: true,
            ..self
        }
    }

    const fn with(self, variables: &'static [(&'static str, &'static str)]) -> Self {
        assert!(self.alone, "variables need a process");
        Self { variables, ..self }
    }

    /// It is shorter than the limit of a gate on a GPU, so no gate opens by itself unnoticed.
    /// On a real GPU a stall must also leave time for the other scenarios.
    pub(crate) fn limit(&self, driver: Driver) -> Duration {
        Duration::from_secs(match driver {
            _ if self.heavy => 300,
            Driver::Real if !self.alone => 20,
            _ => 55,
        })
    }
}

/// One device mapped to itself, on every link.
fn simplest(cell: &Cell) -> bool {
    cell.devices == 1 && cell.map == Map::Identity
}

/// A single cell, for what no link or map bears on.
fn once(cell: &Cell) -> bool {
    simplest(cell) && cell.link == Link::Shm
}

/// One device or two swapped, between processes.
fn few_processes(cell: &Cell) -> bool {
    cell.link != Link::Local && (simplest(cell) || (cell.devices == 2 && cell.map == Map::Rotated))
}

/// Those of [`few_processes`] in which a proxy can stand between the workers.
fn few_over_tcp(cell: &Cell) -> bool {
    few_processes(cell) && cell.link != Link::Shm
}

fn takes_ipc(cell: &Cell) -> bool {
    cell.paths().contains(&Path::Ipc)
}
