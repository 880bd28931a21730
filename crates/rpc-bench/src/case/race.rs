//! Runs contenders in alternation, so that the machine's slow spells fall on all of them.

use anyhow::{Context, Result};

use crate::group::{Group, Shape};
use crate::lineup::{Driver, Entrant};
use crate::protocol::{Job, Style};
use crate::stats::Figures;
use crate::target::Traffic;

/// One comparison, which makes one table.
pub(super) struct Race {
    pub(super) title: String,
    pub(super) traffic: Traffic,
    pub(super) shape: Shape,
    pub(super) runners: Vec<Runner>,
}

/// An entrant, with one choice of job.
#[derive(Clone, Copy)]
pub(super) struct Runner {
    pub(super) entrant: &'static Entrant,
    pub(super) job: Job,
}

impl Race {
    /// Each turn has fresh processes, so that no contender is stuck with one unlucky placement.
    pub(super) fn run(&self, rounds: u32) -> Result<Vec<(Runner, Figures)>> {
        let mut runners: Vec<_> = self.runners.iter().map(|&r| (r, Vec::new())).collect();
        for _ in 0..rounds {
            for (runner, turns) in &mut runners {
                let turn = Group::start(runner.entrant, self.shape, runner.job)
                    .and_then(|mut group| group.run())
                    .with_context(|| format!("{}: {} failed", self.title, runner.label()))?;
                turns.push(turn);
            }
        }
        let pool = |(runner, turns): &(Runner, Vec<_>)| (*runner, Figures::pool(turns));
        Ok(runners.iter().map(pool).collect())
    }
}

impl Runner {
    /// The name of its row, with the choices that set it apart from others of that row.
    pub(super) fn label(&self) -> String {
        let mut label = self.entrant.row.to_owned();
        if self.entrant.is_rival() {
            label += match self.entrant.driver {
                Driver::Single => ", current-thread",
                _ => ", multi-thread",
            };
        }
        if let Job::Pipeline(job) = self.job {
            let what = match job.style {
                Style::Queue => "replies in a queue",
                Style::Futures => "futures",
                Style::Tasks => "tasks",
            };
            label += &format!(" ({} {what})", job.depth);
        }
        label
    }
}
