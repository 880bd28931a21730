//! The roster's guarantees under seeded delays, crashes and timeouts, in virtual time.

use std::{collections::BTreeSet, time::Duration};

use futures::future::join_all;
use proptest::{collection::vec, option, prelude::*};
use rpc_store::{Claim, MemoryStore, Roster, RosterError};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    basic_store::BasicStore,
    fixture::{Joined, LONG, assert_formed, claim, group, secret, seeded},
};

/// When a worker starts and how long its requests take, in milliseconds.
#[derive(Clone, Debug)]
struct Pace {
    start: u64,
    delays: Vec<u64>,
}

fn pace() -> impl Strategy<Value = Pace> {
    (0..80u64, vec(0..12u64, 1..5)).prop_map(|(start, delays)| Pace { start, delays })
}

/// Claims from so few names, ids and sizes that they often clash.
fn any_claim() -> impl Strategy<Value = Claim> {
    (0..5, option::of(0..3u32), 3..6u32).prop_map(|(n, id, size)| claim(&format!("w{n}"), id, size))
}

async fn run(store: &MemoryStore, claim: &Claim, pace: &Pace, limit: Duration) -> Joined {
    sleep(Duration::from_millis(pace.start)).await;
    let store = BasicStore::new(store, &pace.delays);
    Roster::join(&store, &secret(), claim.clone(), limit).await
}

async fn run_all(store: &MemoryStore, claims: &[Claim], paces: &[Pace]) -> Vec<Joined> {
    let workers = claims.iter().zip(paces);
    join_all(workers.map(|(claim, pace)| run(store, claim, pace, LONG))).await
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn recover(wreck: Vec<(Claim, Pace, u64)>, paces: Vec<Pace>) {
    let store = MemoryStore::new();
    let crashing = wreck.iter().map(|(claim, pace, life)| {
        timeout(Duration::from_millis(*life), run(&store, claim, pace, LONG))
    });
    join_all(crashing).await;
    let (claims, began) = (group(paces.len() as u32), Instant::now());
    assert_formed(&claims, run_all(&store, &claims, &paces).await);
    assert!(began.elapsed() < Duration::from_secs(2));
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn collide(paces: Vec<Pace>, over: u8) {
    let size = paces.len() as u32 + 1;
    let mut claims = group(size);
    claims.pop();
    match over {
        0 => claims[1].name = "w0".into(),
        1 => (claims[0].id, claims[1].id) = (Some(1), Some(1)),
        _ => claims[1].world_size += 1,
    }
    let began = Instant::now();
    for result in run_all(&MemoryStore::new(), &claims, &paces).await {
        match (over, result) {
            (0, Err(RosterError::NameClash { .. }))
            | (1, Err(RosterError::IdClash { .. }))
            | (2, Err(RosterError::SizeClash { .. })) => {}
            (_, other) => panic!("{other:?}"),
        }
    }
    assert!(began.elapsed() < Duration::from_secs(4));
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn agree(workers: Vec<(Claim, Pace, u64)>) {
    let store = MemoryStore::new();
    let joins = workers
        .iter()
        .map(|(claim, pace, limit)| run(&store, claim, pace, Duration::from_millis(*limit)));
    let results = join_all(joins).await;
    let runs: BTreeSet<_> = results.iter().flatten().map(|roster| roster.run).collect();
    for run in runs {
        let (claims, rosters): (Vec<_>, Vec<_>) = (workers.iter().zip(&results))
            .filter_map(|(worker, result)| Some((worker.0.clone(), result.as_ref().ok()?)))
            .filter(|(_, roster)| roster.run == run)
            .map(|(claim, roster)| (claim, Ok(roster.clone())))
            .unzip();
        let names: BTreeSet<_> = claims.iter().map(|claim| &claim.name).collect();
        assert!(claims.iter().all(|c| c.world_size as usize == names.len()));
        assert_formed(&claims, rosters);
    }
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn a_group_forms_after_any_crashed_attempt(
        wreck in vec((any_claim(), pace(), 0..250u64), 0..6),
        paces in vec(pace(), 1..6),
    ) {
        recover(wreck, paces);
    }

    #[test]
    fn a_clash_reaches_every_worker_whenever_it_comes(paces in vec(pace(), 2..7), over in 0..3u8) {
        collide(paces, over);
    }

    #[test]
    fn a_group_has_exactly_the_workers_that_believe_they_joined_it(
        workers in vec((0..12, pace(), 0..300u64), 2..7),
        size in 2..4u32,
    ) {
        let worker = |(n, pace, limit)| (claim(&format!("w{n}"), None, size), pace, limit);
        agree(workers.into_iter().map(worker).collect());
    }
}
