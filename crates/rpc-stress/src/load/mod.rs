//! Heavy loads: three that are compared with a tenth of themselves, and a long one.

mod bytes;
mod calls;
mod cost;
mod soak;
mod workers;

use std::time::Duration;

use clap::{ValueEnum, value_parser};
use rpc_testkit::MIB;
use serde::{Deserialize, Serialize};

use self::cost::Comparison;

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
enum Part {
    /// Workers that all call each other
    Workers,
    /// Calls that are all in their callee at once
    Calls,
    /// One huge tensor
    Bytes,
    /// Mixed traffic for a long time, with memory watched
    Soak,
}

#[derive(clap::Args, Serialize, Deserialize)]
pub(crate) struct Options {
    /// What to run
    #[arg(default_values = ["workers", "calls", "bytes", "soak"])]
    parts: Vec<Part>,
    /// How many workers call each other
    #[arg(long, default_value_t = 128, value_parser = value_parser!(u32).range(20..))]
    workers: u32,
    /// How many calls are in flight
    #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u32).range(10..=400_000))]
    calls: u32,
    /// The tensor's size in MiB. The run needs that much memory once
    #[arg(long, default_value_t = 10_240, value_parser = value_parser!(u32).range(1000..=65_000))]
    mebibytes: u32,
    /// How often each size is measured. The least cost counts
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    repeats: u32,
    /// How long the soak lasts
    #[arg(long, default_value_t = 30, value_parser = value_parser!(u32).range(1..))]
    minutes: u32,
    /// How many errands each of the soak's workers starts in a second
    #[arg(long, default_value_t = 40, value_parser = value_parser!(u32).range(1..=1000))]
    rate: u32,
}

impl Options {
    pub(crate) fn soak_time(&self) -> Duration {
        Duration::from_mins(self.minutes.into())
    }
}

pub(crate) async fn run(options: &Options) {
    let compare = |size: u32, of, per| Comparison {
        size: size as usize,
        of,
        per,
        repeats: options.repeats,
    };
    for part in &options.parts {
        match part {
            Part::Workers => {
                let comparison = compare(options.workers, "workers", "call");
                comparison.run(workers::all_to_all).await;
            }
            Part::Calls => {
                let comparison = compare(options.calls, "calls in flight", "call");
                comparison.run(calls::in_flight).await;
            }
            Part::Bytes => {
                let comparison = compare(options.mebibytes, "MiB in a tensor", "MiB");
                let send = async |link, size| bytes::one_tensor(link, size * MIB).await;
                comparison.run(send).await;
            }
            Part::Soak => soak::run(options.soak_time(), options.rate).await,
        }
    }
}
