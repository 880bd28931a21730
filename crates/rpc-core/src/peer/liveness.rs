//! Whether a peer is still there.

use std::time::Duration;

use crate::error::CallErrorKind;

/// Only `Present` ever changes, so an incarnation that is gone stays gone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Standing {
    #[default]
    Present,
    /// It said goodbye once its group was done.
    Finished,
    /// It said goodbye before that.
    Left,
    Dead(String),
}

impl Standing {
    /// What calls to the peer fail with, if it is gone.
    #[inline]
    pub(crate) fn refusal(&self) -> Option<CallErrorKind> {
        match self {
            Self::Present => None,
            Self::Finished | Self::Left => Some(CallErrorKind::PeerLeft),
            Self::Dead(reason) => Some(CallErrorKind::PeerDead(reason.clone())),
        }
    }

    /// For the report of a peer that the group lost.
    pub(crate) fn cause_of_loss(&self) -> String {
        match self {
            Self::Left => "it stopped without waiting in shutdown()".to_owned(),
            Self::Dead(reason) => reason.clone(),
            Self::Present | Self::Finished => "another worker found it gone".to_owned(),
        }
    }

    /// Whether graceful shutdown must report it.
    pub(crate) fn is_lost(&self) -> bool {
        matches!(self, Self::Left | Self::Dead(_))
    }
}

/// How often peers are checked, and after how many silent checks one is dead.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pulse {
    pub(crate) period: Duration,
    fatal: u32,
}

impl Pulse {
    /// A peer is declared dead after 80 to 90% of `limit`, which leaves time to fail its calls.
    pub(crate) fn within(limit: Duration) -> Self {
        let period = (limit / 10).clamp(Duration::from_millis(1), Duration::from_millis(1500));
        Self {
            period,
            fatal: (0.8 * limit.div_duration_f64(period)).round().max(1.0) as u32,
        }
    }
}

/// How many checks in a row have heard nothing from a peer.
///
/// Checks are counted, and not time, so a pause of our own counts as one check however long it was.
#[derive(Debug, Default)]
pub(crate) struct Silence(u32);

impl Silence {
    /// Records a check. True if the peer has now been silent for too long.
    pub(crate) fn check(&mut self, heard: bool, pulse: Pulse) -> bool {
        self.0 = if heard { 0 } else { self.0.saturating_add(1) };
        self.0 >= pulse.fatal
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_is_fatal_just_within_the_limit() {
        for limit in [0.5, 15.0, 600.0].map(Duration::from_secs_f64) {
            let (pulse, mut silence) = (Pulse::within(limit), Silence::default());
            let checks = (1..).find(|_| silence.check(false, pulse)).unwrap();
            // The peer may have stopped up to one period before the first silent check's began.
            assert!(pulse.period * checks >= limit.mul_f64(0.79));
            assert!(pulse.period * (checks + 1) < limit);
        }
    }

    #[test]
    fn any_sign_of_life_starts_the_count_again() {
        let (pulse, mut silence) = (Pulse::within(Duration::from_secs(15)), Silence::default());
        assert!((1..100).all(|check| !silence.check(check % pulse.fatal == 0, pulse)));
    }
}
