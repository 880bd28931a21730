//! Invariant 7: a received tensor may be kept for ever, and keeping it stalls nobody.

use std::sync::Mutex;

use futures::future::join_all;
use rpc_core::{Tensor, Transport, function};
use rpc_testkit::{
    Group, KIB, MIB, Usage, Worker, as_between_hosts, between_processes, on_every_link, pair,
    pattern, scenario,
};

use crate::functions::{echo, exchange};

on_every_link!(kept_tensors_are_untouched_by_later_traffic);
between_processes!(
    a_tensor_outlives_its_sender_its_link_and_the_agent,
    a_forwarded_tensor_outlives_its_first_sender,
);
as_between_hosts!(
    kept_tensors_are_untouched_by_later_traffic,
    a_tensor_outlives_its_sender_its_link_and_the_agent,
    a_forwarded_tensor_outlives_its_first_sender
);

const LENS: [usize; 5] = [16, 2 * KIB, 20 * KIB, MIB, 9 * MIB];

/// Receives one tensor of each length, which holds the pattern 1.
async fn receive(group: &Group) -> Vec<Tensor> {
    join_all(LENS.map(|len| exchange(group, "server", len, 0))).await
}

fn assert_intact(kept: &[Tensor]) {
    assert_eq!(kept.len(), LENS.len());
    for (x, len) in kept.iter().zip(LENS) {
        assert!(pattern::matches(x, len, 1), "{len}");
    }
}

/// Sends enough other bytes to reuse any buffer that was given back.
async fn churn(group: &Group, to: &str) {
    for seed in 10..20 {
        join_all(LENS.map(|len| exchange(group, to, len, seed))).await;
    }
}

/// Adds `xs` to what this worker keeps, and answers with what it kept before.
#[function]
fn hoard(xs: Vec<Tensor>, show: bool) -> Vec<Tensor> {
    static KEPT: Mutex<Vec<Tensor>> = Mutex::new(Vec::new());
    let mut kept = KEPT.lock().unwrap();
    let before = if show { kept.clone() } else { Vec::new() };
    kept.extend(xs);
    before
}

async fn hoarded(group: &Group, by: &str) -> Vec<Tensor> {
    group.call(by, hoard(Vec::new(), true)).await.unwrap()
}

async fn kept_tensors_are_untouched_by_later_traffic(transport: Transport) {
    let group = pair(transport).await;
    let ours = receive(&group).await;
    let theirs = receive(&group).await;
    group.call("server", hoard(theirs, false)).await.unwrap();
    churn(&group, "server").await;
    assert_intact(&ours);
    assert_intact(&hoarded(&group, "server").await);
    group.finish().await;
    assert_intact(&ours);
}

async fn a_tensor_outlives_its_sender_its_link_and_the_agent(transport: Transport) {
    let group = pair(transport).await;
    let kept = receive(&group).await;
    group.process("server").kill();
    group.shutdown_now().await;
    drop(group);

    let next = pair(transport).await;
    churn(&next, "server").await;
    assert_intact(&kept);
    let resent = join_all(kept.into_iter().map(|x| next.call("server", echo(x)))).await;
    assert_intact(&resent.into_iter().map(Result::unwrap).collect::<Vec<_>>());
}

async fn a_forwarded_tensor_outlives_its_first_sender(transport: Transport) {
    let group = Group::on(transport)
        .workers(["server", "keeper"])
        .linked()
        .await;
    let received = receive(&group).await;
    group.call("keeper", hoard(received, false)).await.unwrap();
    churn(&group, "server").await;
    group.process("server").kill();
    churn(&group, "keeper").await;
    assert_intact(&hoarded(&group, "keeper").await);
}

#[test]
fn keeping_more_than_the_shared_memory_holds_stalls_nobody() {
    scenario(async {
        let group = Group::on(Transport::SharedMemory)
            .driver(|driver| driver.shared_memory_size(8 * MIB).call_window(4 * MIB))
            .worker(Worker::named("server").set("TENSOR_RPC_SHARED_MEMORY_SIZE", "8MiB"))
            .linked()
            .await;
        let mut ours = Vec::new();
        for seed in 0..40 {
            ours.push(exchange(&group, "server", MIB, seed).await);
            let x = pattern::tensor(MIB, seed + 1);
            group.call("server", hoard(vec![x], false)).await.unwrap();
        }
        exchange(&group, "server", 20 * MIB, 0).await;

        let is_shared = |x: &&Tensor| Usage::is_shared_memory(x.as_bytes().unwrap());
        let shared = ours.iter().filter(is_shared).count();
        assert!(
            (1..=16).contains(&shared),
            "{shared} MiB are kept in shared memory"
        );
        assert!(hoarded(&group, "server").await == ours);
        for (x, seed) in ours.iter().zip(1..) {
            assert!(pattern::matches(x, MIB, seed));
        }
    });
}
