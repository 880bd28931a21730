//! `tensor-rpc trace`: one timeline from the records of all workers.

mod calls;
mod clocks;
mod timeline;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use rpc_core::inspect::{EXTENSION, Heading, Reader};

use self::calls::{Call, Calls, Phase};
use crate::say;
use crate::text::{table, time};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The folder that TENSOR_RPC_TRACE named. Put the files of other hosts there too
    folder: PathBuf,
    /// Where to write the timeline [default: timeline.json in that folder]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Take every run in the folder, and not only the latest
    #[arg(long)]
    all: bool,
}

fn open(path: &Path) -> io::Result<(Heading, Reader<BufReader<File>>)> {
    Reader::new(BufReader::new(File::open(path)?))
}

pub(crate) fn merge(options: Options) -> Result<ExitCode> {
    let (workers, paths): (Vec<_>, Vec<_>) = find(&options)?.into_iter().unzip();
    let mut calls = Calls::default();
    for (worker, path) in paths.iter().enumerate() {
        let joined = workers[worker].joined;
        let add = |event: io::Result<_>| event.map(|event| calls.add(worker, joined, event));
        if let Err(error) = open(path).and_then(|(_, mut events)| events.try_for_each(add)) {
            say(format_args!("the rest of {path:?} is left out: {error}"));
        }
    }
    let calls = calls.finish(workers.len());

    let output = options
        .output
        .unwrap_or(options.folder.join("timeline.json"));
    let write = || -> Result<()> {
        let mut file = BufWriter::new(File::create(&output)?);
        timeline::write(&workers, &calls, &mut file)?;
        Ok(file.flush()?)
    };
    write().with_context(|| format!("cannot write {output:?}"))?;
    let (summary, calls, workers) = (summary(&calls), calls.len(), workers.len());
    writeln!(
        io::stdout(),
        "{summary}{output:?} has {calls} calls of {workers} workers. Open it at https://ui.perfetto.dev"
    )?;
    Ok(ExitCode::SUCCESS)
}

/// The files to merge, by their workers' ids.
fn find(Options { folder, all, .. }: &Options) -> Result<Vec<(Heading, PathBuf)>> {
    let mut files = Vec::new();
    for entry in
        fs::read_dir(folder).with_context(|| format!("cannot read the folder {folder:?}"))?
    {
        let path = entry?.path();
        if path.extension().is_some_and(|it| it == EXTENSION) {
            match open(&path) {
                Ok((heading, _)) => files.push((heading, path)),
                Err(error) => say(format_args!("{path:?} is left out: {error}")),
            }
        }
    }
    let Some((latest, _)) = files.iter().max_by_key(|(heading, _)| heading.joined) else {
        bail!("{folder:?} has no worker's trace: run the workers with TENSOR_RPC_TRACE={folder:?}");
    };
    let (run, before) = (latest.run, files.len());
    files.retain(|(heading, _)| *all || heading.run == run);
    if files.len() < before {
        let others = before - files.len();
        say(format_args!(
            "{others} files of other runs are left out; --all takes them too"
        ));
    }
    files.sort_by_key(|(heading, _)| (heading.id, heading.joined));
    // A file may have been copied here twice.
    files.dedup_by(|a, b| a.0 == b.0);
    Ok(files)
}

#[derive(Default)]
struct Tally {
    ended: u32,
    failed: u32,
    unfinished: u32,
    /// Of the calls that have ended, by phase.
    nanoseconds: [i64; 3],
}

/// The mean times of the functions that have unfinished calls, and of those that took longest in all.
fn summary(calls: &[Call]) -> String {
    let mut functions = BTreeMap::<&str, Tally>::new();
    for call in calls {
        let tally = functions.entry(call.function()).or_default();
        if !call.has_ended() {
            tally.unfinished += 1;
            continue;
        }
        tally.ended += 1;
        tally.failed += u32::from(call.error().is_some());
        let phases = [Phase::Queue, Phase::Transfer, Phase::Handler];
        for (total, phase) in tally.nanoseconds.iter_mut().zip(phases) {
            *total = total.saturating_add(call.time_in(phase));
        }
    }
    let mut functions: Vec<_> = functions.into_iter().collect();
    let total = |tally: &Tally| tally.nanoseconds.into_iter().fold(0, i64::saturating_add);
    functions.sort_by_key(|(_, tally)| (tally.unfinished == 0, -total(tally)));
    let row = |(function, tally): (&str, Tally)| {
        let [queue, transfer, handler] = tally.nanoseconds.map(|total| match tally.ended {
            0 => String::new(),
            count => time(total as f64 / 1e9 / f64::from(count)),
        });
        let [ended, failed, unfinished] =
            [tally.ended, tally.failed, tally.unfinished].map(|it| it.to_string());
        [
            function.into(),
            ended,
            failed,
            unfinished,
            queue,
            transfer,
            handler,
        ]
    };
    let heads = [
        "function",
        "ended",
        "failed",
        "unfinished",
        "mean queue",
        "transfer",
        "handler",
    ];
    table(heads, functions.into_iter().take(20).map(row))
}
