//! A status as tables: workers, links, device maps and calls.

use std::collections::{BTreeMap, HashSet};

use bytesize::ByteSize;
use rpc_core::inspect::{Liveness, PeerReport, Report, Status, WorkerStatus};

use super::calls;
use crate::text::{plain, table};

pub(super) fn of(status: &Status) -> String {
    let mut text = String::new();
    for (group, number) in status.groups.iter().zip(1..) {
        if status.groups.len() > 1 {
            text += &format!("== group {number} of {}\n\n", status.groups.len());
        }
        let reports: Vec<_> = group.iter().filter_map(report_of).collect();
        text += &workers(group, &reports);
        text += &links(&reports);
        text += &device_maps(&reports);
        text += &calls::oldest(&reports);
    }
    if let Some(attendance) = &status.forming {
        text += &format!("A group is forming. {}\n", plain(attendance));
    }
    text
}

fn report_of(worker: &WorkerStatus) -> Option<(&str, &Report)> {
    match &worker.liveness {
        Liveness::Alive(report) => Some((&worker.name, report)),
        _ => None,
    }
}

fn workers(group: &[WorkerStatus], reports: &[(&str, &Report)]) -> String {
    let mut verdicts = BTreeMap::new();
    for (name, report) in reports {
        for peer in &report.peers {
            verdicts.extend(peer.gone.as_ref().map(|why| (&peer.name, (name, why))));
        }
    }
    let mut notes = String::new();
    let row = |worker: &WorkerStatus| {
        let mut row: [String; 8] = Default::default();
        let (state, reason) = match &worker.liveness {
            Liveness::Silent { reason } => ("silent", Some(reason)),
            Liveness::Gone { reason } => ("gone", Some(reason)),
            Liveness::Alive(report) => {
                let load = &report.load;
                let memory = load.pool_used_bytes + load.shared_bytes;
                row[3..].clone_from_slice(&[
                    format!("{} on {}", report.pid, report.host),
                    load.calls_awaited.to_string(),
                    load.calls_owed.to_string(),
                    load.shared_values.to_string(),
                    ByteSize(memory as u64).to_string(),
                ]);
                match report.is_shutting_down {
                    true => ("shutting down", None),
                    false => ("alive", None),
                }
            }
        };
        let verdict = verdicts.get(&worker.name);
        let verdict = verdict.map(|(witness, why)| format!("{witness} says that {why}"));
        let remarks: Vec<_> = reason.cloned().into_iter().chain(verdict).collect();
        if !remarks.is_empty() {
            notes += &(plain(&format!("{}: {}", worker.name, remarks.join("; "))) + "\n");
        }
        row[..3].clone_from_slice(&[worker.name.clone(), worker.id.to_string(), state.into()]);
        row
    };
    let heads = [
        "worker", "id", "state", "process", "awaits", "owes", "values", "buffers",
    ];
    let rows = table(heads, group.iter().map(row));
    let gap = if notes.is_empty() { "" } else { "\n" };
    rows + &notes + gap
}

/// A row has all of a worker's links that are alike. Each link shows once.
fn links(reports: &[(&str, &Report)]) -> String {
    let (mut shown, mut rows) = (HashSet::new(), Vec::new());
    for &(name, report) in reports {
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for peer in &report.peers {
            let ends = (name.min(&peer.name), name.max(&peer.name));
            if let Some(words) = link_in_words(peer).filter(|it| shown.insert((ends, it.clone()))) {
                alike.entry(words).or_default().push(&*peer.name);
            }
        }
        let row =
            |([link, why], peers): ([String; 2], Vec<_>)| [name.into(), link, peers.join(" "), why];
        rows.extend(alike.into_iter().map(row));
    }
    table(["worker", "link", "to", "why no faster one"], rows)
}

fn link_in_words(peer: &PeerReport) -> Option<[String; 2]> {
    let Some(link) = &peer.link else {
        return Some(["none".to_owned(), peer.trouble.clone()?]);
    };
    let fallbacks = link.fallbacks.iter();
    let reasons: Vec<_> = fallbacks
        .map(|(kind, why)| format!("{kind}: {why}"))
        .collect();
    let encrypted = if link.encrypted { ", encrypted" } else { "" };
    Some([format!("{}{encrypted}", link.transport), reasons.join("; ")])
}

fn device_maps(reports: &[(&str, &Report)]) -> String {
    let row = |name: &str, peer: &PeerReport| {
        let pairs = peer.device_map.iter();
        let pairs: Vec<_> = pairs
            .map(|(source, target)| format!("{source} to {target}"))
            .collect();
        let paths = peer.link.as_ref().map(|link| link.device_paths.join("; "));
        [
            name.into(),
            peer.name.clone(),
            pairs.join(", "),
            paths.unwrap_or_default(),
        ]
    };
    let rows = (reports.iter())
        .flat_map(|(name, report)| report.peers.iter().map(move |peer| row(name, peer)))
        .filter(|[.., map, paths]| !map.is_empty() || !paths.is_empty());
    table(["worker", "to", "device map", "paths taken"], rows)
}
