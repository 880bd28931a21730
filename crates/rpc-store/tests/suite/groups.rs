//! The roster's part of the behaviour suite, in real time.

use futures::future::join_all;
use rpc_store::{Roster, RosterError, Store};

use crate::{
    behaviour::Subject,
    fixture::{
        SHORT, assert_formed, assert_mentions, claim, form, group, join, join_together, promptly,
        secret,
    },
};

pub(crate) async fn groups_of_several_sizes_follow_each_other(_: &Subject, store: &dyn Store) {
    let mut runs = Vec::new();
    for size in [3, 3, 1, 16] {
        let run = form(store, &group(size)).await.run;
        assert!(!runs.contains(&run));
        runs.push(run);
    }
}

pub(crate) async fn workers_that_join_one_by_one_each_see_the_whole_group(
    on: &Subject,
    store: &dyn Store,
) {
    let claims = group(4);
    let mut joining = Vec::new();
    for claim in claims.clone() {
        on.blocked(joining.len()).await;
        let store = on.store.clone();
        joining.push(tokio::spawn(async move { join(&*store, claim).await }));
    }
    let joined = promptly(join_all(joining)).await.into_iter();
    assert_formed(&claims, joined.map(Result::unwrap).collect());

    let short = Roster::join(store, &secret(), claim("w0", Some(0), 4), SHORT).await;
    assert_mentions(&short.unwrap_err(), &["1 of 4", "missing: ids 1, 2, 3"]);
}

pub(crate) async fn a_clash_fails_everyone_and_a_retry_succeeds(_: &Subject, store: &dyn Store) {
    let claims = [claim("w0", Some(0), 2), claim("w1", Some(0), 2)];
    for result in join_together(store, &claims).await {
        assert_mentions(&result.unwrap_err(), &["same id", "\"w0\"", "\"w1\""]);
    }
    form(store, &group(2)).await;
}

pub(crate) async fn a_crashed_worker_neither_counts_nor_clashes_with_its_successor(
    on: &Subject,
    store: &dyn Store,
) {
    tokio::select! {
        joined = join(store, claim("w0", None, 2)) => panic!("alone, it got {joined:?}"),
        () = on.blocked(1) => {}
    }
    let lonely = Roster::join(store, &secret(), claim("w1", None, 2), SHORT * 4).await;
    assert!(matches!(lonely, Err(RosterError::TimedOut { .. })));
    form(store, &group(2)).await;
}

pub(crate) async fn a_surplus_worker_is_refused(_: &Subject, store: &dyn Store) {
    let (roster, secret) = (form(store, &group(2)).await, secret());
    tokio::select! {
        error = roster.refuse_latecomers(store, &secret) => panic!("{error}"),
        extra = promptly(join(store, claim("extra", None, 2))) => {
            assert!(matches!(extra, Err(RosterError::GroupFull { .. })));
        }
    }
}

pub(crate) async fn junk_in_every_record_does_not_stop_the_next_group(
    _: &Subject,
    store: &dyn Store,
) {
    form(store, &group(2)).await;
    for key in store.list_keys().await.unwrap() {
        store.set(&key, b"junk").await.unwrap();
    }
    form(store, &group(2)).await;
}
