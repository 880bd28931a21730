//! How workers are named.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A worker's number in its group: its rank if it gave one, or else assigned when it joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct WorkerId(pub u32);

impl fmt::Display for WorkerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Stands for one life of one worker. In a fixed group it is that worker's id. In an elastic one, where
/// ids pass to successors, it is its place among all arrivals.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Seat(pub(crate) u32);

impl Seat {
    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for Seat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A member of the group. It can be passed in calls.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct WorkerInfo {
    id: WorkerId,
    name: Arc<str>,
}

impl WorkerInfo {
    pub(crate) fn new(id: WorkerId, name: &str) -> Self {
        let name = name.into();
        Self { id, name }
    }

    /// The worker's id.
    pub fn id(&self) -> WorkerId {
        self.id
    }

    /// The worker's name, which is unique in its group.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl fmt::Display for WorkerInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} (id {})", self.name, self.id)
    }
}

/// A worker's name or id, as [`ToWorker`] yields it.
#[derive(Clone, Copy, Debug)]
pub enum WorkerKey<'a> {
    /// The worker of this name.
    Name(&'a str),
    /// The worker with this id.
    Id(WorkerId),
    #[doc(hidden)]
    Seat(Seat),
}

impl fmt::Display for WorkerKey<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Id(id) => id.fmt(f),
            Self::Seat(seat) => seat.fmt(f),
        }
    }
}

/// Anything that addresses a worker: a name, an id or a [`WorkerInfo`].
pub trait ToWorker {
    /// The name or id to look up.
    fn to_worker(&self) -> WorkerKey<'_>;
}

impl ToWorker for str {
    fn to_worker(&self) -> WorkerKey<'_> {
        WorkerKey::Name(self)
    }
}

impl ToWorker for String {
    fn to_worker(&self) -> WorkerKey<'_> {
        WorkerKey::Name(self)
    }
}

impl ToWorker for u32 {
    fn to_worker(&self) -> WorkerKey<'_> {
        WorkerKey::Id(WorkerId(*self))
    }
}

impl ToWorker for WorkerId {
    fn to_worker(&self) -> WorkerKey<'_> {
        WorkerKey::Id(*self)
    }
}

impl ToWorker for WorkerInfo {
    fn to_worker(&self) -> WorkerKey<'_> {
        WorkerKey::Name(&self.name)
    }
}

impl<T: ToWorker + ?Sized> ToWorker for &T {
    fn to_worker(&self) -> WorkerKey<'_> {
        T::to_worker(self)
    }
}
