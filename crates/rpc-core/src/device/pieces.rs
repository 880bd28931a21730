//! How storages that travel through the host are cut into pieces.
//!
//! The storages count as one run of bytes, so many small ones share a piece. Pieces start small, so that
//! the receiver has work early, and grow until a piece's fixed costs no longer matter.

use std::ops::Range;

use super::Extent;

const SMALLEST: usize = 256 << 10;
/// The size doubles this many times.
const DOUBLINGS: usize = 4;

/// The pieces of some storages, which both sides work out from the storages' sizes.
pub(crate) struct Pieces {
    /// Where each storage ends in the run.
    ends: Vec<usize>,
}

/// Where the piece of this number starts, in a run that is long enough.
fn start_of(number: usize) -> usize {
    let growing = number.min(DOUBLINGS);
    let full = (number - growing).saturating_mul(SMALLEST << DOUBLINGS);
    full.saturating_add((SMALLEST << growing) - SMALLEST)
}

impl Pieces {
    pub(crate) fn new(lens: impl IntoIterator<Item = usize>) -> Self {
        let ends = lens.into_iter().scan(0usize, |end, len| {
            *end = end.saturating_add(len);
            Some(*end)
        });
        Self {
            ends: ends.collect(),
        }
    }

    /// The bytes of all pieces together.
    pub(crate) fn total(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    pub(crate) fn count(&self) -> usize {
        (0..).take_while(|&number| self.len(number) > 0).count()
    }

    /// Zero if there is no piece of that number.
    pub(crate) fn len(&self, number: usize) -> usize {
        self.range(number).len()
    }

    fn range(&self, number: usize) -> Range<usize> {
        start_of(number)..start_of(number.saturating_add(1)).min(self.total())
    }

    /// The storages that a piece has bytes of, by index, and which bytes.
    pub(crate) fn places(&self, number: usize) -> Vec<(usize, Range<usize>)> {
        let piece = self.range(number);
        let first = self.ends.partition_point(|&end| end <= piece.start);
        let start = |index: usize| index.checked_sub(1).map_or(0, |before| self.ends[before]);
        (first..self.ends.len())
            .take_while(|&index| start(index) < piece.end)
            .map(|index| {
                let (start, end) = (start(index), self.ends[index]);
                let part = piece.start.max(start) - start..piece.end.min(end) - start;
                (index, part)
            })
            .filter(|(_, part)| !part.is_empty())
            .collect()
    }

    /// The parts of `extents` that make up a piece.
    pub(crate) fn cut(&self, extents: &[Extent], number: usize) -> Vec<Extent> {
        let part = |(index, part): (usize, Range<usize>)| {
            let Extent { storage, range } = &extents[index];
            Extent {
                storage: storage.clone(),
                range: range.start + part.start..range.start + part.end,
            }
        };
        self.places(number).into_iter().map(part).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn len() -> impl Strategy<Value = usize> {
        let near_an_end = (0..8usize, 0..3usize).prop_map(|(n, off)| start_of(n + 1) + off - 1);
        prop_oneof![Just(0), 0..100usize, 0..20usize << 20, near_an_end]
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn the_pieces_cover_each_byte_once(lens in prop::collection::vec(len(), 0..6)) {
            let (pieces, mut covered) = (Pieces::new(lens.clone()), vec![0; lens.len()]);
            for number in 0..pieces.count() {
                let places = pieces.places(number);
                let len: usize = places.iter().map(|(_, part)| part.len()).sum();
                prop_assert!(len == pieces.len(number) && len <= 4 << 20);
                for (index, part) in places {
                    prop_assert_eq!(std::mem::replace(&mut covered[index], part.end), part.start);
                }
            }
            prop_assert_eq!(covered, lens);
            prop_assert_eq!(pieces.len(usize::MAX), 0);
        }
    }
}
