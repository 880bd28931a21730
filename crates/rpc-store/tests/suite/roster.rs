//! Forming a group, and the errors when its workers disagree or are missing. In virtual time.

use std::time::Duration;

use futures::future::join_all;
use rpc_store::{MAX_CONTACT_BYTES, MemoryStore, Roster, RosterError, check_name};
use tokio::time::sleep;

use crate::{
    basic_store::BasicStore,
    fixture::{
        SHORT, assert_formed, assert_mentions, claim, form, group, join, join_together, promptly,
        secret,
    },
};

#[test]
fn names_follow_the_rule() {
    for good in ["a", "Trainer_0:gpu-1", &"n".repeat(127)] {
        check_name(good).unwrap();
    }
    for bad in ["", "a b", "a/b", "é", "a\n", &"n".repeat(128)] {
        assert_mentions(&check_name(bad).unwrap_err(), &[&format!("{bad:?}")]);
    }
}

#[tokio::test]
async fn a_bad_claim_fails_before_any_request() {
    let store = BasicStore::new(&MemoryStore::new(), &[]);
    let mut bulky = claim("a", None, 1);
    bulky.contact = vec![0; MAX_CONTACT_BYTES + 1];
    for (claim, cause) in [
        (claim("a b", None, 1), "not a worker name"),
        (claim("a", Some(2), 2), "id 2 in a group of 2"),
        (claim("a", None, 0), "0 workers"),
        (claim("a", None, u32::MAX), "WORLD_SIZE"),
        (bulky, "bytes of addresses"),
    ] {
        assert_mentions(&join(&store, claim).await.unwrap_err(), &[cause]);
    }
    assert_eq!(store.requests(), 0);
}

#[tokio::test(start_paused = true)]
async fn given_ids_are_kept_and_the_rest_go_by_name() {
    let wishes = [("d", None), ("c", Some(0)), ("b", None), ("a", Some(2))];
    let claims = wishes.map(|(name, id)| claim(name, id, 4));
    let roster = form(&MemoryStore::new(), &claims).await;
    let names: Vec<_> = roster.members.iter().map(|member| &*member.name).collect();
    assert_eq!(names, ["c", "b", "a", "d"]);
}

#[tokio::test(start_paused = true)]
async fn requests_grow_linearly_with_the_group() {
    for size in [1, 8, 64, 128] {
        let store = BasicStore::new(&MemoryStore::new(), &[1, 3, 2]);
        form(&store, &group(size)).await;
        let each = store.requests() / size as usize;
        assert!(each <= 24, "{each} requests each for {size} workers");
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiting_worker_does_not_poll() {
    let (store, claims) = (BasicStore::new(&MemoryStore::new(), &[]), group(2));
    let second = async {
        sleep(SHORT).await;
        let before = store.requests();
        sleep(Duration::from_secs(50)).await;
        assert_eq!(store.requests(), before);
        join(&store, claims[1].clone()).await
    };
    let results = tokio::join!(join(&store, claims[0].clone()), second);
    assert_formed(&claims, vec![results.0, results.1]);
}

#[tokio::test(start_paused = true)]
async fn a_clash_fails_everyone_before_the_group_is_full_and_names_both() {
    for (rival, words) in [
        (claim("a", Some(2), 9), ["the name \"a\"", "id 0", "id 2"]),
        (claim("b", Some(0), 9), ["same id", "\"a\"", "\"b\""]),
        (claim("b", Some(2), 8), ["\"b\"", "says 8", "says 9"]),
    ] {
        let claims = [claim("a", Some(0), 9), claim("bystander", None, 9), rival];
        for result in join_together(&MemoryStore::new(), &claims).await {
            assert_mentions(&result.unwrap_err(), &words);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_comes_after_the_clash_hears_of_it_and_a_retry_succeeds() {
    let (store, claims) = (MemoryStore::new(), group(4));
    join_together(&store, &[claims[0].clone(), claims[0].clone()]).await;
    for straggler in &claims[2..] {
        let joined = promptly(join(&store, straggler.clone())).await;
        assert!(matches!(joined, Err(RosterError::NameClash { .. })));
    }
    form_slowly(&store, [1, 3, 2, 0]).await;
}

#[tokio::test(start_paused = true)]
async fn a_new_name_waits_once_the_failed_group_is_trying_again() {
    let (store, claims) = (MemoryStore::new(), group(4));
    join_together(&store, &[claims[0].clone(), claims[0].clone()]).await;
    form_slowly(&store, [0, 1, 2, 3]).await;
}

#[tokio::test(start_paused = true)]
async fn ranks_that_all_took_one_name_all_hear_of_it() {
    let store = MemoryStore::new();
    let ranks = (0..5).map(async |rank| {
        sleep(SHORT * rank).await;
        join(&store, claim("worker", Some(rank), 5)).await
    });
    for joined in promptly(join_all(ranks)).await {
        assert!(matches!(joined, Err(RosterError::NameClash { .. })));
    }
}

/// Forms a group whose workers start ten seconds apart, in the given order.
async fn form_slowly(store: &MemoryStore, order: [usize; 4]) {
    let claims = order.map(|at| group(4).remove(at));
    let joins = claims.iter().zip(0..).map(async |(claim, turn)| {
        sleep(Duration::from_secs(10 * turn)).await;
        join(store, claim.clone()).await
    });
    assert_formed(&claims, join_all(joins).await);
}

#[tokio::test(start_paused = true)]
async fn a_timeout_says_who_arrived_and_who_is_missing() {
    let store = MemoryStore::new();
    let claims = [claim("a", Some(0), 4), claim("c", Some(2), 4)];
    for result in join_all(claims.map(|claim| join(&store, claim))).await {
        let words = ["60s", "2 of 4", "\"a\"", "\"c\"", "missing: ids 1, 3"];
        assert_mentions(&result.unwrap_err(), &words);
    }
}

#[tokio::test(start_paused = true)]
async fn on_a_lasting_store_a_member_can_refuse_surplus_workers() {
    let (store, secret) = (MemoryStore::new(), secret());
    let roster: Roster = form(&store, &group(2)).await;
    let surplus = [claim("w0", None, 2), claim("extra", None, 2)];
    let knocking = async {
        let namesake = join(&store, surplus[0].clone()).await;
        assert!(matches!(namesake, Err(RosterError::NameClash { .. })));
        let extra = join(&store, surplus[1].clone()).await;
        assert!(matches!(extra, Err(RosterError::GroupFull { .. })));
    };
    tokio::select! {
        error = roster.refuse_latecomers(&store, &secret) => panic!("{error}"),
        () = promptly(knocking) => {}
    }
    let unanswered = join(&store, surplus[0].clone()).await.unwrap_err();
    assert_mentions(&unanswered, &["previous group", "the name \"w0\""]);
    form(&store, &group(2)).await;
}
