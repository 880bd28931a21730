//! Which parts of a mapping are free, which of those are still warm, and how many may stay so.
//!
//! Free neighbours merge, so one warm stretch serves tensors of ever-changing sizes. Size classes
//! would keep a warm buffer in each class instead.

use std::ops::Range;
use std::time::Duration;

use super::ranges::Ranges;
use crate::clock::Moment;

/// Warm memory that is kept beyond what the peak explains, while there is traffic.
const SLACK: usize = 8 << 20;
/// A peak is remembered for one to two such periods. After a whole idle one, nothing stays warm.
const PERIOD: Duration = Duration::from_secs(6);
/// The thread that ages a list also sends the heartbeats, so it gives back only this much at a time.
const HELPING: usize = 1 << 30;

#[derive(Debug, Default)]
pub(super) struct FreeList {
    free: Ranges,
    /// The part of `free` that still has its pages.
    warm: Ranges,
    live: usize,
    /// The most that was live after an allocation: in this period, and in the one before.
    peaks: [usize; 2],
    period_start: Moment,
    /// Whether pages that an old peak explained are still to be discarded.
    is_shedding: bool,
}

pub(super) struct Allocation {
    pub(super) range: Range<usize>,
    /// How many of its bytes have pages already. The rest reads as zeros.
    pub(super) warm: usize,
}

impl FreeList {
    pub(super) fn new(range: Range<usize>) -> Self {
        let mut list = Self::default();
        list.free.insert(range);
        list
    }

    /// The bytes that are taken, and those that are free and warm.
    pub(super) fn usage(&self) -> (usize, usize) {
        (self.live, self.warm.total())
    }

    pub(super) fn is_unused(&self) -> bool {
        self.live == 0 && self.warm.total() == 0
    }

    /// Takes `len` bytes, warm ones if it can. `discard` frees the pages of a range.
    pub(super) fn allocate(
        &mut self,
        len: usize,
        discard: impl FnMut(Range<usize>),
    ) -> Option<Allocation> {
        let start = self
            .warm
            .best_fit(len)
            .or_else(|| self.free.best_fit(len))?;
        let range = start..start + len;
        self.free.remove(range.clone());
        let warm = self.warm.remove(range.clone());
        self.live += len;
        self.peaks[0] = self.peaks[0].max(self.live);
        if warm < len {
            self.trim(self.allowance(), discard);
        }
        Some(Allocation { range, warm })
    }

    pub(super) fn release(&mut self, range: Range<usize>) {
        self.release_cold(range.clone());
        self.warm.insert(range);
    }

    /// For a range whose pages have been discarded.
    pub(super) fn release_cold(&mut self, range: Range<usize>) {
        self.live -= range.len();
        self.free.insert(range);
    }

    /// Forgets old peaks, and discards the pages that only they explained.
    pub(super) fn age(&mut self, now: Moment, discard: impl FnMut(Range<usize>)) {
        if now.since(self.period_start) >= PERIOD {
            self.period_start = now;
            self.peaks = [0, self.peaks[0]];
            self.is_shedding = true;
        }
        if self.is_shedding {
            let (allowance, rest) = (self.allowance(), self.warm.total().saturating_sub(HELPING));
            self.is_shedding = rest > allowance;
            self.trim(allowance.max(rest), discard);
        }
    }

    /// Discards warm pages until at most `keep` bytes of them are left.
    pub(super) fn trim(&mut self, keep: usize, mut discard: impl FnMut(Range<usize>)) {
        while self.warm.total() > keep
            && let Some(mut range) = self.warm.last()
        {
            // Whole huge pages, so that no cut falls inside a page of any size.
            let surplus = (self.warm.total() - keep).next_multiple_of(2 << 20);
            range.start = range.start.max(range.end.saturating_sub(surplus));
            self.warm.remove(range.clone());
            discard(range);
        }
    }

    fn allowance(&self) -> usize {
        match self.peaks[0].max(self.peaks[1]) {
            0 => 0,
            peak => (peak + peak / 2 + SLACK).saturating_sub(self.live),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const UNIT: usize = 1 << 20;

    fn units(range: &Range<usize>) -> Range<usize> {
        range.start / UNIT..range.end / UNIT
    }

    #[test]
    fn a_huge_idle_range_is_given_back_in_helpings() {
        let mut list = FreeList::new(0..4 * HELPING);
        let block = list.allocate(3 * HELPING, drop).unwrap();
        list.release(block.range);
        let discarded = [1, 2, 2, 2, 2].map(|periods| {
            let mut bytes = 0;
            list.age(Moment(0) + periods * PERIOD, |range| bytes += range.len());
            bytes
        });
        assert_eq!(discarded, [0, HELPING, HELPING, HELPING, 0]);
        assert!(list.is_unused());
    }

    proptest! {
        #![proptest_config(crate::seeded(128))]

        #[test]
        fn blocks_never_overlap_and_residency_follows_the_peak(
            steps in prop::collection::vec((any::<bool>(), 1..40usize), 1..200),
        ) {
            let mut list = FreeList::new(0..512 * UNIT);
            let (mut taken, mut resident) = ([false; 512], [false; 512]);
            let (mut live, mut peak) = (Vec::<Range<usize>>::new(), 0);
            for (allocate, n) in steps {
                if allocate {
                    let Some(block) = list.allocate(n * UNIT, |range| {
                        assert!(!taken[units(&range)].contains(&true));
                        resident[units(&range)].fill(false);
                    }) else {
                        prop_assert!(!taken.windows(n).any(|gap| !gap.contains(&true)));
                        continue;
                    };
                    let at = units(&block.range);
                    prop_assert!(!taken[at.clone()].contains(&true));
                    let warm = resident[at.clone()].iter().filter(|&&page| page).count();
                    prop_assert_eq!(block.warm, warm * UNIT);
                    taken[at.clone()].fill(true);
                    resident[at].fill(true);
                    live.push(block.range);
                } else if !live.is_empty() {
                    let range = live.swap_remove(n % live.len());
                    taken[units(&range)].fill(false);
                    list.release(range);
                }
                peak = peak.max(live.iter().map(Range::len).sum());
                let resident = resident.iter().filter(|&&page| page).count() * UNIT;
                prop_assert!(resident <= peak + peak / 2 + SLACK);
            }
        }
    }

    #[test]
    fn warm_pages_survive_traffic_and_go_after_an_idle_period() {
        let mut list = FreeList::new(0..64 * UNIT);
        let block = list.allocate(32 * UNIT, |_| ()).unwrap();
        list.release(block.range);
        let mut discarded = 0;
        list.age(Moment(0) + PERIOD, |range| discarded += range.len());
        assert_eq!(discarded, 0);
        list.age(Moment(0) + 2 * PERIOD, |range| discarded += range.len());
        assert_eq!(discarded, 32 * UNIT);
        assert!(list.is_unused());
    }
}
