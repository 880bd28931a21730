//! The project's targets for speed and memory.

use std::time::Duration;

use crate::lineup::{Link, Stack};

/// The share of one core that an idle pair may use between them.
pub(crate) const IDLE_CORES: f64 = 0.01;
/// The memory that an idle worker may keep resident.
pub(crate) const IDLE_RESIDENT: u64 = 32 << 20;
/// How long after traffic a worker may take to get back under [`IDLE_RESIDENT`].
pub(crate) const FALL_BACK: Duration = Duration::from_secs(30);

/// What a method call may cost, in plain calls.
pub(crate) const METHOD: f64 = 1.3;
/// What making a value, fetching it and dropping its reference may cost, in plain calls.
pub(crate) const CREATE_FETCH_DROP: f64 = 3.0;
/// What an item of a stream may cost, in pipelined calls.
pub(crate) const STREAM: f64 = 1.0;
/// The bytes that a live reference may cost its owner.
pub(crate) const REFERENCE_BYTES: f64 = 256.0;

/// The share of their speed that bulk transfers keep when they are encrypted.
const ENCRYPTED_SHARE: f64 = 0.5;

/// The memory that a worker may use while `held` bytes are in flight or kept.
pub(crate) fn busy_resident(held: u64) -> u64 {
    2 * held + (64 << 20)
}

/// A kind of traffic that has speed targets of its own.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Traffic {
    Echo { size: usize },
    Pipelined,
    AfterIdleness,
    Crowded,
}

impl Traffic {
    /// How many times as fast as the best yardstick tensor-rpc must be, if there is a target.
    pub(crate) fn speedup(self, link: Link) -> Option<f64> {
        let (shm, tcp) = match self {
            Traffic::Echo { size } if size <= 4 << 10 => (20.0, 3.0),
            Traffic::Echo { size } if size >= 256 << 10 => (8.0, 1.2),
            Traffic::Echo { .. } => return None,
            Traffic::Pipelined => (4.0, 2.0),
            Traffic::AfterIdleness | Traffic::Crowded => (1.0, 1.0),
        };
        Some(if link == Link::Shm { shm } else { tcp })
    }

    /// The share of plain TCP's speed that encrypted TCP must keep, if there is a target.
    pub(crate) fn encrypted_share(self) -> Option<f64> {
        matches!(self, Traffic::Echo { size } if size >= 1 << 20).then_some(ENCRYPTED_SHARE)
    }

    /// Whether the target is stated against `stack`.
    pub(crate) fn has_yardstick(self, stack: Stack) -> bool {
        match self {
            Traffic::Echo { .. } | Traffic::Pipelined => {
                matches!(stack, Stack::Tarpc | Stack::Tonic)
            }
            Traffic::AfterIdleness | Traffic::Crowded => stack == Stack::Tarpc,
        }
    }
}

/// How a target fared.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Verdict {
    Met,
    Missed,
    /// No yardstick was among the chosen contenders, or PyTorch was not given.
    NotJudged,
}

impl Verdict {
    pub(crate) fn of(met: bool) -> Self {
        if met { Self::Met } else { Self::Missed }
    }

    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::Met => "met",
            Self::Missed => "**missed**",
            Self::NotJudged => "not judged",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn echo_targets_change_at_4_and_256_kib() {
        let targets = |size| [Link::Shm, Link::Tcp].map(|l| Traffic::Echo { size }.speedup(l));
        assert_eq!(targets(4096), [Some(20.0), Some(3.0)]);
        assert_eq!(targets(4097), [None, None]);
        assert_eq!(targets((256 << 10) - 1), [None, None]);
        assert_eq!(targets(256 << 10), [Some(8.0), Some(1.2)]);
    }

    #[test]
    fn busy_memory_may_be_twice_what_is_held_and_64_mib() {
        assert_eq!(busy_resident(100 << 20), 264 << 20);
    }
}
