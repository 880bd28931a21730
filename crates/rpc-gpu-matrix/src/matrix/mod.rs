//! The matrix: which scenarios run in which cells, running them, and the table of what came of it.

mod cell;
mod job;
mod plan;
mod table;
mod waits;

use std::num::NonZero;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
pub(crate) use cell::{Cell, Link, Map, Path};
pub(crate) use job::drive;
use parking_lot::Mutex;
use rpc_cuda_sim::Setup;

use crate::backend::Driver;
use crate::scenarios::Scenario;

/// Which part of the matrix to run, and how.
#[derive(clap::Args)]
pub(crate) struct Options {
    /// What to run on
    #[arg(long)]
    driver: Driver,
    /// The numbers of devices
    #[arg(long, value_delimiter = ',', default_value = "1,2,4")]
    devices: Vec<u32>,
    /// Only these links
    #[arg(long, value_delimiter = ',')]
    links: Vec<Link>,
    /// Only the scenarios whose names contain one of these
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    /// Also the scenarios that need 20 GiB of memory
    #[arg(long)]
    heavy: bool,
    /// How many groups run at once [default: the cores, and 4 at most]
    #[arg(long)]
    jobs: Option<NonZero<usize>>,
    /// Stop after this many seconds, and fail if anything was left
    #[arg(long, value_name = "SECONDS")]
    time_limit: Option<u64>,
    /// Instead, take out each stream wait of rpc-cuda in turn, and fail unless a scenario notices
    #[arg(long)]
    without_each_wait: bool,
}

/// What came of one scenario in one cell.
struct Outcome {
    cell: Cell,
    scenario: &'static Scenario,
    verdict: Verdict,
}

#[derive(Clone, Debug, PartialEq)]
enum Verdict {
    Passed,
    /// With the output.
    Failed(String),
    /// With the reason.
    NotRun(String),
    OutOfTime,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let (jobs, mut outcomes) = plan::plan(options)?;
    if options.without_each_wait {
        return waits::prove_each_is_needed(options, jobs);
    }
    let start = Instant::now();
    let deadline = options.time_limit.map(|it| start + Duration::from_secs(it));
    let ran = in_parallel(options, jobs, |job| job.run(&Setup::default(), deadline));
    outcomes.extend(ran.into_iter().flatten());
    print!("{}", table::report(options.driver, &outcomes));
    println!("The run took {} s.", start.elapsed().as_secs());
    judge(outcomes.iter().map(|outcome| &outcome.verdict))
}

fn judge<'a>(verdicts: impl Iterator<Item = &'a Verdict> + Clone) -> Result<()> {
    let any = |is: fn(&Verdict) -> bool| verdicts.clone().any(is);
    ensure!(
        !any(|it| matches!(it, Verdict::Failed(_))),
        "some scenarios failed"
    );
    ensure!(
        !any(|it| *it == Verdict::OutOfTime),
        "the time limit cut the run short"
    );
    ensure!(any(|it| *it == Verdict::Passed), "no scenario ran");
    Ok(())
}

/// The results are in the order of `items`.
fn in_parallel<T: Send, R: Send>(
    options: &Options,
    items: Vec<T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let (queue, results) = (
        Mutex::new(items.into_iter().enumerate()),
        Mutex::new(Vec::new()),
    );
    let next = || queue.lock().next();
    thread::scope(|scope| {
        for _ in 0..options.jobs.map_or(cores.min(4), NonZero::get) {
            scope.spawn(|| {
                while let Some((index, item)) = next() {
                    let result = work(item);
                    results.lock().push((index, result));
                }
            });
        }
    });
    let mut results = results.into_inner();
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

#[cfg(test)]
mod tests {
    use super::Verdict::{Failed, NotRun, OutOfTime, Passed};
    use super::*;

    #[test]
    fn a_run_passes_only_if_something_ran_and_nothing_failed_or_was_cut_short() {
        let (skipped, failed) = (NotRun(String::new()), Failed(String::new()));
        judge([&Passed, &skipped].into_iter()).unwrap();
        for verdicts in [
            [&Passed, &failed],
            [&Passed, &OutOfTime],
            [&skipped, &skipped],
        ] {
            judge(verdicts.into_iter()).unwrap_err();
        }
    }
}
