//! Vector clocks over the streams and the host.

use std::fmt;

/// An ordered queue of work in one [`Engine`](crate::Engine).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream(pub(crate) usize);

impl Stream {
    /// The host's own accesses are numbered like a stream's work.
    pub(crate) const HOST: Self = Self(0);
}

impl fmt::Display for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::HOST => f.write_str("the host"),
            Self(index) => write!(f, "stream {index}"),
        }
    }
}

/// A set of work: the first so many pieces of each stream. This is what an event captures.
///
/// The default is the empty set, which has always finished.
#[derive(Clone, Debug, Default)]
pub struct Mark(Vec<u64>);

impl Mark {
    /// Adds the work of `other`.
    pub fn join(&mut self, other: &Self) {
        if self.0.len() < other.0.len() {
            self.0.resize(other.0.len(), 0);
        }
        for (ours, theirs) in self.0.iter_mut().zip(&other.0) {
            *ours = (*ours).max(*theirs);
        }
    }

    pub(crate) fn count(&self, stream: Stream) -> u64 {
        self.0.get(stream.0).copied().unwrap_or(0)
    }

    pub(crate) fn tick(&mut self, stream: Stream) {
        if self.0.len() <= stream.0 {
            self.0.resize(stream.0 + 1, 0);
        }
        self.0[stream.0] += 1;
    }

    pub(crate) fn counts(&self) -> impl Iterator<Item = (Stream, u64)> {
        let counts = self.0.iter().enumerate();
        counts.map(|(index, &count)| (Stream(index), count))
    }

    pub(crate) fn includes(&self, stamp: &Stamp) -> bool {
        self.count(stamp.stream) >= stamp.clock.count(stamp.stream)
    }
}

/// The place of one piece of work in the happens-before order.
pub(crate) struct Stamp {
    pub(crate) label: String,
    pub(crate) stream: Stream,
    /// The work itself and everything that precedes it.
    pub(crate) clock: Mark,
}

impl Stamp {
    pub(crate) fn is_ordered_with(&self, other: &Self) -> bool {
        self.clock.includes(other) || other.clock.includes(self)
    }
}
