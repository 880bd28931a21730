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

/// The mean times of the functions that took longest in all.
fn summary(calls: &[Call]) -> String {
    let mut functions = BTreeMap::<&str, (usize, usize, [i64; 3])>::new();
    for call in calls {
        let (count, failed, totals) = functions.entry(call.function()).or_default();
        (*count, *failed) = (*count + 1, *failed + usize::from(call.error().is_some()));
        for (total, phase) in totals
            .iter_mut()
            .zip([Phase::Queue, Phase::Transfer, Phase::Handler])
        {
            *total += call.time_in(phase);
        }
    }
    let mut functions: Vec<_> = functions.into_iter().collect();
    functions.sort_by_key(|(_, (.., totals))| -totals.iter().sum::<i64>());
    let row = |(function, (count, failed, totals)): (&str, (usize, usize, [i64; 3]))| {
        let [queue, transfer, handler] =
            totals.map(|total| time(total as f64 / 1e9 / count as f64));
        [
            function.into(),
            count.to_string(),
            failed.to_string(),
            queue,
            transfer,
            handler,
        ]
    };
    let heads = [
        "function",
        "calls",
        "failed",
        "mean queue",
        "transfer",
        "handler",
    ];
    table(heads, functions.into_iter().take(20).map(row))
}
