//! Order statistics, and the pooling of a contender's turns.

use crate::group::Turn;

/// The figures of one contender in one case, over all its turns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Figures {
    /// The median and 99th percentile of the pooled times, in microseconds, if calls were timed.
    pub(crate) latency: Option<(f64, f64)>,
    /// Calls a second, by all workers together, in the median turn.
    pub(crate) rate: f64,
    /// Cores used, by all workers together, in the median turn.
    pub(crate) cores: f64,
    pub(crate) calls: u64,
}

impl Figures {
    /// `turns` must not be empty.
    pub(crate) fn pool(turns: &[Turn]) -> Self {
        let calls = |turn: &Turn| turn.outcomes.iter().map(|o| o.calls).sum::<u64>();
        let rate = |turn: &Turn| calls(turn) as f64 / turn.elapsed.as_secs_f64();
        let outcomes = turns.iter().flat_map(|turn| &turn.outcomes);
        let micros = sorted(outcomes.flat_map(|o| &o.times).map(|&ns| ns as f64 / 1e3));
        Self {
            latency: (!micros.is_empty())
                .then(|| (quantile(&micros, 0.5), quantile(&micros, 0.99))),
            rate: median(turns.iter().map(rate)),
            cores: median(turns.iter().map(|turn| turn.cores)),
            calls: turns.iter().map(calls).sum(),
        }
    }
}

/// At most `most` of `values`, taken at even steps of rank, so that they keep its distribution.
pub(crate) fn thin(mut values: Vec<u64>, most: usize) -> Vec<u64> {
    values.sort_unstable();
    let kept = values.len().min(most);
    let middle_of_step = |step| values[(2 * step + 1) * values.len() / (2 * kept)];
    (0..kept).map(middle_of_step).collect()
}

/// `values` must not be empty.
pub(crate) fn median(values: impl Iterator<Item = f64>) -> f64 {
    quantile(&sorted(values), 0.5)
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_unstable_by(f64::total_cmp);
    values
}

/// Interpolates between the two nearest ranks.
fn quantile(sorted: &[f64], share: f64) -> f64 {
    let rank = share * (sorted.len() - 1) as f64;
    let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
    below + (above - below) * rank.fract()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::protocol::Outcome;

    fn turn(seconds: u64, cores: f64, workers: &[(u64, &[u64])]) -> Turn {
        let outcome = |&(calls, times): &(u64, &[u64])| Outcome {
            calls,
            times: times.to_vec(),
            ..Outcome::default()
        };
        Turn {
            elapsed: Duration::from_secs(seconds),
            cores,
            outcomes: workers.iter().map(outcome).collect(),
        }
    }

    #[test]
    fn quantiles_interpolate_between_ranks() {
        assert_eq!(quantile(&[7.0], 0.99), 7.0);
        assert_eq!(quantile(&[1.0, 2.0, 9.0], 0.5), 2.0);
        assert_eq!(quantile(&[1.0, 2.0, 4.0, 9.0], 0.5), 3.0);
        assert_eq!(
            quantile(&sorted((0..=100).rev().map(f64::from)), 0.99),
            99.0
        );
    }

    #[test]
    fn thinning_keeps_the_distribution() {
        assert_eq!(thin((0..1000).rev().collect(), 4), [125, 375, 625, 875]);
        assert_eq!(thin(vec![3, 1, 2], 10), [1, 2, 3]);
        assert!(thin(Vec::new(), 10).is_empty());
    }

    #[test]
    fn times_are_pooled_over_turns_and_workers() {
        let turns = [
            turn(1, 1.0, &[(2, &[1000, 5000]), (1, &[2000])]),
            turn(1, 1.0, &[(2, &[3000, 4000])]),
        ];
        let (p50, p99) = Figures::pool(&turns).latency.unwrap();
        assert_eq!(p50, 3.0);
        assert!((p99 - 4.96).abs() < 1e-9);
    }

    #[test]
    fn one_disturbed_turn_moves_neither_rate_nor_cpu() {
        let turns = [
            turn(2, 1.5, &[(100, &[]), (100, &[])]),
            turn(10, 0.1, &[(10, &[])]),
            turn(1, 1.6, &[(110, &[])]),
        ];
        let expected = Figures {
            latency: None,
            rate: 100.0,
            cores: 1.5,
            calls: 320,
        };
        assert_eq!(Figures::pool(&turns), expected);
    }
}
