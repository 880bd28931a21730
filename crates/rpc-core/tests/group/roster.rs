//! Invariant 9: names are valid and unique, and a clash fails promptly for everyone.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::join_all;
use rpc_core::{CallContext, WorkerInfo, function};
use rpc_testkit::{Group, Ids, Process, Worker, reserve_port, scenario, within};

use crate::functions::assert_answers;

#[test]
fn a_clash_of_name_id_or_size_fails_every_worker_and_names_both_claimants() {
    type Claim = (&'static str, u32, u32);
    let cases: [(&[Claim], &str, &[&str]); 4] = [
        (
            &[("host", 0, 2), ("rival", 0, 2)],
            "IdClash",
            &["host", "rival"],
        ),
        (
            &[("host", 0, 3), ("twin", 1, 3), ("twin", 2, 3)],
            "NameClash",
            &["twin", "1", "2"],
        ),
        (
            &[("host", 0, 3), ("left", 1, 3), ("right", 1, 3)],
            "IdClash",
            &["left", "right"],
        ),
        (
            &[("host", 0, 2), ("guest", 1, 3)],
            "SizeClash",
            &["host", "guest", "2", "3"],
        ),
    ];
    scenario(async {
        for (claims, variant, words) in cases {
            let master = reserve_port();
            let spawn = |&(name, rank, size): &Claim| {
                Worker::named(name).ranked(rank, size, master).spawn()
            };
            let workers: Vec<_> = claims.iter().map(spawn).collect();
            // The join timeout is 300 s.
            let outcomes = join_all(workers.iter().map(Process::joined));
            for outcome in within(Duration::from_secs(20), variant, outcomes).await {
                outcome.unwrap_err().assert_names(variant, words);
            }
        }
    });
}

#[test]
fn only_names_of_the_allowed_form_join() {
    scenario(async {
        let join = async |name: &str| {
            Worker::named(name)
                .ranked(0, 1, reserve_port())
                .spawn()
                .joined()
                .await
        };
        for name in ["", "two words", "a/b", "a.b", "größe", &"x".repeat(128)] {
            join(name)
                .await
                .expect_err(name)
                .assert_names("InvalidName", &[]);
        }
        for name in ["7", "Trainer_0:gpu-1", &"x".repeat(127)] {
            join(name).await.expect(name);
        }
    });
}

#[test]
fn a_join_that_lacks_a_worker_times_out() {
    scenario(async {
        let host = Worker::named("host").ranked(0, 2, reserve_port());
        let failure = host
            .set("TENSOR_RPC_JOIN_TIMEOUT", "1s")
            .spawn()
            .joined()
            .await;
        failure.unwrap_err().assert_names("TimedOut", &[]);
    });
}

#[function]
async fn own_info(cx: CallContext) -> WorkerInfo {
    cx.info().clone()
}

#[test]
fn assigned_ids_are_dense_and_the_same_for_everyone() {
    scenario(async {
        let group = Group::builder()
            .ids(Ids::Assigned)
            .workers(["a", "b", "c"])
            .start()
            .await;
        let workers = group.workers();
        let ids: BTreeSet<_> = workers.iter().map(|worker| worker.id().0).collect();
        assert_eq!(ids, (0..4).collect());
        for worker in workers {
            let own = group.call(worker.id(), own_info()).await.unwrap();
            assert_eq!((own.name(), own.id()), (worker.name(), worker.id()));
        }
        group.finish().await;
    });
}

#[test]
fn sixty_four_workers_with_one_handler_thread_start_at_once_and_all_join() {
    scenario(async {
        let names: Vec<_> = (0..64).map(|n| format!("worker{n}")).collect();
        let worker = |name: &String| Worker::named(name).set("TENSOR_RPC_HANDLER_THREADS", 1);
        let builder = names
            .iter()
            .map(worker)
            .fold(Group::builder(), |b, w| b.worker(w));
        let group = builder.start().await;
        assert_eq!(group.workers().len(), 65);
        join_all(names.iter().map(|name| assert_answers(&group, name))).await;
        group.finish().await;
    });
}
