//! How workers and the links between them are named.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A worker's number in its group: its rank if it gave one, or else assigned when it joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct WorkerId(pub u32);

impl WorkerId {
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for WorkerId {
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
}

impl fmt::Display for WorkerKey<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Id(id) => id.fmt(f),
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

/// A kind of link between two workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Both are in one process. Tensors are handed over, with no copy and no socket.
    Local,
    /// Both are on one Linux host, and share memory.
    SharedMemory,
    /// One TCP connection, with bulk lanes beside it for large tensors.
    Tcp,
}

impl Transport {
    /// Every transport, best first.
    pub const ALL: [Self; 3] = [Self::Local, Self::SharedMemory, Self::Tcp];

    fn name(self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::SharedMemory => "shm",
            Self::Tcp => "tcp",
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Transport {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        Self::ALL
            .into_iter()
            .find(|transport| transport.name().eq_ignore_ascii_case(text))
            .ok_or_else(|| format!("{text:?} is none of local, shm and tcp"))
    }
}

/// The transports that a worker may use. They are always tried best first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transports(Vec<Transport>);

impl Transports {
    pub(crate) fn contains(&self, transport: Transport) -> bool {
        self.0.contains(&transport)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<I: IntoIterator<Item = Transport>> From<I> for Transports {
    fn from(transports: I) -> Self {
        Self(transports.into_iter().collect())
    }
}

impl FromStr for Transports {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let names = text.split([',', ' ']).filter(|name| !name.is_empty());
        names.map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}
