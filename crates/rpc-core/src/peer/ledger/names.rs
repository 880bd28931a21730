//! Which of one creator's names for values an owner has heard.

use std::collections::BTreeMap;

/// Names are numbers that are given out in order and mostly heard in order, so they are kept as runs.
#[derive(Default)]
pub(super) struct Heard {
    /// The start of each run, and its end.
    runs: BTreeMap<u64, u64>,
}

impl Heard {
    /// False if it has been heard before.
    pub(super) fn insert(&mut self, number: u64) -> bool {
        let start = match self.runs.range(..=number).next_back() {
            Some((_, &end)) if end > number => return false,
            Some((&start, &end)) if end == number => start,
            _ => number,
        };
        let end = self.runs.remove(&(number + 1)).unwrap_or(number + 1);
        self.runs.insert(start, end);
        true
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn it_is_a_set_that_merges_its_runs(numbers in prop::collection::vec(0..40u64, 0..100)) {
            let (mut heard, mut model) = (Heard::default(), BTreeSet::new());
            for number in numbers.into_iter().chain(0..40) {
                prop_assert_eq!(heard.insert(number), model.insert(number));
            }
            prop_assert_eq!(heard.runs, [(0, 40)].into());
        }
    }
}
