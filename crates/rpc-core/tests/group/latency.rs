//! No size of payload is much slower than the one below it, as when a write waits for an ACK.

use std::collections::BTreeSet;
use std::iter;
use std::time::{Duration, Instant};

use rpc_core::{Agent, Transport};
use rpc_testkit::{KIB, MIB, as_between_hosts, between_processes, pair, pattern};

use crate::functions::echo;
use rpc_testkit::scale;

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

async fn round_trip(agent: &Agent, len: usize) -> Duration {
    let (call, start) = (echo(pattern::tensor(len, 0)), Instant::now());
    agent.call("server", call).await.unwrap();
    start.elapsed()
}

/// <https://github.com/grpc/grpc-rust/issues/1153>
async fn no_size_falls_off_a_cliff(transport: Transport) {
    let (group, mut below) = (pair(transport).await, 0);
    for len in sizes() {
        // The two sizes take turns, so that load on the machine slows both. A cliff allows no run.
        let (began, mut run) = (Instant::now(), 0);
        while run < 2 {
            let usual = round_trip(&group, below).await;
            let time = round_trip(&group, len).await;
            run = if time < 2 * usual + SLACK { run + 1 } else { 0 };
            assert!(
                run > 0 || began.elapsed() < Duration::from_secs(20),
                "{len} bytes take {time:?}, and {below} take {usual:?}"
            );
        }
        below = len;
    }
}
