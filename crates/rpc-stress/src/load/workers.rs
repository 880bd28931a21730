//! Many workers that all call each other.

use futures::future::try_join_all;
use rpc_core::{CallContext, Tensor, Transport, function};
use rpc_testkit::{Group, pattern};

use super::cost::Cost;

/// About so many calls are timed, whatever the size of the group.
const CALLS: usize = 300_000;
const LEN: usize = 64;

#[function]
async fn echo(x: Tensor) -> Tensor {
    x
}

/// In each round, calls all the other `workers` at once, and checks their replies.
#[function]
async fn call_the_others(cx: CallContext, mut workers: Vec<String>, rounds: usize) {
    workers.retain(|worker| worker != cx.info().name());
    for round in 0..rounds {
        let mut replies = Vec::with_capacity(workers.len());
        for (seed, to) in (round..).zip(&workers) {
            replies.push((seed, cx.call(to, echo(pattern::tensor(LEN, seed)))));
        }
        for (seed, reply) in replies {
            assert!(pattern::matches(&reply.await.expect("an echo"), LEN, seed));
        }
    }
}

pub(super) async fn all_to_all(link: Transport, size: usize) -> Cost {
    let names: Vec<_> = (0..size).map(|index| format!("worker{index}")).collect();
    let group = Group::on(link).workers(&names).linked().await;
    let play = async |rounds| {
        let order = |name| group.call(name, call_the_others(names.clone(), rounds).no_timeout());
        let played = try_join_all(names.iter().map(order)).await;
        played.expect("every worker calls every other");
    };
    // This opens the links.
    play(2).await;
    let pairs = size * (size - 1);
    let rounds = CALLS.div_ceil(pairs);
    let cost = Cost::of(&group, rounds * pairs, play(rounds)).await;
    group.finish().await;
    cost
}
