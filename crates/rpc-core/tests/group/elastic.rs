//! Elastic groups: workers that join, leave, die and come back at any time.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use rpc_core::store::{
    Claim, ElasticRoster, MemoryStore, RosterError, Secret, Status, StoreServer, nonce,
};
use rpc_core::{
    Agent, AgentBuilder, CallContext, CallErrorKind, Device, GroupError, JoinError, RRef,
    Transport, WorkerEvent, WorkerEvents, function,
};
use rpc_testkit::sim::sim;
use rpc_testkit::{
    Process, Worker, between_processes, event, fails, reserve_port, scenario, until, within,
};

use crate::functions::{Gate, HEARTBEAT, add, assert_answers, wait_through, watchful};
use crate::values::*;

const GATE: Gate = Gate("gate");

between_processes!(
    workers_join_and_leave_at_any_time_and_events_tell_of_it,
    a_death_is_told_to_workers_that_had_no_link_to_it,
    a_restarted_worker_takes_its_name_over_and_old_references_fail,
    a_frozen_worker_is_replaced_and_stops_when_it_wakes,
    a_leaving_worker_finishes_its_calls_and_takes_no_new_ones,
    calls_go_on_while_the_store_is_down,
);

/// A store, and the settings of the workers that meet on it.
struct Venue(StoreServer, Transport);

impl Venue {
    async fn new(transport: Transport) -> Self {
        let (address, secret) = ((Ipv4Addr::LOCALHOST, 0).into(), Secret::load().unwrap());
        Self(
            StoreServer::bind(address, &secret).await.unwrap(),
            transport,
        )
    }

    fn builder(&self, name: &str) -> AgentBuilder {
        Agent::builder(name)
            .store_url(self.0.url())
            .transports([self.1])
    }

    async fn driver(&self) -> (Agent, WorkerEvents) {
        let driver = self.builder("driver").join().await.unwrap();
        let mut events = driver.events();
        expect(&mut events, "joined driver 0").await;
        (driver, events)
    }

    fn spawn(&self, worker: Worker) -> Process {
        let worker = worker.set("TENSOR_RPC_STORE", self.0.url());
        worker.set("TENSOR_RPC_TRANSPORTS", self.1).spawn()
    }

    async fn start(&self, worker: Worker) -> Process {
        let process = self.spawn(worker);
        process.joined().await.unwrap();
        process
    }
}

async fn expect(events: &mut WorkerEvents, expected: &str) {
    let (what, worker) = match within(Duration::from_secs(30), expected, events.next()).await {
        Some(WorkerEvent::Joined(worker)) => ("joined", worker),
        Some(WorkerEvent::Left(worker)) => ("left", worker),
        Some(WorkerEvent::Died(worker, _)) => ("died", worker),
        other => panic!("expected {expected:?}, got {other:?}"),
    };
    assert_eq!(
        format!("{what} {} {}", worker.name(), worker.id()),
        expected
    );
}

fn names(agent: &Agent) -> Vec<String> {
    agent
        .workers()
        .iter()
        .map(|worker| worker.name().to_owned())
        .collect()
}

async fn workers_join_and_leave_at_any_time_and_events_tell_of_it(transport: Transport) {
    let venue = Venue::new(transport).await;
    let (driver, mut events) = venue.driver().await;
    fails!(
        driver.call("a", add(1, 2)).await,
        CallErrorKind::UnknownWorker
    );
    let a = venue.spawn(Worker::named("a"));
    driver.ready("a").await.unwrap();
    assert_answers(&driver, "a").await;
    a.joined().await.unwrap();
    let b = venue.start(Worker::named("b").set("RANK", 7)).await;
    b.call("driver", "note", "from b").await.unwrap();
    b.call("a", "note", "from b").await.unwrap();
    assert_eq!(driver.call(7, add(1, 2)).await, Ok(3));
    a.begin_shutdown();
    assert!(a.left().await.is_empty());
    for event in ["joined a 1", "joined b 7", "left a 1"] {
        expect(&mut events, event).await;
    }
    fails!(driver.call("a", add(1, 2)).await, CallErrorKind::PeerLeft);
    let c = venue.start(Worker::named("c")).await;
    expect(&mut events, "joined c 1").await;
    assert_eq!(names(&driver), ["driver", "c", "b"]);
    driver.shutdown().await.unwrap();
    assert_eq!(events.next().await, None);
    c.call("b", "note", "from c").await.unwrap();
}

async fn a_death_is_told_to_workers_that_had_no_link_to_it(transport: Transport) {
    let venue = Venue::new(transport).await;
    let (driver, mut events) = venue.driver().await;
    let mut workers = Vec::new();
    for (name, id) in ["a", "b", "c"].into_iter().zip(1..) {
        workers.push(venue.start(Worker::named(name)).await);
        expect(&mut events, &format!("joined {name} {id}")).await;
    }
    assert_eq!(driver.link("c"), None);
    workers[2].kill();
    expect(&mut events, "died c 3").await;
    fails!(
        driver.call("c", add(1, 2)).await,
        CallErrorKind::PeerDead(_)
    );
    assert_eq!(driver.shutdown().await, Ok(()));
}

async fn a_restarted_worker_takes_its_name_over_and_old_references_fail(transport: Transport) {
    let (venue, port) = (Venue::new(transport).await, reserve_port());
    let (driver, mut events) = venue.driver().await;
    let mut old_references = Vec::new();
    for life in 0..3 {
        let server = venue
            .start(Worker::named("server").set("TENSOR_RPC_BIND", port))
            .await;
        expect(&mut events, "joined server 1").await;
        let name = format!("life {life}");
        let own = driver.opaque_rref(Token(name.clone()));
        driver.call("server", shelve(vec![own])).await.unwrap();
        let token = driver.remote("server", token("x".into()));
        assert_eq!(
            driver.call("server", name_of(token.clone())).await.unwrap(),
            "x"
        );
        for old in &old_references {
            fails!(RRef::made(old).await, CallErrorKind::PeerDead(_));
            let error = driver
                .call("server", name_of(RRef::clone(old)))
                .await
                .unwrap_err();
            assert!(error.to_string().contains("the value lives on"), "{error}");
        }
        old_references.push(token);
        server.kill();
        expect(&mut events, "died server 1").await;
        freed(&name).await;
    }
}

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

async fn a_frozen_worker_is_replaced_and_stops_when_it_wakes(transport: Transport) {
    let venue = Venue::new(transport).await;
    let (driver, mut events) = venue.driver().await;
    let old = venue.start(Worker::named("server")).await;
    old.freeze();
    let _new = venue.start(watchful("server")).await;
    for event in ["joined server 1", "died server 1", "joined server 1"] {
        expect(&mut events, event).await;
    }
    old.thaw();
    assert!(
        old.call("driver", "note", "from the old one")
            .await
            .is_err()
    );
    assert_answers(&driver, "server").await;
    assert_eq!(event::count("from the old one"), 0);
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

async fn a_leaving_worker_finishes_its_calls_and_takes_no_new_ones(transport: Transport) {
    let venue = Venue::new(transport).await;
    let (driver, mut events) = venue.driver().await;
    let server = venue.start(Worker::named("server")).await;
    expect(&mut events, "joined server 1").await;
    let running = GATE
        .hold_call(
            &driver,
            "server",
            wait_through("driver".into(), GATE.name()),
        )
        .await;
    server.begin_shutdown();
    while driver.call("server", add(1, 2)).await.is_ok() {}
    fails!(
        driver.call("server", add(1, 2)).await,
        CallErrorKind::PeerLeft
    );
    GATE.open();
    running.await.unwrap();
    assert!(server.left().await.is_empty());
    expect(&mut events, "left server 1").await;
}

async fn calls_go_on_while_the_store_is_down(transport: Transport) {
    let venue = Venue::new(transport).await;
    let (driver, mut events) = venue.driver().await;
    let (a, b) = (
        venue.start(Worker::named("a")).await,
        venue.start(Worker::named("b")).await,
    );
    expect(&mut events, "joined a 1").await;
    expect(&mut events, "joined b 2").await;
    b.call("a", "note", "known").await.unwrap();
    drop(venue);
    assert_answers(&driver, "b").await;
    let token = driver.remote("b", token("x".into()));
    assert_eq!(driver.call("a", name_of(token)).await.unwrap(), "x");
    freed("x").await;
    b.kill();
    expect(&mut events, "died b 2").await;
    a.begin_shutdown();
    expect(&mut events, "left a 1").await;
    driver.shutdown().await.unwrap();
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

#[test]
fn a_member_that_cannot_be_dialled_is_not_taken_for_dead() {
    scenario(async {
        let venue = Venue::new(Transport::Tcp).await;
        let hidden = |name| venue.builder(name).advertise(reserve_port()).join();
        let first = hidden("first").await.unwrap();
        // Neither can reach the other, and the group loses neither.
        let second = hidden("second").await.unwrap();
        until("them to give each other up", || {
            names(&first).len() + names(&second).len() == 2
        })
        .await;
        let open = venue.builder("open").join().await.unwrap();
        for agent in [&first, &second] {
            agent.ready("open").await.unwrap();
        }
        tokio::time::sleep(2 * HEARTBEAT).await;
        assert_eq!(names(&open).len(), 3);
        for name in ["first", "second"] {
            assert_answers(&open, name).await;
        }
    });
}

#[test]
fn a_member_whose_connection_to_the_store_breaks_hears_of_later_workers() {
    scenario(async {
        let (venue, proxy) = (
            Venue::new(Transport::Tcp).await,
            rpc_testkit::Proxy::default(),
        );
        let front = proxy.front(venue.0.local_addr(), rpc_testkit::Direction::ToWorker);
        let driver = venue
            .builder("driver")
            .store_url(format!("grpc://{front}").parse().unwrap());
        let driver = driver.join().await.unwrap();
        proxy.cut().await;
        let _late = venue.start(Worker::named("late")).await;
        within(Duration::from_secs(30), "the news", driver.ready("late"))
            .await
            .unwrap();
        assert_answers(&driver, "late").await;
    });
}
