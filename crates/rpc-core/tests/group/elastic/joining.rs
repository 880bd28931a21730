//! Joining an elastic group: among the dead, the frozen, rivals and crowds.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use rpc_core::store::{Claim, ElasticRoster, MemoryStore, RosterError, Secret, Status, nonce};
use rpc_core::{
    Agent, AgentBuilder, CallContext, Device, GroupError, JoinError, RRef, Transport, function,
};
use rpc_testkit::sim::sim;
use rpc_testkit::{Process, Worker, reserve_port, scenario, until, within};

use super::{Venue, expect, names};
use crate::functions::{HEARTBEAT, assert_answers};

#[test]
fn a_worker_takes_over_from_one_whose_death_nobody_saw() {
    scenario(async {
        let (venue, port) = (Venue::new(Transport::Tcp).await, reserve_port());
        for bind in [port, port, reserve_port()] {
            let server = Worker::named("server").set("TENSOR_RPC_BIND", bind);
            within(Duration::from_secs(10), "the takeover", venue.start(server))
                .await
                .kill();
        }
        let driver = venue.builder("driver").join().await.unwrap();
        until("the last one to be found dead", || {
            names(&driver) == ["driver"]
        })
        .await;
    });
}

#[test]
fn the_members_of_a_job_that_died_whole_never_count_as_joined() {
    scenario(async {
        let venue = Venue::new(Transport::Tcp).await;
        let old = join_all(["a", "b", "c", "d"].map(|name| venue.start(Worker::named(name)))).await;
        old.iter().for_each(Process::freeze);
        old.iter().for_each(Process::kill);
        let join = async |name| {
            let agent = venue.builder(name).join().await.unwrap();
            let is_new = |name: &String| ["x", "y"].contains(&&**name);
            assert!(names(&agent).iter().all(is_new), "{:?}", names(&agent));
            agent
        };
        let (x, _y) = tokio::join!(join("x"), join("y"));
        // It waits for the new "a", where the old one would have failed it.
        let (ready, _a) = tokio::join!(x.ready("a"), venue.start(Worker::named("a")));
        ready.unwrap();
        assert_answers(&x, "a").await;
    });
}

#[test]
fn a_member_that_was_frozen_during_a_join_is_listed_once_it_answers() {
    scenario(async {
        let venue = Venue::new(Transport::Tcp).await;
        let oldest = venue.start(Worker::named("oldest")).await;
        let _middle = venue.start(Worker::named("middle")).await;
        oldest.freeze();
        let driver = venue.builder("driver").join().await.unwrap();
        driver.ready("middle").await.unwrap();
        assert_eq!(names(&driver), ["middle", "driver"]);
        oldest.thaw();
        until("its answer", || names(&driver).len() == 3).await;
    });
}

#[test]
fn each_of_a_crowd_that_joins_at_once_knows_those_before_it() {
    scenario(async {
        let venue = Venue::new(Transport::Tcp).await;
        let join = async |number: u32| {
            let agent = venue.builder(&format!("w{number}")).join().await.unwrap();
            // Ids are given out in the order of arrival.
            let earlier = 0..agent.info().id().0;
            let unknown: Vec<_> = earlier.filter(|&id| agent.worker(id).is_none()).collect();
            assert!(unknown.is_empty(), "{} misses {unknown:?}", agent.info());
            agent
        };
        join_all((0..16).map(join)).await;
    });
}

#[test]
fn groups_of_different_names_share_a_store_and_never_meet() {
    scenario(async {
        let venue = Venue::new(Transport::Tcp).await;
        let join = async |group: &str, name, size: Option<u32>| {
            let builder = venue.builder(name).group(group);
            let builder = size.into_iter().fold(builder, AgentBuilder::world_size);
            builder.join().await.unwrap()
        };
        let (one, two) = tokio::join!(join("one", "a", None), join("two", "a", None));
        let _b = join(" One\n", "b", None).await;
        one.ready("b").await.unwrap();
        assert_eq!(names(&two), ["a"]);

        let seats = [("three", "a"), ("four", "a"), ("three", "b"), ("four", "c")];
        let fixed = join_all(seats.map(|(group, name)| join(group, name, Some(2)))).await;
        assert_eq!(
            [names(&fixed[0]), names(&fixed[1])],
            [["a", "b"], ["a", "c"]]
        );
    });
}

#[test]
fn a_worker_that_is_declared_dead_while_it_joins_gets_an_error() {
    scenario(async {
        let (store, secret) = (Arc::new(MemoryStore::new()), Secret::load().unwrap());
        let mut member = ElasticRoster::open(store.clone(), &secret).await.unwrap();
        member.arrive(junk_claim()).await.unwrap();
        let condemn = async {
            while !member.is_living(1) {
                member.news().await.unwrap();
                member.catch_up().await.unwrap();
            }
            let dead = Status::Dead("a test".into());
            member.announce(1, dead).await.unwrap();
        };
        let (joined, ()) = tokio::join!(Agent::builder("a").store(store).join(), condemn);
        assert!(matches!(joined, Err(JoinError::DeclaredDead)), "{joined:?}");
    });
}

/// That of a worker "a" that nobody can dial.
fn junk_claim() -> Claim {
    Claim {
        name: "a".into(),
        id: None,
        world_size: 0,
        incarnation: nonce(),
        contact: b"junk".to_vec(),
    }
}

#[test]
fn a_name_or_id_that_a_live_worker_has_is_refused_naming_both() {
    scenario(async {
        let venue = Venue::new(Transport::Tcp).await;
        let (driver, mut events) = venue.driver().await;
        let rival = |name| venue.builder(name).heartbeat_timeout(HEARTBEAT);
        let (name, id) = tokio::join!(
            rival("driver").rank(5).join(),
            rival("other").rank(0).join()
        );
        assert!(
            matches!(name, Err(JoinError::Roster(RosterError::NameClash { .. }))),
            "{name:?}"
        );
        let error = id.unwrap_err().to_string();
        assert!(
            error.contains("\"driver\" (") && error.contains("\"other\" (id 0"),
            "{error}"
        );
        let _late = venue.builder("late").join().await.unwrap();
        expect(&mut events, "joined late 1").await;
        assert_answers(&driver, "driver").await;
    });
}

#[test]
fn a_crash_in_mid_join_blocks_nobody() {
    scenario(async {
        let (store, secret) = (Arc::new(MemoryStore::new()), Secret::load().unwrap());
        // One crashes as a member that never served, and one while it waits for that one's name.
        for _ in 0..2 {
            let mut roster = ElasticRoster::open(store.clone(), &secret).await.unwrap();
            roster.arrive(junk_claim()).await.unwrap();
        }
        let join = |name| {
            Agent::builder(name)
                .store(store.clone())
                .heartbeat_timeout(HEARTBEAT)
                .join()
        };
        let b = within(HEARTBEAT / 2, "another name to join", join("b"))
            .await
            .unwrap();
        let _a = join("a").await.unwrap();
        b.ready("a").await.unwrap();
    });
}

#[function]
async fn gather_ids(cx: CallContext, members: Vec<String>) -> Result<usize> {
    Ok(cx.group(members)?.all_gather(cx.info().id()).await?.len())
}

#[test]
fn workers_that_join_at_once_get_distinct_ids_and_gather_a_whole_result() {
    scenario(async {
        let venue = Venue::new(Transport::Tcp).await;
        let all: Vec<_> = (0..12).map(|number| format!("w{number}")).collect();
        let take_part = async |name: &String| {
            let agent = venue.builder(name).join().await.unwrap();
            assert_eq!(
                agent.everyone().all_gather(0).await,
                Err(GroupError::Elastic)
            );
            // Its owner may be news to the worker that gets this reference.
            let own = agent.rref(agent.info().id().0);
            for other in &all {
                agent.ready(other).await.unwrap();
            }
            let references = agent.group(&all).unwrap().all_gather(own).await.unwrap();
            let mut ids = join_all(references.values().map(RRef::fetch)).await;
            ids.sort_by_key(|id| id.clone().unwrap());
            assert!(ids.into_iter().eq((0..12).map(Ok)));
            agent
        };
        let agents = join_all(all.iter().map(take_part)).await;
        let sizes = agents[0].everyone().call(|_| gather_ids(all.clone())).await;
        assert_eq!(sizes, Ok(vec![12; 12]));
    });
}

/// <https://github.com/pytorch/pytorch/issues/106851>
#[test]
fn workers_that_join_one_by_one_gather_all_or_get_an_error() {
    scenario(async {
        let venue = Venue::new(Transport::Tcp).await;
        let (all, mut agents) = (["a", "b", "c", "d"], Vec::new());
        for (index, name) in all.into_iter().enumerate() {
            let agent = venue.builder(name).join().await.unwrap();
            let whoever_is_there = agent.everyone().all_gather(index).await;
            assert_eq!(whoever_is_there, Err(GroupError::Elastic));
            let next = all.get(index + 1).map(ToString::to_string);
            assert_eq!(agent.group(all).err(), next.map(GroupError::UnknownWorker));
            agents.push(agent);
        }
        let gather = async |agent: &Agent| {
            agent.ready("d").await.unwrap();
            let name = agent.info().name().to_owned();
            agent.group(all).unwrap().all_gather(name).await.unwrap()
        };
        for gathered in join_all(agents.iter().map(gather)).await {
            assert!(gathered.values().eq(all), "{gathered:?}");
        }
    });
}

#[function]
async fn device_of(x: rpc_core::Tensor) -> Device {
    x.device()
}

#[test]
fn device_maps_wait_for_their_worker_and_are_checked_against_those_that_are_there() {
    scenario(async {
        let venue = Venue::new(Transport::Tcp).await;
        let early = venue
            .builder("early")
            .device_map("late", [(sim(0), sim(1))]);
        let early = early.join().await.unwrap();
        let _late = venue.builder("late").join().await.unwrap();
        early.ready("late").await.unwrap();
        let x = rpc_core::Tensor::scalar(1).to_device(sim(0)).unwrap();
        assert_eq!(early.call("late", device_of(x)).await, Ok(sim(1)));
        let error = venue
            .builder("last")
            .device_map("late", [(sim(0), sim(0))])
            .join()
            .await;
        let error = error.unwrap_err().to_string();
        assert!(
            error.contains("\"late\"") && error.contains("lacks sim:0"),
            "{error}"
        );
    });
}
