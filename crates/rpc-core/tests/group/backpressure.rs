//! Invariant 4: limits count bytes and never deadlock.

use std::pin::pin;
use std::thread;

use futures::future::{join_all, try_join_all};
use rpc_core::{Call, CallErrorKind, Reply, Tensor, Transport};
use rpc_testkit::{
    Group, KIB, MIB, Worker, as_between_hosts, between_processes, event, fails, on_every_link,
    pattern, scenario, settled, until,
};

use crate::errors::assert_describes;
use crate::functions::{Gate, assert_answers, bounce, echo_after, exchange, produce};

on_every_link!(
    past_the_window_calls_queue_and_past_the_queue_they_fail_unrun,
    ready_and_the_blocking_forms_wait_for_credit,
    small_calls_and_cancellations_pass_a_full_window,
    a_message_larger_than_window_and_queue_still_goes,
    calls_that_fail_give_their_credit_back,
);
between_processes!(nested_calls_do_not_deadlock_on_a_full_window);
as_between_hosts!(
    small_calls_and_cancellations_pass_a_full_window,
    a_message_larger_than_window_and_queue_still_goes,
    nested_calls_do_not_deadlock_on_a_full_window
);

const GATE: Gate = Gate("gate");
/// Four calls with this load fill the window, and eight more the queue.
const LOAD: usize = 250 * KIB;

async fn narrow_pair(transport: Transport) -> Group {
    let builder = Group::on(transport).workers(["server"]);
    builder
        .driver(|driver| driver.call_window(MIB).call_queue(2 * MIB))
        .linked()
        .await
}

fn send(group: &Group, calls: usize) -> Vec<Reply<Tensor>> {
    let call = |seed| echo_after(GATE.name(), pattern::tensor(LOAD, seed));
    (0..calls)
        .map(|seed| group.call("server", call(seed)))
        .collect()
}

async fn past_the_window_calls_queue_and_past_the_queue_they_fail_unrun(transport: Transport) {
    let group = narrow_pair(transport).await;
    let replies = send(&group, 30);
    GATE.reached(4).await;
    // A limit may be overshot by the one call that crosses it.
    assert!(settled(|| GATE.arrivals()).await <= 5);
    GATE.open();
    let mut answered = 0;
    for (seed, outcome) in join_all(replies).await.into_iter().enumerate() {
        if let Ok(x) = &outcome {
            assert!(pattern::matches(x, LOAD, seed));
            answered += 1;
        } else {
            let error = fails!(outcome, CallErrorKind::Overloaded(_));
            assert_describes(&error, "server", "echo_after", false);
        }
    }
    assert!((12..=14).contains(&answered), "{answered} were answered");
    assert_eq!(GATE.arrivals(), answered);
    group.finish().await;
}

async fn ready_and_the_blocking_forms_wait_for_credit(transport: Transport) {
    let group = narrow_pair(transport).await;
    let _filling = send(&group, 20);
    let agent = group.agent.clone();
    let blocked = thread::spawn(move || {
        agent.call_blocking("server", echo_after(GATE.name(), pattern::tensor(LOAD, 0)))
    });
    let mut ready = pin!(group.ready("server"));
    GATE.reached(4).await;
    tokio::select! {
        _ = &mut ready => panic!("ready while calls wait for credit"),
        finished = settled(|| blocked.is_finished()) => assert!(!finished),
    }
    GATE.open();
    ready.await.unwrap();
    assert!(pattern::matches(&blocked.join().unwrap().unwrap(), LOAD, 0));
}

async fn small_calls_and_cancellations_pass_a_full_window(transport: Transport) {
    let group = narrow_pair(transport).await;
    let mut replies = send(&group, 10);
    GATE.reached(4).await;
    assert_answers(&group, "server").await;
    let running = settled(|| GATE.arrivals()).await;
    drop(replies.remove(0));
    GATE.abandoned().await;
    GATE.reached(running + 1).await;

    // A call dropped in the queue is never sent.
    drop(replies.pop());
    GATE.open();
    try_join_all(replies).await.unwrap();
    group.finish().await;
    assert_eq!(GATE.arrivals(), 9);
}

async fn a_message_larger_than_window_and_queue_still_goes(transport: Transport) {
    let group = narrow_pair(transport).await;
    for len in [3 * MIB, 3 * MIB, 12 * MIB] {
        exchange(&group, "server", len, 0).await;
    }
}

async fn calls_that_fail_give_their_credit_back(transport: Transport) {
    let group = narrow_pair(transport).await;
    for _ in 0..20 {
        let unknown = Call::<()>::by_name("missing", (pattern::tensor(LOAD, 0),));
        fails!(
            group.call("server", unknown).await,
            CallErrorKind::UnknownFunction
        );
        drop(send(&group, 3));
    }
    exchange(&group, "server", LOAD, 0).await;
    let gate = Gate("last");
    let call = || echo_after(gate.name(), pattern::tensor(LOAD, 0));
    let _window = [(); 4].map(|()| group.call("server", call()));
    gate.reached(4).await;
}

async fn nested_calls_do_not_deadlock_on_a_full_window(transport: Transport) {
    let narrow = |name| Worker::named(name).set("TENSOR_RPC_CALL_WINDOW", "64KiB");
    let group = Group::on(transport)
        .worker(narrow("a"))
        .worker(narrow("b"))
        .linked()
        .await;
    let calls = (0..60).map(|n| {
        let (to, other) = [("a", "b"), ("b", "a")][n % 2];
        let load = pattern::tensor([30 * KIB, 100 * KIB, MIB][n % 3], 0);
        group.call(to, bounce(other.into(), 6, load))
    });
    assert_eq!(try_join_all(calls).await.unwrap(), [6; 60]);
}

#[test]
fn a_peers_unsent_replies_delay_its_new_calls() {
    scenario(async {
        let server = Worker::named("server")
            .set("TENSOR_RPC_CALL_WINDOW", "8MiB")
            .set("TENSOR_RPC_HANDLER_THREADS", 2);
        let group = Group::on(Transport::Tcp)
            .worker(server.proxied())
            .linked()
            .await;
        group.proxy.hold_after(MIB);
        let replies: Vec<_> = (0..60)
            .map(|n| group.call("server", produce(4 * MIB, n)))
            .collect();
        until("the replies to be held", || group.proxy.held() > 0).await;
        // Beside the window, a few replies fit in the handlers and in the sockets' buffers.
        let produced = settled(|| event::count("produced")).await;
        assert!(produced <= 20, "{produced} replies piled up");
        group.proxy.heal();
        for (seed, reply) in replies.into_iter().enumerate() {
            assert!(pattern::matches(&reply.await.unwrap(), 4 * MIB, seed));
        }
    });
}
