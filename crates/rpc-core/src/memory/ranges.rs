//! A set of byte ranges that merges neighbours and finds the best fit for a length.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// A set of byte ranges, such as the free parts of some memory. Neighbours merge.
#[derive(Debug, Default)]
pub struct Ranges {
    ends: BTreeMap<usize, usize>,
    /// The same ranges as (length, start).
    by_length: BTreeSet<(usize, usize)>,
    total: usize,
}

impl Ranges {
    /// The bytes of all ranges together.
    pub fn total(&self) -> usize {
        self.total
    }

    /// Where the shortest range of at least `len` bytes starts.
    pub fn best_fit(&self, len: usize) -> Option<usize> {
        Some(self.by_length.range((len, 0)..).next()?.1)
    }

    /// Whether the set holds all of `range`, which is not empty.
    pub fn covers(&self, range: &Range<usize>) -> bool {
        self.last_starting_before(range.end)
            .is_some_and(|held| held.start <= range.start && range.end <= held.end)
    }

    pub(super) fn last(&self) -> Option<Range<usize>> {
        self.last_starting_before(usize::MAX)
    }

    /// Adds a range that overlaps none in the set.
    pub fn insert(&mut self, mut range: Range<usize>) {
        if let Some(before) = self.last_starting_before(range.start)
            && before.end == range.start
        {
            range.start = before.start;
            self.forget(before);
        }
        if let Some(&end) = self.ends.get(&range.end) {
            self.forget(range.end..end);
            range.end = end;
        }
        self.record(range);
    }

    /// Takes out whatever the set holds of `range`, and says how many bytes that was.
    pub fn remove(&mut self, range: Range<usize>) -> usize {
        let before = self.total;
        while let Some(held) = self.last_starting_before(range.end)
            && held.end > range.start
        {
            self.forget(held.clone());
            self.record(held.start..range.start);
            self.record(range.end..held.end);
        }
        before - self.total
    }

    fn last_starting_before(&self, limit: usize) -> Option<Range<usize>> {
        let (&start, &end) = self.ends.range(..limit).next_back()?;
        Some(start..end)
    }

    fn record(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.ends.insert(range.start, range.end);
            self.by_length.insert((range.len(), range.start));
            self.total += range.len();
        }
    }

    fn forget(&mut self, range: Range<usize>) {
        self.ends.remove(&range.start);
        self.by_length.remove(&(range.len(), range.start));
        self.total -= range.len();
    }
}
