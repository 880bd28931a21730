//! Mixed traffic for a long time, with no faults: memory must stay flat.

use std::time::{Duration, Instant};

use fastrand::Rng;
use futures::future::join_all;
use rpc_testkit::KIB;
use tokio::time::sleep;

use crate::audit::RETURNED;
use crate::footprint::Footprint;
use crate::member::{Member, calm};
use crate::site::{OTHERS, Site};
use crate::verdict::{has_failed, wrong};
use crate::witnesses::Witnesses;

const HEARTBEAT_TIMEOUT: &str = "15s";
/// The run is cut into so many periods. The first warms up, and the second is held against the last.
const PERIODS: u32 = 6;
/// What tensors are in flight, and so the spare pages that are kept for them, changes by chance.
const RESIDENT_GROWTH: f64 = 1.15;
/// For each worker.
const HEAP_GROWTH: usize = 128 * KIB;

/// The sum over all workers.
async fn total(members: &[&Member]) -> Footprint {
    let all = join_all(members.iter().map(|member| Footprint::of(member))).await;
    Footprint::combine(&all, |values| values.iter().sum())
}

/// The median of a reading each second.
async fn watch(members: &[&Member], time: Duration) -> Footprint {
    let (began, mut readings) = (Instant::now(), vec![total(members).await]);
    while began.elapsed() < time && !has_failed() {
        sleep(Duration::from_secs(1)).await;
        readings.push(total(members).await);
    }
    Footprint::combine(&readings, |values| {
        *values.select_nth_unstable(values.len() / 2).1
    })
}

pub(super) async fn run(time: Duration, rate: u32) {
    let (site, mut random) = (Site::new().await, Rng::with_seed(0));
    let mut witnesses = Witnesses::join(&site, HEARTBEAT_TIMEOUT).await;
    let mut others = Vec::new();
    for role in OTHERS {
        let member = Member::join(&site, role, HEARTBEAT_TIMEOUT).await;
        others.push(member.expect("a worker joins"));
    }
    witnesses.begin(&mut random, rate).await;
    for member in &mut others {
        assert!(member.begin(random.u64(..), rate).await);
    }

    let members: Vec<_> = witnesses.members.iter().chain(&others).collect();
    let (count, began) = (members.len(), Instant::now());
    println!("{count} workers together, as the median of each period:");
    let mut periods = Vec::new();
    for _ in 0..PERIODS {
        let period = watch(&members, time / PERIODS).await;
        println!("  until {:4} s: {period}", began.elapsed().as_secs());
        periods.push(period);
    }
    let usages = members.iter().map(|member| member.process.usage());
    let cpu_time: Duration = usages.map(|usage| usage.cpu_time()).sum();
    let cores = cpu_time.div_duration_f64(began.elapsed());
    println!("they kept {cores:.2} cores busy");
    let (early, late) = (periods[1], periods[periods.len() - 1]);
    if late.heap > early.heap + count * HEAP_GROWTH
        || late.resident as f64 > early.resident as f64 * RESIDENT_GROWTH
        || late.descriptors > early.descriptors + count
    {
        wrong(format_args!("they grew from {early} to {late}"));
    }

    calm(members.into_iter()).await;
    join_all(others.iter().map(Member::leave)).await;
    drop(others);
    witnesses.finish(&site).await;
    let outcomes = site.close().outcomes;
    outcomes.lacks([RETURNED]).iter().for_each(wrong);
    let is_meant = |outcome: &&str| {
        let meant = [RETURNED, "dropped", "timed_out", "cancelled"];
        meant.iter().any(|start| outcome.starts_with(start))
    };
    for outcome in outcomes.names().filter(|outcome| !is_meant(outcome)) {
        wrong(format_args!("with no fault, a call ended as {outcome}"));
    }
}
