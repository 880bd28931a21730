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
