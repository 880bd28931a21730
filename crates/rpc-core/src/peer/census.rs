//! How the leader of a graceful shutdown finds out that no call is left anywhere.
//!
//! A worker answers a round once it has arrived and all its calls, made and served, have ended. Its
//! tally is how many there have been. If two rounds in a row bring the same tallies, every worker was
//! idle from its first answer to its second, and so all were idle at once between the rounds. A call
//! in transit counts as not ended at its caller, so there was none.

use std::collections::BTreeMap;

use crate::id::Seat;

/// What the leader and the others say to each other.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) enum Note {
    Ask { round: u64 },
    Tally { round: u64, calls: u64 },
}

#[derive(Debug, Default)]
pub(crate) struct Census {
    round: u64,
    tallies: BTreeMap<Seat, u64>,
    previous: BTreeMap<Seat, u64>,
}

impl Census {
    pub(crate) fn round(&self) -> u64 {
        self.round
    }

    pub(crate) fn has_answered(&self, worker: Seat) -> bool {
        self.tallies.contains_key(&worker)
    }

    /// An answer to an earlier round, or a second one, changes nothing.
    pub(crate) fn record(&mut self, worker: Seat, round: u64, tally: u64) {
        if round == self.round {
            self.tallies.entry(worker).or_insert(tally);
        }
    }

    /// `None` while some of `present` have not answered. Otherwise it says whether the group is
    /// done, and starts the next round.
    pub(crate) fn close_round(&mut self, present: &[Seat]) -> Option<bool> {
        let tallies = present
            .iter()
            .map(|&worker| Some((worker, *self.tallies.get(&worker)?)));
        let tallies = tallies.collect::<Option<_>>()?;
        self.round += 1;
        self.tallies.clear();
        Some(std::mem::replace(&mut self.previous, tallies) == self.previous)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const WORKERS: [Seat; 3] = [Seat(0), Seat(1), Seat(2)];

    proptest! {
        #![proptest_config(crate::seeded(512))]

        /// Work hops from worker to worker, and none of them is busy when it is asked.
        #[test]
        fn the_group_is_done_only_when_no_work_is_left(
            hops in 0..6usize,
            steps in prop::collection::vec((any::<bool>(), 0..3usize), 0..120),
        ) {
            let (mut census, mut tallies) = (Census::default(), [1, 0, 0]);
            let (mut busy, mut hops) = (Some(0), hops);
            let settle = (0..40).map(|step| (step < 10, step % 3));
            let mut done = false;
            for (hop, worker) in steps.into_iter().chain(settle) {
                if hop && busy.is_some() {
                    busy = (hops > 0).then_some(worker);
                    hops = hops.saturating_sub(1);
                    tallies[worker] += u64::from(busy.is_some());
                } else if busy != Some(worker) {
                    census.record(WORKERS[worker], census.round().wrapping_sub(1), 999);
                    census.record(WORKERS[worker], census.round(), tallies[worker]);
                    done = census.close_round(&WORKERS) == Some(true);
                }
                if done {
                    break;
                }
            }
            prop_assert!(done);
            prop_assert_eq!(busy, None);
        }
    }
}
