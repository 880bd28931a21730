//! Bringing the clocks of several hosts into line, by the rule that no message comes before it has left.

use std::collections::{BTreeMap, VecDeque};

pub(super) struct Clocks {
    /// For each worker, by receiver: the shortest time that a message seemed to take.
    quickest: Vec<BTreeMap<usize, i64>>,
    neighbours: Vec<Vec<usize>>,
}

impl Clocks {
    pub(super) fn new(workers: usize) -> Self {
        Self {
            quickest: vec![BTreeMap::new(); workers],
            neighbours: vec![Vec::new(); workers],
        }
    }

    /// A message, with each end's worker and that worker's time.
    pub(super) fn note(&mut self, (from, left): (usize, i64), (to, came): (usize, i64)) {
        let quickest = self.quickest[from].entry(to).or_insert_with(|| {
            self.neighbours[from].push(to);
            self.neighbours[to].push(from);
            i64::MAX
        });
        *quickest = (came - left).min(*quickest);
    }

    /// What to add to each worker's times. Two clocks that no message contradicts are taken to agree.
    pub(super) fn shifts(&self) -> Vec<i64> {
        let mut shifts = vec![None; self.quickest.len()];
        for first in 0..shifts.len() {
            let mut reached = VecDeque::from([(first, *shifts[first].get_or_insert(0))]);
            while let Some((worker, shift)) = reached.pop_front() {
                for &other in &self.neighbours[worker] {
                    if shifts[other].is_none() {
                        let theirs = shifts[other].insert(shift + self.lag(worker, other));
                        reached.push_back((other, *theirs));
                    }
                }
            }
        }
        shifts.into_iter().flatten().collect()
    }

    /// By how much the clock of `b` is behind that of `a`.
    fn lag(&self, a: usize, b: usize) -> i64 {
        let least = self.quickest[a].get(&b).map(|there| -there);
        match (least, self.quickest[b].get(&a).copied()) {
            (Some(least), Some(most)) if least > 0 || most < 0 => least.midpoint(most),
            (least, most) => least.unwrap_or(0).max(0) + most.unwrap_or(0).min(0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Worker 0 calls 1, which calls 2. Each way takes 10 at best, and 3 has no calls.
    fn shifts_with(errors: [i64; 4]) -> Vec<i64> {
        let mut clocks = Clocks::new(4);
        for (from, to, at, takes) in [
            (0, 1, 0, 10),
            (1, 2, 20, 10),
            (2, 1, 40, 10),
            (1, 0, 60, 10),
            (0, 1, 80, 500),
        ] {
            clocks.note((from, at + errors[from]), (to, at + takes + errors[to]));
        }
        clocks.shifts()
    }

    #[test]
    fn clocks_that_are_wrong_are_set_right_through_their_neighbours() {
        assert_eq!(shifts_with([0, 1000, -5000, 7]), [0, -1000, 5000, 0]);
        assert_eq!(shifts_with([0, 1000, 1000, 0]), [0, -1000, -1000, 0]);
    }

    #[test]
    fn clocks_that_may_be_right_are_left_alone() {
        assert_eq!(shifts_with([0, 5, -3, 0]), [0; 4]);
    }

    #[test]
    fn messages_in_one_direction_give_a_bound() {
        let mut clocks = Clocks::new(3);
        clocks.note((0, 100), (1, 40));
        clocks.note((2, 100), (0, 70));
        assert_eq!(clocks.shifts(), [0, 60, -30]);
    }
}
