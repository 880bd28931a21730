//! The command line.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::{Parser, ValueEnum};

use crate::lineup::{Entrant, LINEUP};
use crate::payload::SMALLEST;
use crate::startup::Part;

/// Times tensor-rpc against tonic, tarpc and the bare machine, and prints Markdown tables.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask bench")]
pub(crate) struct Options {
    /// The cases to run [default: all]
    #[arg(
        long,
        value_name = "CASE,..",
        value_delimiter = ',',
        ignore_case = true
    )]
    only: Vec<Case>,
    /// The contenders to run, by family or by full name [default: all]
    ///
    /// The families are shm and tcp (tensor-rpc; each with -task, -main, -blocking, -copy and
    /// -shared; tcp with -encrypted too), tarpc and tonic (each with -single and -multi) and bare (-memcpy, -socket and -spinning).
    #[arg(long, value_name = "NAME,..", value_delimiter = ',', value_parser = parse_contender)]
    contenders: Vec<String>,
    /// The sizes to echo, such as 8,4KiB,1MiB [default: nine from 8 B to 256 MiB]
    #[arg(long, value_name = "SIZE,..", value_delimiter = ',', value_parser = parse_size)]
    sizes: Vec<usize>,
    /// One round instead of several, no 256 MiB echo, and fewer references
    #[arg(long)]
    quick: bool,
    /// How many times each contender takes its turn [default: 3]
    #[arg(long)]
    rounds: Option<NonZeroU32>,
    /// How long one turn at an echo lasts; turns in other cases last a few times as long
    #[arg(long, default_value = "60")]
    millis: NonZeroU32,
    /// A Python that has PyTorch 2.16, for the join and store cases to compare with
    #[arg(long, value_name = "PROGRAM")]
    pub(crate) python: Option<PathBuf>,
    /// Fail unless every target of the chosen cases and contenders is met
    #[arg(long)]
    pub(crate) check: bool,
    /// Makes this process a worker, in the given seat.
    #[arg(long, hide = true)]
    pub(crate) worker: Option<String>,
    /// Makes this process a helper of the join or store case.
    #[arg(long, hide = true)]
    pub(crate) part: Option<Part>,
}

/// A part of the benchmark that can be run alone.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum Case {
    /// One call at a time, at each size
    Echo,
    /// Tiny calls, many in flight
    Rate,
    /// A tiny call after 10 ms of idleness
    Idle,
    /// Eight workers on two cores
    Crowd,
    /// The time that groups of up to 128 take to form
    Join,
    /// A tcp:// store under 64 pipelined clients
    Store,
    /// Memory and CPU use when idle, under traffic and afterwards
    Memory,
    /// Methods, references and streams against plain calls, and the memory of references
    References,
}

impl Options {
    pub(crate) fn runs(&self, case: Case) -> bool {
        self.only.is_empty() || self.only.contains(&case)
    }

    /// How many live references are weighed.
    pub(crate) fn references(&self) -> u64 {
        if self.quick { 20_000 } else { 1_000_000 }
    }

    pub(crate) fn entrants(&self) -> impl Iterator<Item = &'static Entrant> {
        LINEUP.iter().filter(|entrant| {
            self.contenders.is_empty() || self.contenders.iter().any(|n| entrant.answers_to(n))
        })
    }

    pub(crate) fn sizes(&self) -> Vec<usize> {
        if !self.sizes.is_empty() {
            return self.sizes.clone();
        }
        let mut sizes = vec![8, 256, 4 << 10, 64 << 10, 256 << 10];
        sizes.extend([1 << 20, 4 << 20, 16 << 20]);
        sizes.extend((!self.quick).then_some(256 << 20));
        sizes
    }

    pub(crate) fn rounds(&self) -> u32 {
        let default = if self.quick { 1 } else { 3 };
        self.rounds.map_or(default, NonZeroU32::get)
    }

    pub(crate) fn turn(&self) -> Duration {
        Duration::from_millis(self.millis.get().into())
    }
}

fn parse_contender(text: &str) -> Result<String, String> {
    let name = text.trim().to_lowercase();
    if LINEUP.iter().any(|entrant| entrant.answers_to(&name)) {
        return Ok(name);
    }
    let names: Vec<_> = LINEUP.iter().map(|entrant| entrant.name).collect();
    Err(format!(
        "use one of these names, or the part before its dash: {}",
        names.join(", ")
    ))
}

fn parse_size(text: &str) -> Result<usize, String> {
    let size: ByteSize = text.trim().parse()?;
    usize::try_from(size.as_u64())
        .ok()
        .filter(|&size| size >= SMALLEST)
        .ok_or_else(|| format!("a payload must hold at least its {SMALLEST}-byte stamp"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(args: &[&str]) -> Result<Options, clap::Error> {
        Options::try_parse_from(["rpc-bench"].iter().chain(args))
    }

    #[test]
    fn sizes_are_read_as_people_type_them() {
        let options = parse(&["--sizes", "8, 4kib,1 MiB "]).unwrap();
        assert_eq!(options.sizes(), [8, 4096, 1 << 20]);
    }

    #[test]
    fn contenders_are_chosen_by_family_or_full_name() {
        let options = parse(&["--contenders", "Tarpc, shm-main"]).unwrap();
        let names: Vec<_> = options.entrants().map(|entrant| entrant.name).collect();
        assert_eq!(names, ["shm-main", "tarpc-single", "tarpc-multi"]);
    }

    #[test]
    fn bad_values_are_refused_with_advice() {
        let refusal = |args| parse(args).unwrap_err().to_string();
        assert!(refusal(&["--contenders", "sh"]).contains("shm-task"));
        assert!(refusal(&["--sizes", "7"]).contains("8-byte stamp"));
        assert!(refusal(&["--only", "all"]).contains("memory"));
    }
}
