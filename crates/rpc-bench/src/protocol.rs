//! What the benchmark and its workers tell each other.
//!
//! A worker gets its [`Seat`] as an argument. Then the two exchange lines of JSON over the worker's
//! standard streams, in a fixed order:
//!
//! 1. Every worker sends the port that it listens on, and receives those of all workers.
//! 2. A worker with a [`Job`] warms up, sends `null`, and starts when it receives `null`.
//! 3. It sends `null` when it has finished, and its [`Outcome`] when it receives `null` again, so
//!    that summing up does not count as work.
//! 4. A worker with no job answers each `null` with how many values it keeps for references.
//!
//! A worker exits as soon as its standard input closes, so that none outlives the benchmark.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::lineup::{Driver, Stack};

/// One worker's place in its group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Seat {
    pub(crate) stack: Stack,
    pub(crate) driver: Driver,
    pub(crate) rank: u32,
    pub(crate) workers: u32,
    /// How many cores the group is confined to.
    pub(crate) cores: Option<usize>,
    /// A worker with no job only serves.
    pub(crate) job: Option<Job>,
}

impl Seat {
    /// The ranks that this worker calls, starting with the next one.
    pub(crate) fn callees(&self) -> Vec<u32> {
        let end = if self.job.is_some() { self.workers } else { 0 };
        (1..end).map(|i| (self.rank + i) % self.workers).collect()
    }
}

/// The calls that a worker makes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Job {
    Serial(Serial),
    Pipeline(Pipeline),
    /// Echoes of ever-changing sizes, some of whose replies are kept for a while.
    Churn,
    /// Each [`Operation`] in turn, for this long in all.
    References(Duration),
    /// Makes this many references, and keeps them.
    Hoard(u64),
}

/// What the case of references times.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Operation {
    Call,
    SharedMethod,
    ExclusiveMethod,
    CreateFetchDrop,
    /// Calls that each bring a large tensor.
    Pipelined {
        depth: usize,
    },
    /// A stream of such tensors.
    Stream,
}

impl Operation {
    pub(crate) const ALL: [Self; 8] = [
        Self::Call,
        Self::SharedMethod,
        Self::ExclusiveMethod,
        Self::CreateFetchDrop,
        Self::Pipelined { depth: 2 },
        Self::Pipelined { depth: 4 },
        Self::Pipelined { depth: 16 },
        Self::Stream,
    ];
}

/// One timed call at a time, to each of the other workers in turn.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Serial {
    pub(crate) size: usize,
    /// The idle time before each call.
    pub(crate) pause: Option<Duration>,
    pub(crate) span: Duration,
}

/// Tiny calls, `depth` of them in flight.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Pipeline {
    pub(crate) depth: usize,
    pub(crate) style: Style,
    pub(crate) span: Duration,
}

/// How many calls are kept in flight.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Style {
    /// A queue of replies, awaited in order. It needs calls that are sent before they are polled.
    Queue,
    /// Calling loops, polled together by one task.
    Futures,
    /// Calling loops, a task for each.
    Tasks,
}

/// What came of a job. Each job fills in what it measures.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub(crate) calls: u64,
    /// A sample of the calls' times, in nanoseconds.
    pub(crate) times: Vec<u64>,
    /// The most bytes that were in flight or kept at once.
    pub(crate) most_held: u64,
    /// The mean time of an operation in each of its turns.
    pub(crate) slices: Vec<(Operation, Duration)>,
}
