//! Invariant 7, across `fork`: received tensors stay private, and the child holds no socket of ours.

use std::time::Duration;

use rpc_core::{CallErrorKind, Transport, function};
use rpc_testkit::{
    MIB, Usage, as_between_hosts, between_processes, event, fails, fork, pair, pattern, scenario,
    within,
};

use crate::functions::{Gate, add, assert_answers, echo, exchange};

between_processes!(
    received_tensors_stay_private_in_both_directions,
    the_child_holds_none_of_our_sockets_and_cannot_call,
    a_surviving_child_does_not_hide_its_parents_death,
);
as_between_hosts!(
    the_child_holds_none_of_our_sockets_and_cannot_call,
    a_surviving_child_does_not_hide_its_parents_death
);

async fn received_tensors_stay_private_in_both_directions(transport: Transport) {
    let group = pair(transport).await;
    let receive = || exchange(&group, "server", MIB, 0);
    let (mut ours, mut theirs) = (receive().await, receive().await);
    let (freed_here, mut freed_there) = (receive().await, Some(receive().await));

    let child = fork(|| {
        theirs.as_bytes_mut().unwrap().fill(0);
        freed_there = None;
        event::record("child wrote");
        event::seen_blocking("parent wrote");
        assert!(pattern::matches(&ours, MIB, 1), "the parent's write shows");
        assert!(
            pattern::matches(&freed_here, MIB, 1),
            "the block was reused"
        );
    });
    event::seen("child wrote").await;
    ours.as_bytes_mut().unwrap().fill(0);
    drop(freed_here);
    for seed in 10..30 {
        exchange(&group, "server", MIB, seed).await;
    }
    event::record("parent wrote");
    child.join();
    assert!(pattern::matches(&theirs, MIB, 1), "the child's write shows");
    assert!(
        pattern::matches(&freed_there.unwrap(), MIB, 1),
        "the child freed our block"
    );

    // A write after the fork is in this process's private pages, and must still travel.
    let back = group.call("server", echo(ours)).await.unwrap();
    assert!(back.as_bytes().unwrap() == vec![0; MIB]);
    group.finish().await;
}

#[test]
fn forks_leave_no_descriptors_behind_once_the_agent_is_gone() {
    scenario(async {
        let group = pair(Transport::SharedMemory).await;
        let kept = exchange(&group, "server", MIB, 0).await;
        group.finish().await;
        let before = Usage::own().descriptors();
        for _ in 0..30 {
            fork(|| assert!(pattern::matches(&kept, MIB, 1))).join();
        }
        assert!(Usage::own().descriptors() <= before + 2);
    });
}

async fn the_child_holds_none_of_our_sockets_and_cannot_call(transport: Transport) {
    let runtimes_own = Usage::own().sockets();
    let group = pair(transport).await;
    exchange(&group, "server", 20 * MIB, 0).await;

    let child = fork(|| {
        fails!(
            group.call_blocking("server", add(1, 2)),
            CallErrorKind::Forked
        );
        event::record("forked");
        event::seen_blocking("inspected");
    });
    event::seen("forked").await;
    assert_eq!(child.usage().sockets(), runtimes_own);
    event::record("inspected");
    child.join();
    assert_answers(&group, "server").await;
}

#[function]
fn leave_a_child() {
    fork(|| Gate("child").pass_blocking());
}

async fn a_surviving_child_does_not_hide_its_parents_death(transport: Transport) {
    let group = pair(transport).await;
    group.call("server", leave_a_child()).await.unwrap();
    Gate("child").reached(1).await;
    let reply = Gate("gate").hold(&group, "server").await;
    group.process("server").kill();
    let outcome = within(Duration::from_secs(1), "the call to fail", reply).await;
    fails!(outcome, CallErrorKind::PeerDead(_));
}
