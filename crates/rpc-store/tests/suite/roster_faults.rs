//! The roster on a store that holds old, foreign or damaged records. In virtual time.

use std::collections::BTreeSet;

use futures::future::join_all;
use rpc_store::{Claim, MemoryStore, Roster, RosterError, Secret, Store};
use tokio::time::{sleep, timeout};

use crate::fixture::{
    LONG, SHORT, assert_formed, assert_mentions, claim, form, group, join, promptly,
};

/// Leaves a worker's records behind, as a crash does.
async fn crash(store: &MemoryStore, claim: Claim) {
    timeout(SHORT, join(store, claim)).await.unwrap_err();
}

async fn assert_waits_alone(store: &MemoryStore, claim: Claim) {
    let name = claim.name.clone();
    let Err(RosterError::TimedOut { attendance, .. }) = join(store, claim).await else {
        panic!("{name} should have timed out");
    };
    let arrived: Vec<_> = attendance.arrived.iter().map(|who| &who.name).collect();
    assert_eq!(arrived, [&name]);
}

async fn snapshot(store: &MemoryStore) -> Vec<(String, Vec<u8>)> {
    let mut records = Vec::new();
    for key in store.list_keys().await.unwrap() {
        records.push((key.clone(), store.get(&key).await.unwrap()));
    }
    records
}

#[tokio::test(start_paused = true)]
async fn groups_follow_each_other_under_the_same_names_with_fresh_nonces() {
    let (store, mut runs) = (MemoryStore::new(), BTreeSet::new());
    for size in [3, 3, 2, 1, 1, 20] {
        assert!(runs.insert(form(&store, &group(size)).await.run));
    }
    let left = store.num_keys().await.unwrap();
    assert!(left <= 2 + 6 * 6, "{left} keys are left");
}

#[tokio::test(start_paused = true)]
async fn a_dead_worker_neither_fills_a_place_nor_counts_as_arrived() {
    for size in [2, 3] {
        let store = MemoryStore::new();
        crash(&store, claim("w0", None, size)).await;
        assert_waits_alone(&store, claim("w1", None, size)).await;
        form(&store, &group(size)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_restarts_does_not_clash_with_its_old_self() {
    let (store, claims) = (MemoryStore::new(), group(3));
    let restarting = async {
        crash(&store, claim("w1", None, 3)).await;
        join_all(claims[1..].iter().map(|claim| join(&store, claim.clone()))).await
    };
    let (patient, mut results) = tokio::join!(join(&store, claims[0].clone()), restarting);
    results.insert(0, patient);
    assert_formed(&claims, results);
}

#[tokio::test(start_paused = true)]
async fn a_store_rolled_back_to_an_earlier_run_yields_none_of_its_members() {
    let store = MemoryStore::new();
    crash(&store, claim("w0", None, 2)).await;
    let earlier = snapshot(&store).await;
    form(&store, &group(2)).await;
    for (key, value) in earlier {
        store.set(&key, &value).await.unwrap();
    }
    assert_waits_alone(&store, claim("w1", None, 2)).await;
}

#[tokio::test(start_paused = true)]
async fn a_record_that_is_altered_or_moved_never_counts() {
    for moved in [false, true] {
        let store = MemoryStore::new();
        let tampering = async {
            sleep(SHORT).await;
            let records = snapshot(&store).await;
            let (key, record) = records.iter().find(|r| r.0.ends_with("/entry/1")).unwrap();
            let mut record = record.clone();
            if !moved {
                *record.last_mut().unwrap() ^= 1;
            }
            let round = key.trim_end_matches("entry/1");
            store.add(&format!("{round}tickets"), 1).await.unwrap();
            store
                .set(&format!("{round}entry/2"), &record)
                .await
                .unwrap();
        };
        let waiting = assert_waits_alone(&store, claim("w0", None, 3));
        tokio::join!(waiting, tampering);
    }
}

#[tokio::test(start_paused = true)]
async fn junk_under_any_key_of_a_round_does_not_stop_its_group() {
    for name in ["size", "name/w1", "tickets", "entry/1", "next"] {
        let (store, claims) = (MemoryStore::new(), group(2));
        let second = async {
            sleep(SHORT).await;
            let keys = store.list_keys().await.unwrap();
            let round = keys.iter().find_map(|k| k.strip_suffix("/size")).unwrap();
            let key = format!("{round}/{name}");
            store.set(&key, &[b'x'; 80]).await.unwrap();
            join(&store, claims[1].clone()).await
        };
        let both = async { tokio::join!(join(&store, claims[0].clone()), second) };
        let (first, second) = promptly(both).await;
        assert_formed(&claims, vec![first, second]);
    }
}

#[tokio::test(start_paused = true)]
async fn workers_with_different_secrets_never_meet_and_are_told_why() {
    let (store, other) = (MemoryStore::new(), Secret::new("another").unwrap());
    let outsider = || Roster::join(&store, &other, claim("w1", None, 2), LONG);
    let (ours, theirs) = tokio::join!(join(&store, claim("w0", None, 2)), outsider());
    for result in [ours, theirs] {
        let words = ["1 of 2", "different secret", "TENSOR_RPC_SECRET"];
        assert_mentions(&result.unwrap_err(), &words);
    }
    let claims = group(2);
    let (theirs, _) = tokio::join!(outsider(), form(&store, &claims));
    assert!(matches!(theirs, Err(RosterError::TimedOut { .. })));
}

#[tokio::test(start_paused = true)]
async fn a_group_forms_after_every_earlier_record_is_overwritten() {
    let store = MemoryStore::new();
    form(&store, &group(2)).await;
    for key in store.list_keys().await.unwrap() {
        store.set(&key, b"junk").await.unwrap();
    }
    form(&store, &group(2)).await;
}
