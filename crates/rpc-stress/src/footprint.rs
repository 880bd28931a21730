//! What a worker takes from the system, and whether it has given it all back.

use std::fmt;
use std::time::{Duration, Instant};

use rpc_testkit::{KIB, MIB, settled};
use tokio::time::sleep;

use crate::member::Member;
use crate::verdict::wrong;

/// Spare pages go back within 15 idle seconds, and spare threads within 10.
const PATIENCE: Duration = Duration::from_secs(40);
/// For tables that have grown, and the messages that each thread keeps for reuse.
const HEAP_SLACK: usize = 3 * MIB;
/// Every member of an elastic group remembers each worker that has ever joined.
const HEAP_PER_JOIN: usize = 3 * KIB;
/// For free pages that the allocator keeps, the stacks of ended threads, and the rings of a link.
const RESIDENT_SLACK: usize = 16 * MIB;
/// A handler thread and the one that drops values stay once they have been needed.
const THREAD_SLACK: usize = 2;

#[derive(Clone, Copy)]
pub(crate) struct Footprint {
    pub(crate) heap: usize,
    pub(crate) resident: usize,
    pub(crate) descriptors: usize,
    threads: usize,
}

impl Footprint {
    pub(crate) async fn of(member: &Member) -> Self {
        let (heap, usage) = (member.ask("heap").await, member.process.usage());
        Self {
            heap: heap.unwrap_or_else(|| panic!("{} was declared dead", member.name)),
            resident: usage.resident_data(),
            descriptors: usage.descriptors(),
            threads: usage.threads(),
        }
    }

    /// Makes one of many, figure by figure.
    pub(crate) fn combine(all: &[Self], reduce: impl Fn(&mut [usize]) -> usize) -> Self {
        let figure = |of: fn(&Self) -> usize| reduce(&mut all.iter().map(of).collect::<Vec<_>>());
        Self {
            heap: figure(|it| it.heap),
            resident: figure(|it| it.resident),
            descriptors: figure(|it| it.descriptors),
            threads: figure(|it| it.threads),
        }
    }

    /// That of a worker which has just joined, once the link to its neighbour is open.
    pub(crate) async fn at_first(member: &Member) -> Self {
        settled(|| member.process.usage().descriptors()).await;
        Self::of(member).await
    }

    /// Waits for the worker to be back at this footprint, after so many workers have joined and gone.
    pub(crate) async fn await_return(self, member: &Member, joins: u32) {
        let (name, began) = (member.name, Instant::now());
        let remembered = joins as usize * HEAP_PER_JOIN;
        loop {
            let now = Self::of(member).await;
            let is_back = now.heap <= self.heap + HEAP_SLACK + remembered
                && now.resident <= self.resident + RESIDENT_SLACK + remembered
                && now.descriptors <= self.descriptors
                && now.threads <= self.threads + THREAD_SLACK;
            if is_back {
                return println!("{name} at first: {self}\n{name} at last:  {now}");
            } else if began.elapsed() > PATIENCE {
                return wrong(format_args!("{name} had {self}, and is left with {now}"));
            }
            sleep(Duration::from_millis(100)).await;
        }
    }
}

impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [heap, resident] = [self.heap, self.resident].map(|it| it as f64 / MIB as f64);
        let (descriptors, threads) = (self.descriptors, self.threads);
        write!(
            f,
            "{heap:.2} MiB of heap, {resident:.1} MiB resident, {descriptors} descriptors, {threads} threads"
        )
    }
}
