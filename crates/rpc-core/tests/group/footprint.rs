//! Invariant 12 and the memory limits: an agent takes what its traffic needs, and gives it back.

use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use futures::{StreamExt, stream};
use rpc_core::{Tensor, Transport, function};
use rpc_testkit::{
    Group, KIB, MIB, Usage, Worker, between_processes, pair, pattern, settled, until, until_within,
};
use tokio::time::sleep;

use crate::functions::{assert_answers, bounce, exchange};
use rpc_testkit::scale;

between_processes!(
    an_idle_pair_stays_under_a_hundredth_of_a_core_and_32_mib_each,
    threads_and_descriptors_grow_only_with_the_peers_talked_to,
    memory_follows_ever_changing_sizes_and_falls_back_when_idle,
    no_timer_keeps_a_finished_call,
    calls_that_pour_into_a_slow_handler_take_bounded_memory,
);

fn both_sides(group: &Group) -> [(&'static str, Usage); 2] {
    [
        ("driver", Usage::own()),
        ("server", group.process("server").usage()),
    ]
}

async fn an_idle_pair_stays_under_a_hundredth_of_a_core_and_32_mib_each(transport: Transport) {
    let group = pair(transport).await;
    for seed in 0..200 {
        exchange(&group, "server", 20 * KIB, seed).await;
    }
    let (start, sides) = (Instant::now(), both_sides(&group));
    let before = sides.each_ref().map(|(_, usage)| usage.cpu_time());
    sleep(Duration::from_secs(4)).await;
    for ((name, usage), before) in sides.iter().zip(before) {
        let (used, resident) = (usage.cpu_time() - before, usage.resident_data());
        assert!(used < start.elapsed() / 100, "{name} used {used:?}");
        // The other half is for the code of a release build. The benchmark weighs both.
        assert!(resident < 16 * MIB, "{name} holds {resident} bytes");
    }
    assert_answers(&group, "server").await;
}

async fn threads_and_descriptors_grow_only_with_the_peers_talked_to(transport: Transport) {
    let peers: Vec<_> = (0..12).map(|n| format!("peer{n}")).collect();
    let server = || Worker::named("server").set("TENSOR_RPC_HANDLER_THREADS", 2);
    let small = Group::on(transport).worker(server()).linked().await;
    let large = Group::on(transport)
        .worker(server())
        .workers(&peers)
        .start()
        .await;
    assert!(peers.iter().all(|peer| large.link(peer).is_none()));
    let counts = |group: &Group| {
        let usage = group.process("server").usage();
        (usage.threads(), usage.descriptors())
    };
    assert_answers(&small, "server").await;
    assert_answers(&large, "server").await;
    let (alone, among_many) = settled(|| (counts(&small), counts(&large))).await;
    assert!(
        among_many.0 <= alone.0 + 2,
        "threads: {alone:?}, {among_many:?}"
    );
    assert!(
        among_many.1 <= alone.1 + 2,
        "descriptors: {alone:?}, {among_many:?}"
    );

    for peer in peers.iter().cycle().take(20 * peers.len()) {
        let call = bounce(peer.clone(), 2, pattern::tensor(KIB, 0));
        large.call("server", call).await.unwrap();
    }
    until("at most one thread and four descriptors a peer", || {
        let (threads, descriptors) = counts(&large);
        threads <= alone.0 + peers.len() && descriptors <= alone.1 + 4 * peers.len()
    })
    .await;
}

/// A part of one tensor that lasts, so that the test itself allocates nothing.
fn slice(len: usize) -> Tensor {
    static SOURCE: LazyLock<Tensor> = LazyLock::new(|| pattern::tensor(16 * MIB, 0));
    SOURCE.narrow(0, 0, len).unwrap()
}

#[function]
async fn trade(_load: Tensor, len: usize) -> Tensor {
    slice(len)
}

/// The resident memory of both sides before any heavy traffic.
struct Baseline(Vec<(&'static str, Usage, usize)>);

impl Baseline {
    async fn of(group: &Group) -> Self {
        group.call("server", trade(slice(1), 1)).await.unwrap();
        let measure = |(name, usage): (_, Usage)| {
            let resident = usage.resident();
            (name, usage, resident)
        };
        Self(both_sides(group).map(measure).into())
    }

    /// Panics if either side ever grew by more than twice `in_flight`, plus 64 MiB.
    fn assert_peak_follows(&self, in_flight: usize) {
        for (name, usage, before) in &self.0 {
            let growth = usage.peak_resident().saturating_sub(*before) / MIB;
            assert!(
                growth <= 2 * in_flight / MIB + 64,
                "{name} grew by {growth} MiB"
            );
        }
    }

    fn is_restored(&self) -> bool {
        self.0
            .iter()
            .all(|(_, usage, before)| usage.resident() < before + 12 * MIB)
    }
}

async fn memory_follows_ever_changing_sizes_and_falls_back_when_idle(transport: Transport) {
    let group = pair(transport).await;
    let baseline = Baseline::of(&group).await;
    // No size comes twice, and they range over ten powers of two.
    let len = |n: usize| (16 * MIB - n * 2_654_435_761 % (8 * MIB)) >> (n * 7 % 10);
    let calls = (0..600).map(|n| group.call("server", trade(slice(len(n)), len(n + 1003))));
    let mut replies = stream::iter(calls).buffered(2).zip(stream::iter(1003..));
    while let Some((reply, n)) = replies.next().await {
        assert!(pattern::matches(&reply.unwrap(), len(n), 0));
    }
    baseline.assert_peak_follows(2 * (16 + 16) * MIB);
    until_within(Duration::from_secs(30), "memory to fall back", || {
        baseline.is_restored()
    })
    .await;
    exchange(&group, "server", 8 * MIB, 0).await;
}

async fn no_timer_keeps_a_finished_call(transport: Transport) {
    const LEN: usize = 10_000_000;
    let group = pair(transport).await;
    let baseline = Baseline::of(&group).await;
    for _ in 0..scale(500, 10_000) {
        let call = trade(slice(1), LEN).timeout(Duration::from_secs(3600));
        let reply = group.call("server", call).await.unwrap();
        // Reading it all also makes shared pages count as resident.
        assert!(pattern::matches(&reply, LEN, 0));
    }
    baseline.assert_peak_follows(LEN);
}

#[function]
fn digest_slowly(x: Tensor) -> bool {
    thread::sleep(Duration::from_millis(2));
    pattern::matches(&x, MIB, 0)
}

async fn calls_that_pour_into_a_slow_handler_take_bounded_memory(transport: Transport) {
    let group = Group::on(transport)
        .driver(|driver| driver.call_window(16 * MIB).call_queue(16 * MIB))
        .worker(Worker::named("server").set("TENSOR_RPC_HANDLER_THREADS", 1))
        .linked()
        .await;
    let baseline = Baseline::of(&group).await;
    let mut replies = Vec::new();
    for _ in 0..500 {
        group.ready("server").await.unwrap();
        replies.push(group.call("server", digest_slowly(pattern::tensor(MIB, 0))));
    }
    assert_eq!(try_join_all(replies).await.unwrap(), [true; 500]);
    baseline.assert_peak_follows(17 * MIB);
}
