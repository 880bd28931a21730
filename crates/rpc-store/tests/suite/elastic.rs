//! The roster of an elastic group, with workers that come, go and crash in any order.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::join_all;
use proptest::prelude::*;
use rpc_store::{
    Change, Claim, ElasticRoster, MemoryStore, RosterError, Secret, Status, Store, nonce,
};

fn claim(name: &str, id: Option<u32>) -> Claim {
    Claim {
        name: name.to_owned(),
        id,
        world_size: 0,
        incarnation: nonce(),
        contact: vec![7],
    }
}

async fn open(store: &MemoryStore) -> ElasticRoster {
    let secret = Secret::new("a test").unwrap();
    ElasticRoster::open(Arc::new(store.clone()), &secret)
        .await
        .unwrap()
}

async fn history(roster: &mut ElasticRoster) -> Vec<Change> {
    roster.catch_up().await.unwrap();
    std::iter::from_fn(|| roster.next_change()).collect()
}

#[tokio::test]
async fn a_name_is_taken_over_with_its_id_only_once_its_holder_is_gone() {
    let store = MemoryStore::new();
    let mut rosters = join_all([(); 3].map(|()| open(&store))).await;
    rosters[0].arrive(claim("a", None)).await.unwrap();
    rosters[1].arrive(claim("b", None)).await.unwrap();
    assert_eq!(rosters[2].arrive(claim("b", None)).await.unwrap(), 2);
    rosters[2].announce(2, Status::Present).await.unwrap();
    assert!(matches!(
        rosters[2].rivals()[..],
        [(1, RosterError::NameClash { .. })]
    ));

    rosters[0].catch_up().await.unwrap();
    rosters[0]
        .announce(1, Status::Dead("a test".into()))
        .await
        .unwrap();
    rosters[1]
        .announce(0, Status::Dead("revenge".into()))
        .await
        .unwrap();
    rosters[2].catch_up().await.unwrap();
    rosters[2].announce(2, Status::Present).await.unwrap();
    assert!(
        rosters[2]
            .living()
            .eq([(0, &Status::Present), (2, &Status::Present)])
    );
    let history = history(&mut rosters[2]).await;
    assert!(
        matches!(&history[4], Change::Seated(member) if member.id == 1),
        "{history:?}"
    );
}

#[tokio::test]
async fn a_forged_record_is_passed_over() {
    let store = MemoryStore::new();
    open(&store).await.arrive(claim("a", None)).await.unwrap();
    let keys = store.list_keys().await.unwrap();
    let first = keys.iter().find(|key| key.ends_with("log/0")).unwrap();
    let copy = store.get(first).await.unwrap();
    store
        .set(&first.replace("log/0", "log/1"), &copy)
        .await
        .unwrap();
    assert_eq!(
        open(&store).await.arrive(claim("b", None)).await.unwrap(),
        1
    );
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: proptest::test_runner::RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// Each worker acts on a view that may be stale, and some never act again.
    #[test]
    fn all_read_one_history_in_which_no_two_members_share_a_name_or_id(
        steps in prop::collection::vec((0..6u8, 0..100usize, 0..100u32), 0..120),
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let (store, mut workers) = (MemoryStore::new(), Vec::<ElasticRoster>::new());
            for (event, a, n) in steps {
                let (count, status) = (workers.len(), [Status::Present, Status::Leaving, Status::Left]);
                if event < 2 || count == 0 {
                    workers.push(open(&store).await);
                    let claim = claim(&format!("w{}", a % 5), (event == 1).then_some(n % 5));
                    assert_eq!(workers[count].arrive(claim).await.unwrap() as usize, count);
                } else if event == 2 {
                    workers[a % count].announce(n % count as u32, Status::Dead("x".into())).await.unwrap();
                } else if event == 3 || workers[a % count].rivals().is_empty() {
                    let (worker, own) = (&mut workers[a % count], (a % count) as u32);
                    worker.announce(own, Status::Present).await.unwrap();
                    if worker.rivals().is_empty() {
                        worker.announce(own, status[usize::from(event) - 3].clone()).await.unwrap();
                    }
                }
            }
            let expected = history(&mut open(&store).await).await;
            for worker in &mut workers {
                assert_eq!(history(worker).await, expected);
            }
            let (mut seats, mut members) = (Vec::new(), BTreeSet::new());
            for change in expected {
                match change {
                    Change::Seated(member) => seats.push(member),
                    Change::Became(seat, status) if status.is_gone() => drop(members.remove(&seat)),
                    Change::Became(seat, _) => drop(members.insert(seat)),
                }
                let of = || members.iter().map(|&seat| &seats[seat as usize]);
                assert_eq!(of().map(|member| &member.name).collect::<BTreeSet<_>>().len(), members.len());
                assert_eq!(of().map(|member| member.id).collect::<BTreeSet<_>>().len(), members.len());
            }
        });
    }
}
