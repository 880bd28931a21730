//! Members of an elastic group that leave, die, come back or lose their store.

use std::time::Duration;

use rpc_core::{CallErrorKind, RRef, Transport};
use rpc_testkit::{Worker, between_processes, event, fails, reserve_port, scenario, until, within};

use super::{Venue, expect, names};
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

#[test]
fn a_worker_that_was_declared_dead_does_not_take_its_accuser_with_it() {
    scenario(async {
        let (venue, proxy) = (
            Venue::new(Transport::Tcp).await,
            rpc_testkit::Proxy::default(),
        );
        let front = proxy.front(venue.0.local_addr(), rpc_testkit::Direction::ToWorker);
        let driver = venue.builder("driver").heartbeat_timeout(HEARTBEAT);
        let driver = driver.store_url(format!("grpc://{front}").parse().unwrap());
        let driver = driver.join().await.unwrap();
        let server = venue.start(Worker::named("server")).await;
        driver.ready("server").await.unwrap();

        // The driver's report is held up, so the server hears of it from the driver itself.
        proxy.stall();
        server.freeze();
        until("the server's death", || names(&driver) == ["driver"]).await;
        server.thaw();
        let shunned = "it has declared this worker dead";
        while !(server.call("driver", "note", "").await)
            .is_err_and(|failure| failure.message.contains(shunned))
        {}
        // No event marks that the server has written nothing, but a whole join gives it the time.
        let _late = venue.start(Worker::named("late")).await;
        proxy.heal();
        driver.ready("late").await.unwrap();
        assert_answers(&driver, "late").await;
    });
}
