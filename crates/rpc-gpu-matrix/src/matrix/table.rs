//! The report of a run: failures with their output, a row for each cell, and what did not run.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{Outcome, Verdict};
use crate::backend::Driver;
use crate::markdown;

/// How much of a failure's output is shown.
const LINES: usize = 30;

pub(super) fn report(driver: Driver, outcomes: &[Outcome]) -> String {
    let mut lines = Vec::new();
    let mut not_run = BTreeMap::<&str, Vec<&str>>::new();
    for Outcome {
        cell,
        scenario,
        verdict,
    } in outcomes
    {
        match verdict {
            Verdict::Passed => {}
            Verdict::Failed(output) => {
                lines.push(format!("FAILED: {} ({cell})", scenario.name));
                lines.extend(output.lines().take(LINES).map(|line| format!("    {line}")));
                lines.push(String::new());
            }
            Verdict::NotRun(why) => not_run.entry(why).or_default().push(scenario.name),
            Verdict::OutOfTime => not_run
                .entry("the time ran out")
                .or_default()
                .push(scenario.name),
        }
    }

    lines.push(format!("The matrix ran on {driver}.\n"));
    let by_cell = outcomes.iter().into_group_map_by(|it| it.cell.columns());
    let rows = by_cell
        .into_iter()
        .sorted_by(|a, b| a.0.cmp(&b.0))
        .map(|(columns, outcomes)| {
            let paths = outcomes[0].cell.paths().into_iter().sorted();
            let paths = paths.map(|path| path.name()).dedup().join(", ");
            let counts = tally(outcomes).map(|count| count.to_string());
            columns.into_iter().chain([paths]).chain(counts).collect()
        });
    let headings = [
        "devices",
        "map",
        "link",
        "peer access",
        "required paths",
        "passed",
        "failed",
        "not run",
    ];
    lines.push(markdown::table(&headings, rows));

    for (why, names) in not_run {
        let distinct: BTreeSet<_> = names.iter().collect();
        lines.push(format!("Not run ({}), because {why}:", names.len()));
        match distinct.len() {
            ..=12 => lines.extend(distinct.iter().map(|name| format!("- {name}"))),
            many => lines.push(format!("- {many} scenarios")),
        }
        lines.push(String::new());
    }
    let [passed, failed, not_run] = tally(outcomes);
    lines.push(format!(
        "On {driver}: {passed} passed, {failed} failed, {not_run} not run.\n"
    ));
    lines.join("\n")
}

fn tally<'a>(outcomes: impl IntoIterator<Item = &'a Outcome>) -> [usize; 3] {
    let mut counts = [0; 3];
    for outcome in outcomes {
        counts[match outcome.verdict {
            Verdict::Passed => 0,
            Verdict::Failed(_) => 1,
            Verdict::NotRun(_) | Verdict::OutOfTime => 2,
        }] += 1;
    }
    counts
}
