//! Sets the benchmark's figures side by side, and judges the targets.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use itertools::Itertools;
use rpc_testkit::MIB;

use super::{Figure, SIZES};
use crate::markdown;

pub(super) const OURS: &str = "tensor-rpc";
pub(super) const BARE: &str = "bare";
const TORCH: &str = "PyTorch RPC";

pub(super) const ECHO: &str = "echo";
pub(super) const SEND: &str = "send";
pub(super) const COPY: &str = "copy";
pub(super) const ALTERNATING: &str = "two kernels in two processes";
pub(super) const STAYING: &str = "two kernels in one process";

/// Each link, and its heading. The targets are for the first.
const LINKS: [(&str, &str); 3] = [
    ("shm", "Between two processes on one GPU"),
    ("local", "Within one process"),
    ("tcp-no-ipc", "Through the host, over TCP on loopback"),
];
/// Each case, and how many copies of its tensor it needs.
const CASES: [(&str, f64); 2] = [(ECHO, 2.0), (SEND, 1.0)];
const TIMES_TORCH: f64 = 2.0;
const SHARE_OF_BARE: f64 = 0.8;
const LARGE: usize = 256 * MIB;

const PREFACE: &str = "\
Times are medians in µs, from the call until its result is complete on the device. \"Cold\" is the first
call of its size. An echo returns its tensor. A send returns 4 bytes that a kernel made from its end.
The caller keeps its tensors, so none is moved. PyTorch's figures include Python.
";

pub(crate) fn report(results: &Path) -> Result<()> {
    let text = fs::read_to_string(results).with_context(|| format!("no results in {results:?}"))?;
    let figures = Figures(text.lines().map(serde_json::from_str).try_collect()?);
    println!("{PREFACE}");
    for (link, heading) in LINKS {
        println!("## {heading}\n\n{}", figures.table(link));
        if link == LINKS[0].0 {
            let switch = shown(figures.context_switch(), 1);
            println!(
                "One GPU context switch costs {switch} µs. Both contenders pay two for each call.\n"
            );
        }
    }
    println!("## The bare GPU\n\n{}", figures.bare_table());
    let shortfalls = figures.shortfalls();
    println!(
        "## Targets\n\n{TIMES_TORCH}x PyTorch RPC at every size, and {SHARE_OF_BARE} of a bare copy from 256 MiB.\n"
    );
    shortfalls.iter().for_each(|it| println!("- {it}"));
    ensure!(
        shortfalls.is_empty(),
        "some targets are missed or not measured"
    );
    println!("All are met.");
    Ok(())
}

struct Figures(Vec<Figure>);

impl Figures {
    fn find(&self, contender: &str, link: &str, case: &str, bytes: usize) -> Option<&Figure> {
        let key = (contender, link, case, bytes);
        (self.0.iter()).rfind(|it| (&*it.contender, &*it.link, &*it.case, it.bytes) == key)
    }

    fn context_switch(&self) -> Option<f64> {
        let median = |case| Some(self.find(BARE, "", case, 1)?.median);
        Some((median(ALTERNATING)? - median(STAYING)?) / 2.0)
    }

    /// Our speed as a multiple of PyTorch's, and as a share of that of bare copies.
    fn ratios(&self, link: &str, (case, copies): (&str, f64), bytes: usize) -> [Option<f64>; 2] {
        let torch = self.find(TORCH, link, case, bytes).map(|it| it.median);
        let bare = self
            .find(BARE, "", COPY, bytes)
            .map(|it| copies * it.median);
        [torch, bare].map(|other| Some(other? / self.find(OURS, link, case, bytes)?.median))
    }

    fn table(&self, link: &str) -> String {
        let rows = itertools::iproduct!(CASES, SIZES).filter_map(|(case, bytes)| {
            let sides = [OURS, TORCH].map(|who| self.find(who, link, case.0, bytes));
            sides.iter().flatten().next()?;
            let mut row = vec![case.0.to_owned(), size(bytes)];
            for side in sides {
                row.push(side.map_or("-".into(), |it| it.path.clone()));
                row.extend(
                    [side.map(|it| it.cold), side.map(|it| it.median)].map(|it| shown(it, 1)),
                );
            }
            row.extend(self.ratios(link, case, bytes).map(|ratio| shown(ratio, 2)));
            Some(row)
        });
        let headings = [
            "case",
            "size",
            OURS,
            "cold",
            "warm",
            TORCH,
            "cold",
            "warm",
            "times PyTorch",
            "of bare",
        ];
        markdown::table(&headings, rows)
    }

    fn bare_table(&self) -> String {
        let rows = self.0.iter().filter(|it| it.contender == BARE).map(|it| {
            let rate = (it.case.starts_with(COPY)).then(|| it.bytes as f64 / it.median / 1e3);
            vec![
                it.case.clone(),
                size(it.bytes),
                shown(Some(it.median), 1),
                shown(rate, 1),
            ]
        });
        markdown::table(&["what", "size", "warm", "GB/s"], rows)
    }

    /// A figure that is missing meets no target.
    fn shortfalls(&self) -> Vec<String> {
        let mut shortfalls = Vec::new();
        for (case, bytes) in itertools::iproduct!(CASES, SIZES) {
            let [torch, bare] = self.ratios(LINKS[0].0, case, bytes);
            let targets = [
                (torch, TIMES_TORCH, TORCH),
                (bare, SHARE_OF_BARE, "a bare copy"),
            ];
            for (ratio, target, other) in &targets[..if bytes >= LARGE { 2 } else { 1 }] {
                let verdict = match ratio {
                    Some(ratio) if ratio >= target => continue,
                    Some(ratio) => format!("missed, at {ratio:.2}"),
                    None => "not measured".to_owned(),
                };
                shortfalls.push(format!(
                    "{} of {} against {other}: {verdict}",
                    case.0,
                    size(bytes)
                ));
            }
        }
        shortfalls
    }
}

fn shown(value: Option<f64>, decimals: usize) -> String {
    value.map_or("-".to_owned(), |value| format!("{value:.decimals$}"))
}

fn size(bytes: usize) -> String {
    format!("{:.0}", ByteSize(bytes as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn figure(contender: &str, link: &str, case: &str, bytes: usize, median: f64) -> Figure {
        let [contender, link, case, path] = [contender, link, case, ""].map(str::to_owned);
        Figure {
            contender,
            link,
            path,
            case,
            bytes,
            cold: 0.0,
            median,
            samples: 1,
        }
    }

    /// Made-up figures that meet every target exactly.
    fn on_target() -> Figures {
        let all = itertools::iproduct!(CASES, SIZES).flat_map(|((case, copies), bytes)| {
            [
                figure(OURS, "shm", case, bytes, copies * 10.0),
                figure(TORCH, "shm", case, bytes, copies * 20.0),
                figure(
                    BARE,
                    "",
                    COPY,
                    bytes,
                    if bytes >= LARGE { 8.0 } else { 1.0 },
                ),
            ]
        });
        Figures(all.collect())
    }

    #[test]
    fn a_slow_or_missing_figure_is_a_shortfall() {
        let mut figures = on_target();
        assert_eq!(figures.shortfalls(), [""; 0]);
        figures
            .0
            .retain(|it| (&*it.contender, &*it.case, it.bytes) != (TORCH, ECHO, 4));
        figures.0.push(figure(OURS, "shm", SEND, LARGE, 16.0));
        let expected = [
            "echo of 4 B against PyTorch RPC: not measured",
            "send of 256 MiB against PyTorch RPC: missed, at 1.25",
            "send of 256 MiB against a bare copy: missed, at 0.50",
        ];
        assert_eq!(figures.shortfalls(), expected);
        let table = figures.table("shm");
        assert_eq!(table.lines().count(), 2 + CASES.len() * SIZES.len());
        assert!(
            table.contains("| 1.25 ") && table.contains("| 0.50 "),
            "{table}"
        );
    }

    #[test]
    fn a_context_switch_is_half_of_what_alternating_adds() {
        let sides = [(ALTERNATING, 130.0), (STAYING, 30.0)];
        let figures = Figures(
            sides
                .map(|(case, time)| figure(BARE, "", case, 1, time))
                .into(),
        );
        assert_eq!(figures.context_switch(), Some(50.0));
    }
}
