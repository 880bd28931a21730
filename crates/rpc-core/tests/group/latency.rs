//! No size of payload is much slower than the one below it, as when a write waits for an ACK.

use std::collections::BTreeSet;
use std::iter;
use std::time::{Duration, Instant};

use rpc_core::{Agent, Transport};
use rpc_testkit::{KIB, MIB, as_between_hosts, between_processes, pair, pattern};

use crate::functions::echo;
use crate::scale::scale;

between_processes!(no_size_falls_off_a_cliff);
as_between_hosts!(no_size_falls_off_a_cliff);

/// A delayed ACK takes 40 ms.
const SLACK: Duration = Duration::from_millis(5);

/// Every size at first, then steps of an eighth, and both sides of each power of two.
fn sizes() -> BTreeSet<usize> {
    let steps = iter::successors(Some(64), |len| Some(len + len / 8));
    let edges = (6..=21).flat_map(|power| (1 << power) - 1..=(1 << power) + 1);
    (1..scale(64, 70 * KIB))
        .chain(steps.take_while(|&len| len < 2 * MIB))
        .chain(edges)
        .collect()
}

/// The slowest of the first three round trips in a row that keep to `limit`. Load on the machine
/// only delays those, where a cliff never allows them.
async fn steady_time(agent: &Agent, len: usize, limit: Duration) -> Duration {
    let (x, began, mut run) = (pattern::tensor(len, 0), Instant::now(), Vec::new());
    while run.len() < 3 {
        let start = Instant::now();
        agent.call("server", echo(x.clone())).await.unwrap();
        let time = start.elapsed();
        run.push(time);
        if time > limit {
            let is_early = began.elapsed() < Duration::from_secs(20);
            assert!(is_early, "{len} bytes take {time:?}, and not {limit:?}");
            run.clear();
        }
    }
    run.into_iter().max().unwrap()
}

/// <https://github.com/grpc/grpc-rust/issues/1153>
async fn no_size_falls_off_a_cliff(transport: Transport) {
    let (group, mut times) = (pair(transport).await, vec![Duration::ZERO]);
    for len in sizes() {
        // Of several, so that one lucky size does not set the limit.
        let usual = *times.iter().rev().take(4).max().unwrap();
        times.push(steady_time(&group, len, 2 * usual + SLACK).await);
    }
}
