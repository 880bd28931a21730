//! Many calls in flight between two workers.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rpc_core::{Transport, function};
use rpc_testkit::pair;
use tokio::sync::Semaphore;

use super::cost::Cost;

/// About so many calls are timed, however many are in flight.
const CALLS: usize = 500_000;

/// Returns its `number` only once the whole `crowd` has come, so all of it is in flight together.
#[function]
async fn wait_for_crowd(number: usize, crowd: usize) -> usize {
    static ARRIVALS: AtomicUsize = AtomicUsize::new(0);
    static GATE: Semaphore = Semaphore::const_new(0);
    if (ARRIVALS.fetch_add(1, Relaxed) + 1).is_multiple_of(crowd) {
        GATE.add_permits(crowd);
    }
    GATE.acquire().await.expect("it is never closed").forget();
    number
}

pub(super) async fn in_flight(link: Transport, size: usize) -> Cost {
    let group = pair(link).await;
    let play = async |crowds| {
        for _ in 0..crowds {
            let call = |number| group.call("server", wait_for_crowd(number, size));
            let replies: Vec<_> = (0..size).map(call).collect();
            for (number, reply) in replies.into_iter().enumerate() {
                assert_eq!(reply.await.expect("a reply"), number);
            }
        }
    };
    play(1).await;
    let crowds = CALLS.div_ceil(size);
    let cost = Cost::of(&group, crowds * size, play(crowds)).await;
    group.finish().await;
    cost
}
