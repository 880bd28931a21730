//! The cases: who takes part in each, and with what job.

mod memory;
mod race;
mod references;
mod standings;

use std::time::Duration;

use anyhow::Result;

use self::race::{Race, Runner};
use crate::group::Shape;
use crate::lineup::{Driver, Entrant, Stack};
use crate::options::{Case, Options};
use crate::payload::SMALLEST;
use crate::protocol::{Job, Pipeline, Serial, Style};
use crate::scoreboard::Scoreboard;
use crate::startup;
use crate::table;
use crate::target::Traffic;

const DEPTHS: [usize; 3] = [64, 256, 1024];
const IDLENESS: Duration = Duration::from_millis(10);

/// Runs the chosen cases, and prints each one's table as it ends.
pub(crate) fn run(options: &Options, scoreboard: &mut Scoreboard) -> Result<()> {
    let mut races = Vec::new();
    if options.runs(Case::Echo) {
        races.extend(options.sizes().into_iter().map(|size| echo(options, size)));
    }
    races.extend(options.runs(Case::Rate).then(|| rate(options)));
    races.extend(options.runs(Case::Idle).then(|| idle(options)));
    races.extend(options.runs(Case::Crowd).then(|| crowd(options)));
    for race in races.iter().filter(|race| !race.runners.is_empty()) {
        let results = race.run(options.rounds())?;
        let table = standings::judge(&race.title, race.traffic, &results, scoreboard);
        println!("### {}\n\n{table}", race.title);
    }
    if options.runs(Case::References) {
        references::run(options, scoreboard)?;
    }
    if options.runs(Case::Join) {
        startup::join::run(options, scoreboard)?;
    }
    if options.runs(Case::Store) {
        startup::store::run(options, scoreboard)?;
    }
    if options.runs(Case::Memory) {
        memory::run(options, scoreboard)?;
    }
    Ok(())
}

fn echo(options: &Options, size: usize) -> Race {
    Race {
        title: format!("Echo of {}", table::size(size)),
        traffic: Traffic::Echo { size },
        shape: Shape::Pair,
        runners: serial(options.entrants(), size, None, options.turn()),
    }
}

fn rate(options: &Options) -> Race {
    let span = options.turn() * 2;
    let mut runners = Vec::new();
    for entrant in headliners(options) {
        let styles: &[Style] = match (entrant.stack, entrant.driver) {
            // Calls made by spawned tasks are not calls from main.
            (Stack::TensorRpc(..), Driver::Main) => &[Style::Queue, Style::Futures],
            (Stack::TensorRpc(..), _) => &[Style::Queue, Style::Futures, Style::Tasks],
            _ => &[Style::Futures, Style::Tasks],
        };
        for &style in styles {
            let job = |depth| Job::Pipeline(Pipeline { depth, style, span });
            runners.extend(DEPTHS.map(job).map(|job| Runner { entrant, job }));
        }
    }
    Race {
        title: "Call rate, pipelined".to_owned(),
        traffic: Traffic::Pipelined,
        shape: Shape::Pair,
        runners,
    }
}

fn idle(options: &Options) -> Race {
    let span = options.turn() * 6;
    Race {
        title: format!("A call after {} ms of idleness", IDLENESS.as_millis()),
        traffic: Traffic::AfterIdleness,
        shape: Shape::Pair,
        runners: serial(headliners(options), SMALLEST, Some(IDLENESS), span),
    }
}

fn crowd(options: &Options) -> Race {
    let (workers, cores) = (8, 2);
    Race {
        title: format!("{workers} workers on {cores} cores"),
        traffic: Traffic::Crowded,
        shape: Shape::Crowd { workers, cores },
        runners: serial(headliners(options), SMALLEST, None, options.turn() * 5),
    }
}

/// For cases on which the way of driving has no bearing.
fn one_for_each_link(options: &Options) -> Vec<&'static Entrant> {
    let mut entrants: Vec<_> = options.entrants().collect();
    entrants.retain(|entrant| entrant.judged_link().is_some());
    entrants.sort_by_key(|entrant| entrant.judged_link().map(|link| link.name()));
    entrants.dedup_by_key(|entrant| entrant.judged_link());
    entrants
}

/// The entrants that have targets, and their rivals.
fn headliners(options: &Options) -> impl Iterator<Item = &'static Entrant> {
    let entrants = options.entrants();
    entrants.filter(|entrant| entrant.judged_link().is_some() || entrant.is_rival())
}

fn serial(
    entrants: impl Iterator<Item = &'static Entrant>,
    size: usize,
    pause: Option<Duration>,
    span: Duration,
) -> Vec<Runner> {
    let job = Job::Serial(Serial { size, pause, span });
    entrants.map(|entrant| Runner { entrant, job }).collect()
}
