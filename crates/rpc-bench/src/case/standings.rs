//! Ranks the runners of a race, and holds tensor-rpc's against their targets.

use super::race::Runner;
use crate::lineup::{Form, Link, Stack};
use crate::scoreboard::{Score, Scoreboard};
use crate::stats::Figures;
use crate::table::{Table, number, whole};
use crate::target::{Traffic, Verdict};

/// Returns the race's table, which shows each row at its best, and records its verdicts.
pub(super) fn judge(
    title: &str,
    traffic: Traffic,
    results: &[(Runner, Figures)],
    scoreboard: &mut Scoreboard,
) -> Table {
    let fastest = |among: &dyn Fn(&Runner) -> bool| {
        let results = results.iter().filter(|(runner, _)| among(runner));
        results.max_by(|a, b| speed(traffic, &a.1).total_cmp(&speed(traffic, &b.1)))
    };
    let yardstick = fastest(&|runner| traffic.has_yardstick(runner.entrant.stack));
    let against = yardstick.map_or("a peer", |(runner, _)| runner.entrant.row);
    let mut rows: Vec<_> = results.iter().map(|(r, _)| r.entrant.row).collect();
    rows.dedup();

    let measured = cells(traffic, &results[0].1)
        .into_iter()
        .map(|(heading, _)| heading);
    let ratio_heading = format!("speed against {against}");
    let headings = [""].into_iter().chain(measured);
    let mut table = Table::new(headings.chain([ratio_heading.as_str(), "target"]));
    let mut scores = Vec::new();
    for (runner, figures) in rows
        .iter()
        .filter_map(|&row| fastest(&|r| r.entrant.row == row))
    {
        let ratio = yardstick.map(|(_, best)| speed(traffic, figures) / speed(traffic, best));
        let shown_ratio = ratio.map_or_else(String::new, |ratio| number(ratio) + "x");
        let link = runner.entrant.judged_link();
        let mut summary = shown_ratio.clone();
        let mut judgement = String::new();
        if let Some(target) = link.and_then(|link| traffic.speedup(link)) {
            let verdict = ratio.map_or(Verdict::NotJudged, |ratio| Verdict::of(ratio >= target));
            scoreboard.record(verdict);
            judgement = format!("{target}x: {}", verdict.word());
            summary += &format!(" ({judgement})");
        }
        if let Stack::TensorRpc(Link::Encrypted, _) = runner.entrant.stack
            && let Some((_, plain)) = fastest(&|r| {
                r.entrant.stack == Stack::TensorRpc(Link::Tcp, Form::Async)
                    && r.entrant.driver == runner.entrant.driver
            })
        {
            let share = speed(traffic, figures) / speed(traffic, plain);
            judgement = format!("{} of plain", number(share));
            if let Some(target) = traffic.encrypted_share() {
                let verdict = Verdict::of(share >= target);
                scoreboard.record(verdict);
                judgement += &format!("; {target}: {}", verdict.word());
            }
        }
        let row = runner.entrant.row;
        scores.extend(link.map(|_| Score { row, summary }));

        let mut line = vec![runner.label()];
        line.extend(cells(traffic, figures).into_iter().map(|(_, cell)| cell));
        line.extend([shown_ratio, judgement]);
        table.push(line);
    }
    scoreboard.summarise(title, scores);
    table
}

/// What runners are ranked by; more is better.
fn speed(traffic: Traffic, figures: &Figures) -> f64 {
    match figures.latency {
        Some((p50, _)) if !is_ranked_by_rate(traffic) => 1.0 / p50,
        _ => figures.rate,
    }
}

/// In a crowd the median flatters: it hides the few calls that wait for a whole time slice.
fn is_ranked_by_rate(traffic: Traffic) -> bool {
    matches!(traffic, Traffic::Pipelined | Traffic::Crowded)
}

/// A row's measured cells, each with its heading.
fn cells(traffic: Traffic, figures: &Figures) -> Vec<(&'static str, String)> {
    let mut cells = Vec::new();
    if is_ranked_by_rate(traffic) {
        cells.push(("calls/s", number(figures.rate)));
    }
    if let Some((p50, p99)) = figures.latency {
        cells.push(("p50 (µs)", number(p50)));
        cells.push(("p99 (µs)", number(p99)));
        cells.push(("calls timed", whole(figures.calls)));
    }
    cells.push(("CPU (cores)", number(figures.cores)));
    cells
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lineup::LINEUP;
    use crate::protocol::Job;

    /// Judges entrants given as (name, p50, rate), and returns the table and the closing line.
    fn judged(traffic: Traffic, entrants: &[(&str, f64, f64)]) -> (String, String) {
        let result = |&(name, p50, rate): &(&str, f64, f64)| {
            let entrant = LINEUP.iter().find(|e| e.name == name).unwrap();
            let figures = Figures {
                latency: Some((p50, p50)),
                rate,
                cores: 1.0,
                calls: 1,
            };
            let job = Job::Churn;
            (Runner { entrant, job }, figures)
        };
        let results: Vec<_> = entrants.iter().map(result).collect();
        let mut scoreboard = Scoreboard::default();
        let table = judge("", traffic, &results, &mut scoreboard);
        let tally = scoreboard.to_string().lines().last().unwrap().to_owned();
        (table.to_string(), tally)
    }

    fn line<'a>(table: &'a str, row: &str) -> &'a str {
        table.lines().find(|line| line.contains(row)).unwrap()
    }

    #[test]
    fn the_yardstick_is_the_better_peer_on_its_better_runtime() {
        let entrants = [
            ("shm-task", 2.0, 0.0),
            ("shm-main", 2.5, 0.0),
            ("tarpc-single", 60.0, 0.0),
            ("tarpc-multi", 50.0, 0.0),
            ("tonic-single", 40.0, 0.0),
            ("tonic-multi", 90.0, 0.0),
            ("shm-copy", 30.0, 0.0),
            ("bare-socket", 10.0, 0.0),
        ];
        let (table, tally) = judged(Traffic::Echo { size: 8 }, &entrants);
        assert!(table.contains("speed against tonic"), "{table}");
        assert!(table.contains("tarpc, multi-thread") && !table.contains("tonic, multi-thread"));
        assert!(line(&table, "from a task").contains("20x: met"));
        assert!(line(&table, "from main").contains("16.0x | 20x: **missed**"));
        assert_eq!(tally, "Targets: 1 met, 1 missed, 0 not judged.");
    }

    #[test]
    fn a_crowd_is_held_against_the_rate_of_tarpc_alone() {
        let entrants = [
            ("shm-task", 1.0, 90.0),
            ("tcp-task", 500.0, 110.0),
            ("tarpc-single", 100.0, 100.0),
            ("tonic-single", 100.0, 200.0),
        ];
        let (table, _) = judged(Traffic::Crowded, &entrants);
        assert!(line(&table, "shm").contains("1x: **missed**"));
        assert!(line(&table, "tcp").contains("1x: met"));
    }

    #[test]
    fn encrypted_bulk_transfers_are_held_against_plain_ones() {
        let entrants = [("tcp-task", 100.0, 0.0), ("tcp-encrypted", 250.0, 0.0)];
        let (table, _) = judged(Traffic::Echo { size: 16 << 20 }, &entrants);
        assert!(line(&table, "encrypted").contains("of plain; 0.5: **missed**"));
    }

    #[test]
    fn a_target_with_no_yardstick_is_not_counted_as_met() {
        let (_, tally) = judged(Traffic::Pipelined, &[("shm-task", 1.0, 1e9)]);
        assert_eq!(tally, "Targets: 0 met, 0 missed, 1 not judged.");
    }
}
