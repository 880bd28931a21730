//! Invariants 13 and 14: members prove the secret, and listeners bind only what they were told to.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use rpc_core::store::{MemoryStore, RosterError, Secret};
use rpc_core::{Agent, AgentBuilder, CallErrorKind, JoinError, Transport};
use rpc_testkit::{
    Direction, Group, Worker, config_folder, event, fails, pair, reserve_port, scenario, settled,
};

use crate::bad_input::assert_hangs_up_on;
use crate::functions::{assert_answers, assert_recovers, guest_of, note, proxied_pair};

#[test]
fn a_wrong_secret_is_refused_with_the_remedy_and_the_group_still_forms() {
    scenario(async {
        let master = reserve_port();
        let host = Worker::named("host").ranked(0, 2, master).spawn();
        let stranger = Worker::named("stranger").ranked(1, 2, master);
        let failure = stranger
            .set("TENSOR_RPC_SECRET", "another")
            .spawn()
            .joined()
            .await;
        failure
            .unwrap_err()
            .assert_names("WrongSecret", &["TENSOR_RPC_SECRET"]);

        let agent = guest_of(master).join().await.unwrap();
        host.joined().await.unwrap();
        assert_answers(&agent, "host").await;
    });
}

fn files_under(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .flat_map(|entry| files_under(&entry.unwrap().path()))
            .collect(),
        Err(_) => vec![path.to_owned()],
    }
}

#[test]
fn workers_with_no_secret_set_agree_on_one_private_file() {
    scenario(async {
        let master = reserve_port();
        let workers = [0, 1, 2, 3].map(|rank| {
            let worker = Worker::named(&format!("worker{rank}")).ranked(rank, 4, master);
            worker.unset("TENSOR_RPC_SECRET").spawn()
        });
        for worker in &workers {
            worker.joined().await.unwrap();
        }
        workers[1].call("worker2", "note", "ran").await.unwrap();

        let files = files_under(&config_folder());
        assert_eq!(files.len(), 1, "{files:?}");
        let file = files[0].metadata().unwrap();
        assert_eq!(file.permissions().mode() & 0o077, 0);
        assert!(file.len() >= 32);
    });
}

#[test]
fn the_secret_never_crosses_a_link_and_a_recorded_connection_cannot_be_replayed() {
    scenario(async {
        let group = proxied_pair().start().await;
        group.proxy.record();
        group
            .call("server", note("first run".into()))
            .await
            .unwrap();
        assert!(group.proxy.saw(b"first run"));
        assert!(
            !group
                .proxy
                .saw(env::var("TENSOR_RPC_SECRET").unwrap().as_bytes())
        );

        let recording = group.proxy.recorded(Direction::ToWorker);
        group.proxy.cut().await;
        assert_hangs_up_on(group.address_of("server").unwrap(), &recording).await;
        assert_eq!(settled(|| event::count("first run")).await, 1);
        assert_recovers(&group, "server").await;
    });
}

#[test]
fn a_call_never_reaches_another_job_with_the_same_secret_and_names() {
    scenario(async {
        let other_job = pair(Transport::Tcp).await;
        let address = other_job.address_of("server").unwrap();
        let server = Worker::named("server").set("TENSOR_RPC_ADVERTISE", address);
        let group = Group::on(Transport::Tcp).worker(server).start().await;
        let outcome = group.call("server", note("ran".into())).await;
        let error = fails!(
            outcome,
            CallErrorKind::Unreachable(_) | CallErrorKind::PeerDead(_)
        );
        assert!(!error.may_have_run());
        assert_answers(&other_job, "server").await;
        assert_eq!(event::count("ran"), 0);
    });
}

#[test]
fn a_call_never_reaches_another_worker_at_the_advertised_address() {
    scenario(async {
        let address = reserve_port();
        let group = Group::on(Transport::Tcp)
            .worker(Worker::named("meant").set("TENSOR_RPC_ADVERTISE", address))
            .worker(Worker::named("other").set("TENSOR_RPC_BIND", address))
            .start()
            .await;
        let outcome = group.call("meant", note("ran".into())).await;
        fails!(
            outcome,
            CallErrorKind::Unreachable(_) | CallErrorKind::PeerDead(_)
        );
        assert_answers(&group, "other").await;
        assert_eq!(event::count("ran"), 0);
    });
}

/// One of two members of a group on a store that asks for no secret.
fn member(store: &MemoryStore, rank: u32) -> AgentBuilder {
    let builder = Agent::builder(&format!("worker{rank}"))
        .rank(rank)
        .world_size(2);
    builder.store(Arc::new(store.clone()))
}

#[test]
fn a_record_made_with_another_secret_never_counts_as_joined() {
    scenario(async {
        let store = MemoryStore::new();
        let member = |rank| member(&store, rank).join_timeout(Duration::from_secs(1));
        let stranger = member(1).secret(Secret::new("another").unwrap());
        let (ours, theirs) = tokio::join!(member(0).join(), stranger.join());
        assert!(matches!(ours, Err(JoinError::Roster(_))));
        assert!(matches!(theirs, Err(JoinError::Roster(_))));
    });
}

#[test]
fn a_record_of_an_earlier_run_never_counts_as_joined() {
    scenario(async {
        for rank in [0, 1] {
            let store = MemoryStore::new();
            let joined = tokio::try_join!(member(&store, 0).join(), member(&store, 1).join());
            let (first, second) = joined.unwrap();
            tokio::try_join!(first.shutdown(), second.shutdown()).unwrap();
            let alone = member(&store, rank)
                .join_timeout(Duration::from_secs(1))
                .join()
                .await;
            let error = alone.expect_err("it joined a group that is gone");
            assert!(
                matches!(error, JoinError::Roster(RosterError::TimedOut { .. })),
                "{error}"
            );
        }
    });
}

#[test]
fn a_loopback_group_listens_on_loopback_alone() {
    scenario(async {
        let master = reserve_port();
        let spawn = |name, rank| Worker::named(name).ranked(rank, 2, master).spawn();
        let (host, guest) = (spawn("host", 0), spawn("guest", 1));
        for (worker, store) in [(&host, Some(master)), (&guest, None)] {
            let address = worker.joined().await.unwrap().unwrap();
            assert!(address.ip().is_loopback());
            let expected = store.into_iter().chain([address]).collect();
            assert_eq!(worker.usage().listeners(), expected);
        }
    });
}

#[test]
fn a_worker_binds_what_it_was_told_to_and_nothing_without_tcp() {
    scenario(async {
        let told = reserve_port();
        let group = Group::builder()
            .worker(Worker::named("port").set("TENSOR_RPC_BIND", told))
            .worker(Worker::named("host").set("TENSOR_RPC_BIND", "127.0.0.2:0"))
            .worker(Worker::named("none").set("TENSOR_RPC_TRANSPORTS", "shm"))
            .start()
            .await;
        assert_eq!(group.address_of("port"), Some(told));
        assert_eq!(
            group.address_of("host").unwrap().ip().to_string(),
            "127.0.0.2"
        );
        assert_eq!(group.address_of("none"), None);
        for name in ["port", "host", "none"] {
            assert_answers(&group, name).await;
            let expected = group.address_of(name).into_iter().collect();
            assert_eq!(group.process(name).usage().listeners(), expected);
        }
    });
}

#[test]
fn an_address_that_is_taken_is_an_error_and_not_replaced_by_another() {
    scenario(async {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let taken = listener.local_addr().unwrap();
        let worker = Worker::named("late").ranked(0, 1, reserve_port());
        let failure = worker.set("TENSOR_RPC_BIND", taken).spawn().joined().await;
        failure
            .unwrap_err()
            .assert_names("Listen", &[&taken.to_string()]);
    });
}
