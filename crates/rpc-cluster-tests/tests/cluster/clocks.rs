//! Workers whose clocks disagree.

use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use rpc_core::{CallContext, CallErrorKind, Transport, function};
use rpc_testkit::{Group, Worker, event, fails, scenario, until};

use crate::programs::output_of;

const DAY: u64 = 86_400;

/// Starts a program whose wall clock is off by `days`, and whose host seems to have been up a year longer.
pub(crate) async fn with_clocks_off_by(days: i64) -> Vec<String> {
    // `faketime` itself would stay as the program's parent, and hide it from signals.
    let mut query = Command::new("faketime");
    query.args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"]);
    let library = output_of(query, "faketime").await;
    let line = format!(
        "unshare --time --monotonic={} env LD_PRELOAD={} FAKETIME={days:+}d \
         FAKETIME_DONT_FAKE_MONOTONIC=1 FAKETIME_FORCE_MONOTONIC_FIX=0",
        365 * DAY,
        library.trim()
    );
    line.split(' ').map(str::to_owned).collect()
}

#[function]
fn seconds_since_1970() -> Result<u64> {
    Ok(SystemTime::UNIX_EPOCH.elapsed()?.as_secs())
}

/// The time left once the call has passed through each of `route`, last first.
#[function]
async fn time_left(cx: CallContext, mut route: Vec<String>) -> Result<Duration> {
    match route.pop() {
        Some(next) => Ok(cx.call(&next, time_left(route)).await?),
        None => Ok(cx.deadline().context("no deadline")? - Instant::now()),
    }
}

#[function]
async fn time_out_on(cx: CallContext, to: String) {
    let start = Instant::now();
    let call = wait_until_cancelled().timeout(Duration::from_millis(500));
    fails!(cx.call(&to, call).await, CallErrorKind::TimedOut);
    assert!((400..20_000).contains(&start.elapsed().as_millis()));
}

#[function]
fn wait_until_cancelled(cx: CallContext) {
    event::record("started");
    rpc_testkit::until_blocking("the deadline", || cx.is_cancelled());
    event::record("cancelled");
}

/// <https://github.com/google/tarpc/issues/366>
#[test]
fn deadlines_hold_between_workers_whose_clocks_differ_by_a_year() {
    scenario(async {
        let (mut builder, skews) = (
            Group::on(Transport::Tcp),
            [("ahead", 365), ("behind", -365)],
        );
        for (name, days) in skews {
            builder = builder.worker(Worker::named(name).through(with_clocks_off_by(days).await));
        }
        let group = builder.linked().await;
        let ours = group.call("driver", seconds_since_1970()).await.unwrap();
        for (name, days) in skews {
            let theirs = group.call(name, seconds_since_1970()).await.unwrap();
            assert!(theirs.abs_diff(ours.strict_add_signed(days * DAY as i64)) < DAY);
        }

        for (first, second) in [("ahead", "behind"), ("behind", "ahead")] {
            let (limit, start) = (Duration::from_secs(100), Instant::now());
            let call = time_left(vec!["driver".into(), second.into()]).timeout(limit);
            let left = group.call(first, call).await.unwrap();
            assert!((limit - start.elapsed()..limit).contains(&left), "{left:?}");
            group.call(first, time_out_on(second.into())).await.unwrap();
        }
        until("the handlers to end", || {
            event::count("cancelled") == event::count("started")
        })
        .await;
        group.finish().await;
    });
}
