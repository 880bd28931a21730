//! What objects, references and streams cost beside plain calls, and what references weigh.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::group::{Group, Shape};
use crate::lineup::Entrant;
use crate::machine::resident;
use crate::options::Options;
use crate::protocol::{Job, Operation};
use crate::scoreboard::Scoreboard;
use crate::stats::median;
use crate::table::{Table, number, whole};
use crate::target::{self, Verdict};

/// How long the owner may take to free the values of a holder that was killed.
const FREEING: Duration = Duration::from_secs(10);

/// What is measured, the figure, the limit, and whether that is met.
type Row = (String, String, Option<(String, bool)>);

pub(super) fn run(options: &Options, scoreboard: &mut Scoreboard) -> Result<()> {
    let mut table = Table::new(["", "measured", "limit", "target"]);
    let entrants = super::one_for_each_link(options);
    for entrant in &entrants {
        let link = entrant.judged_link().map_or("", |link| link.name());
        let failed = || format!("References: {link} failed");
        let mut rows = time(entrant, options).with_context(failed)?;
        rows.extend(weigh(entrant, options.references()).with_context(failed)?);
        for (what, measured, limit) in rows {
            let verdict = limit.as_ref().map(|&(_, met)| Verdict::of(met));
            verdict
                .into_iter()
                .for_each(|verdict| scoreboard.record(verdict));
            let (limit, word) = (
                limit.unwrap_or_default().0,
                verdict.map_or("", Verdict::word),
            );
            table.push(vec![
                format!("{link}, {what}"),
                measured,
                limit,
                word.into(),
            ]);
        }
    }
    if !entrants.is_empty() {
        println!("### References, objects and streams\n\n{table}");
    }
    Ok(())
}

fn time(entrant: &Entrant, options: &Options) -> Result<Vec<Row>> {
    let mut slices = Vec::new();
    for _ in 0..options.rounds() {
        let turn =
            Group::start(entrant, Shape::Pair, Job::References(options.turn() * 2))?.run()?;
        slices.extend(turn.outcomes.into_iter().flat_map(|outcome| outcome.slices));
    }
    let micros = |operation| {
        let times = slices.iter().filter(|slice| slice.0 == operation);
        median(times.map(|(_, time)| time.as_secs_f64() * 1e6))
    };
    let pipelines = Operation::ALL
        .into_iter()
        .filter_map(|operation| match operation {
            Operation::Pipelined { depth } => Some((depth, micros(operation))),
            _ => None,
        });
    let (depth, pipelined) = pipelines
        .min_by(|a, b| a.1.total_cmp(&b.1))
        .expect("there are some");
    let call = micros(Operation::Call);
    let yardstick = |what: String, time| (what, format!("{} µs", number(time)), None);
    let judged = |what: &str, operation, yardstick: f64, limit: f64| {
        let time = micros(operation);
        let measured = format!("{} µs, {}x", number(time), number(time / yardstick));
        (
            what.to_owned(),
            measured,
            Some((format!("{limit}x"), time <= limit * yardstick)),
        )
    };
    Ok(vec![
        yardstick("a plain call".to_owned(), call),
        judged(
            "a `&self` method",
            Operation::SharedMethod,
            call,
            target::METHOD,
        ),
        judged(
            "a `&mut self` method",
            Operation::ExclusiveMethod,
            call,
            target::METHOD,
        ),
        judged(
            "create, fetch and drop",
            Operation::CreateFetchDrop,
            call,
            target::CREATE_FETCH_DROP,
        ),
        yardstick(format!("1 MiB by calls, {depth} in flight"), pipelined),
        judged(
            "1 MiB by a stream",
            Operation::Stream,
            pipelined,
            target::STREAM,
        ),
    ])
}

fn weigh(entrant: &Entrant, count: u64) -> Result<[Row; 2]> {
    let mut pair = Group::start(entrant, Shape::Pair, Job::Hoard(count))?;
    let owner = pair.pids().last().expect("there are two");
    let before = resident(owner)?;
    pair.run()?;
    let bytes = resident(owner)?.saturating_sub(before) as f64 / count as f64;
    let live = pair.live_values()?;

    pair.kill_callers();
    let killed = Instant::now();
    while pair.live_values()? > 0 && killed.elapsed() < FREEING {
        sleep(Duration::from_millis(10));
    }
    let (left, waited) = (pair.live_values()?, killed.elapsed().as_secs_f64());
    let limit = target::REFERENCE_BYTES;
    Ok([
        (
            format!("each of {} live references", whole(live)),
            format!("{} bytes", number(bytes)),
            Some((format!("{limit} bytes"), live >= count && bytes < limit)),
        ),
        (
            "values left once their holder is killed".to_owned(),
            format!("{} after {waited:.1} s", whole(left)),
            Some(("0".to_owned(), left == 0)),
        ),
    ])
}
