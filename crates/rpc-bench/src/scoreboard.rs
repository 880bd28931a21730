//! The verdicts of a whole run, and its closing summary.

use std::fmt;

use anyhow::{Result, ensure};

use crate::lineup::LINEUP;
use crate::table::Table;
use crate::target::Verdict;

#[derive(Default)]
pub(crate) struct Scoreboard {
    /// Each case's title, and how its rows did.
    speeds: Vec<(String, Vec<Score>)>,
    verdicts: Vec<Verdict>,
}

/// How one row of tensor-rpc did in one case.
pub(crate) struct Score {
    pub(crate) row: &'static str,
    pub(crate) summary: String,
}

impl Scoreboard {
    pub(crate) fn record(&mut self, verdict: Verdict) {
        self.verdicts.push(verdict);
    }

    /// Adds a line to the closing table.
    pub(crate) fn summarise(&mut self, title: &str, scores: Vec<Score>) {
        if !scores.is_empty() {
            self.speeds.push((title.to_owned(), scores));
        }
    }

    /// Passes only if there were targets, and all were met.
    pub(crate) fn check(&self) -> Result<()> {
        let missed = self.count(Verdict::Missed);
        ensure!(missed == 0, "targets missed: {missed}");
        ensure!(
            self.count(Verdict::NotJudged) == 0,
            "some targets could not be judged; add tarpc and tonic to --contenders, and give --python"
        );
        ensure!(
            self.count(Verdict::Met) > 0,
            "there is nothing to check: the chosen cases, sizes and contenders have no targets"
        );
        Ok(())
    }

    fn count(&self, verdict: Verdict) -> usize {
        self.verdicts.iter().filter(|&&v| v == verdict).count()
    }
}

impl fmt::Display for Scoreboard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "### Summary\n")?;
        if !self.speeds.is_empty() {
            let judged = LINEUP.iter().filter(|e| e.judged_link().is_some());
            let columns: Vec<_> = judged.map(|entrant| entrant.row).collect();
            let mut table = Table::new(["speed ratio (target)"].iter().chain(&columns));
            for (title, scores) in &self.speeds {
                let cell = |column: &&str| {
                    let score = scores.iter().find(|score| score.row == *column);
                    score.map_or_else(String::new, |score| score.summary.clone())
                };
                let cells = columns.iter().map(cell);
                table.push([title.clone()].into_iter().chain(cells).collect());
            }
            writeln!(f, "{table}")?;
        }
        write!(
            f,
            "Targets: {} met, {} missed, {} not judged.",
            self.count(Verdict::Met),
            self.count(Verdict::Missed),
            self.count(Verdict::NotJudged)
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(verdicts: &[Verdict]) -> bool {
        let mut scoreboard = Scoreboard::default();
        verdicts.iter().for_each(|&v| scoreboard.record(v));
        scoreboard.check().is_ok()
    }

    #[test]
    fn the_check_passes_only_when_there_are_targets_and_all_are_met() {
        assert!(passes(&[Verdict::Met, Verdict::Met]));
        assert!(!passes(&[Verdict::Met, Verdict::Missed]));
        assert!(!passes(&[Verdict::Met, Verdict::NotJudged]));
        assert!(!passes(&[]));
    }
}
