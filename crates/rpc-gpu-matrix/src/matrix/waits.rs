//! Shows that every stream wait of rpc-cuda is needed: without any one of them, a scenario fails.
//!
//! The stand-in logs which source lines wait, and can ignore the waits of one line. The lines are
//! also looked up in the source, so that one which no scenario reaches fails too.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use rpc_cuda_sim::{Setup, Sim, Skip};
use walkdir::WalkDir;

use super::job::Job;
use super::{Link, Map, Options, Verdict, in_parallel};
use crate::backend::Driver;
use crate::markdown;

const SOURCE: &str = "crates/rpc-cuda/src";
/// The thin wrappers over the driver. One of them is the method that every wait calls.
const WRAPPERS: &str = "crates/rpc-cuda/src/driver/";
/// The waits that come from this file are cudarc's own, which it makes whether or not they are needed.
const CUDARC: &str = "crates/rpc-cuda/src/slice.rs:";
const CALL: &str = ".follow(";

pub(super) fn prove_each_is_needed(options: &Options, mut jobs: Vec<Job>) -> Result<()> {
    ensure!(
        options.driver == Driver::Sim,
        "only the stand-in can ignore a wait"
    );
    // Lines are slow to look up, and no wait belongs to a map or to a number of devices.
    jobs.retain(|Job { cell, scenarios }| {
        let is_plain = cell.devices == 1 && cell.map == Map::Identity;
        is_plain && matches!(cell.link, Link::Local | Link::Shm) && !scenarios[0].scope.alone
    });
    let base = Setup {
        site_wrappers: vec![WRAPPERS.to_owned()],
        ..Setup::default()
    };

    let mut reached = BTreeMap::<String, Vec<&Job>>::new();
    let logged = in_parallel(options, jobs.iter().collect(), |job| {
        let (sim, log_sites) = (Sim::new(), true);
        let verdicts = job.attempt(
            Some(&sim),
            &Setup {
                log_sites,
                ..base.clone()
            },
            None,
        );
        (job, verdicts, sim.wait_sites())
    });
    for (job, verdicts, sites) in logged {
        let failure = verdicts.iter().find(|it| **it != Verdict::Passed);
        ensure!(
            failure.is_none(),
            "a scenario fails with every wait in place: {failure:?}"
        );
        sites
            .into_iter()
            .for_each(|site| reached.entry(site).or_default().push(job));
    }
    reached.retain(|site, _| !site.starts_with(CUDARC));
    let written = sites_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."))?;
    ensure!(!written.is_empty(), "{SOURCE} has no call of `{CALL}`");
    written
        .into_iter()
        .for_each(|site| _ = reached.entry(site).or_default());

    let findings = in_parallel(options, reached.into_iter().collect(), |(site, jobs)| {
        let skip = vec![Skip::wait(&site)];
        let without = Setup {
            skip,
            ..base.clone()
        };
        let first_failure = |job: &&Job| {
            let verdicts = job.attempt(Some(&Sim::new()), &without, None);
            let index = verdicts
                .iter()
                .position(|it| matches!(it, Verdict::Failed(_)))?;
            Some(job.scenarios[index].name)
        };
        let otherwise = if jobs.is_empty() {
            "NONE REACHES IT"
        } else {
            "NONE FAILS"
        };
        (site, jobs.iter().find_map(first_failure).ok_or(otherwise))
    });
    let row = |(site, found): &(String, Result<&str, &str>)| {
        vec![site.clone(), found.unwrap_or_else(|it| it).to_owned()]
    };
    println!(
        "{}",
        markdown::table(
            &["wait", "the first scenario that fails without it"],
            findings.iter().map(row)
        )
    );
    let needed = findings.iter().filter(|(_, found)| found.is_ok()).count();
    println!(
        "On {}: {needed} of {} waits are shown to be needed.",
        options.driver,
        findings.len()
    );
    ensure!(
        needed == findings.len(),
        "a wait can be taken out unnoticed"
    );
    Ok(())
}

/// The `file:line` of each wait in the source, as the stand-in writes them.
fn sites_in(checkout: &Path) -> Result<BTreeSet<String>> {
    let mut sites = BTreeSet::new();
    for entry in WalkDir::new(checkout.join(SOURCE)) {
        let path = entry?.into_path();
        let file = path.strip_prefix(checkout)?.display().to_string();
        if file.ends_with(".rs") && !file.starts_with(WRAPPERS) {
            sites.extend(
                lines_that_wait(&fs::read_to_string(&path)?).map(|line| format!("{file}:{line}")),
            );
        }
    }
    Ok(sites)
}

/// A direct call of the driver counts too.
fn lines_that_wait(source: &str) -> impl Iterator<Item = usize> {
    let waits = |line: &str| {
        !line.trim_start().starts_with("//")
            && [CALL, ".cuStreamWaitEvent("]
                .iter()
                .any(|it| line.contains(it))
    };
    let lines = source.lines().take_while(|line| *line != "mod tests {");
    lines
        .zip(1..)
        .filter_map(move |(line, number)| waits(line).then_some(number))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_are_found_outside_comments_and_tests() {
        let source =
            "// a.follow(b)\na.follow(b);\ncu.cuStreamWaitEvent(s);\nmod tests {\na.follow(b);";
        assert_eq!(Vec::from_iter(lines_that_wait(source)), [2, 3]);
    }
}
