//! How the kinds of link are named.

use std::fmt;
use std::str::FromStr;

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
    /// The same over gRPC streams, for networks that pass only HTTP/2. It is not on by default.
    Grpc,
    /// The same over the streams of the [`Carrier`](crate::Carrier) with this name.
    Custom(&'static str),
}

impl Transport {
    /// Every built-in transport, best first.
    pub const ALL: [Self; 4] = [Self::Local, Self::SharedMemory, Self::Tcp, Self::Grpc];
    pub(crate) const DEFAULT: [Self; 3] = [Self::Local, Self::SharedMemory, Self::Tcp];

    /// The built-in transports and the `custom` ones, best first.
    pub(crate) fn in_order(custom: impl Iterator<Item = Self>) -> impl Iterator<Item = Self> {
        let [local, shared_memory, tcp, grpc] = Self::ALL;
        [local, shared_memory]
            .into_iter()
            .chain(custom)
            .chain([tcp, grpc])
    }

    fn name(self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::SharedMemory => "shm",
            Self::Tcp => "tcp",
            Self::Grpc => "grpc",
            Self::Custom(name) => name,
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
            .ok_or_else(|| format!("{text:?} is none of local, shm, tcp and grpc"))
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
