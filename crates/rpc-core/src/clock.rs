//! Monotonic time as one integer, cheap enough for every call and storable in an atomic.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// Nanoseconds on the system's monotonic clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(pub(crate) u64);

impl Moment {
    pub(crate) const NEVER: Self = Self(u64::MAX);

    #[inline]
    pub(crate) fn now() -> Self {
        Self::on(ClockId::Monotonic)
    }

    /// Up to 10 ms before now, for a fifth of the cost.
    #[inline]
    pub(crate) fn about_now() -> Self {
        cfg_select! {
            target_os = "linux" => Self::on(ClockId::MonotonicCoarse),
            _ => Self::now(),
        }
    }

    #[inline]
    fn on(clock: ClockId) -> Self {
        #[cfg(test)]
        if crate::simulation::is_on() {
            return crate::simulation::moment();
        }
        let time = clock_gettime(clock);
        Self(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }

    /// The time from `earlier` to `self`, or zero.
    #[inline]
    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    pub(crate) fn to_instant(self) -> Option<Instant> {
        let (instant, now) = (Instant::now(), Self::now());
        (self != Self::NEVER).then(|| instant + self.since(now) - now.since(self))
    }
}

impl std::ops::Add<Duration> for Moment {
    type Output = Self;

    /// Saturates at [`Moment::NEVER`].
    #[inline]
    fn add(self, later: Duration) -> Self {
        let nanos = u64::try_from(later.as_nanos()).unwrap_or(u64::MAX);
        Self(self.0.saturating_add(nanos))
    }
}
