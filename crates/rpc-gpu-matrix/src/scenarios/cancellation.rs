//! A call that ends early, at any stage, frees nothing that is in use and in the end all that it held.

use std::time::Duration;

use rpc_core::{CallErrorKind, Tensor, function};
use rpc_testkit::{MIB, Worker, event, fails, until};

use super::functions::{echo, exchange, linger, make_behind, ping};
use super::gates::RemoteGate;
use super::lifetimes::churn;
use super::tensors::{LEN, filled, patterned};
use super::{Rig, SERVER, Scope, few_over_tcp, takes_ipc};
use crate::backend::side;

scenarios! {
    a_call_may_end_while_its_producer_is_held: Scope::SHARED,
    a_call_may_be_dropped_while_its_handler_waits: Scope::SHARED,
    a_call_may_be_dropped_while_its_result_is_held: Scope::SHARED,
    a_call_may_be_dropped_at_any_moment: Scope::SHARED,
    a_call_may_be_dropped_with_half_its_pieces_sent: Scope::ALONE
        .only(|cell| few_over_tcp(cell) && !takes_ipc(cell)),
}

/// Records the event `name`, and never returns.
#[function]
pub(super) async fn hold(name: String, _x: Tensor) {
    event::record(&name);
    std::future::pending().await
}

async fn a_call_may_end_while_its_producer_is_held(rig: &Rig) {
    let group = rig.group().await;
    for (source, by_timeout) in itertools::iproduct!(rig.sources(), [false, true]) {
        let (mut x, producer) = (filled(source, 0), side(source));
        let gate = producer.gate();
        producer.fill(&mut x, 7);
        let call = hold("held".into(), x);
        if by_timeout {
            let reply = group.call(SERVER, call.timeout(Duration::from_millis(10)));
            fails!(reply.await, CallErrorKind::TimedOut);
        } else {
            let _reply = group.call(SERVER, call);
            linger(group, SERVER).await;
        }
        // Its copy may be queued behind the gate, so the memory at both its ends must not be reused.
        churn(group, source).await;
        drop(gate);
        churn(group, source).await;
    }
}

async fn a_call_may_be_dropped_while_its_handler_waits(rig: &Rig) {
    let group = rig.group().await;
    for (source, _) in rig.pairs() {
        let name = format!("waiting with {source}");
        let reply = group.call(SERVER, hold(name.clone(), filled(source, 0)));
        event::seen(&name).await;
        drop(reply);
        churn(group, source).await;
    }
}

async fn a_call_may_be_dropped_while_its_result_is_held(rig: &Rig) {
    let group = rig.group().await;
    for (source, target) in rig.pairs_to_devices() {
        let gate = RemoteGate::new();
        let reply = group.call(SERVER, make_behind(gate, target, LEN, 7));
        gate.is_shut(group, SERVER).await;
        linger(group, SERVER).await;
        drop(reply);
        churn(group, source).await;
        gate.open(group, SERVER).await;
        churn(group, source).await;
    }
}

async fn a_call_may_be_dropped_at_any_moment(rig: &Rig) {
    let (group, source) = (rig.group().await, rig.device());
    let x = patterned(source, MIB, 0);
    for turns in 0..12 {
        let reply = group.call(SERVER, echo(x.clone()));
        for _ in 0..turns {
            group.call(SERVER, ping()).await.unwrap();
        }
        drop(reply);
    }
    exchange(group, source, MIB, 1).await;
}

async fn a_call_may_be_dropped_with_half_its_pieces_sent(rig: &Rig) {
    // More than the window of pieces and the sockets take.
    const LARGE: usize = 48 * MIB;
    let (source, target) = rig.pairs()[0];
    for in_result in [false, true] {
        let group = rig.pair(Worker::named(SERVER).proxied()).await;
        group.proxy.hold_after(2 * MIB);
        let reply: Box<dyn Send> = if in_result {
            let gate = RemoteGate::new();
            let reply = group.call(SERVER, make_behind(gate, target, LARGE, 7));
            gate.open(&group, SERVER).await;
            Box::new(reply)
        } else {
            Box::new(group.call(SERVER, hold("ran".into(), patterned(source, LARGE, 0))))
        };
        until("the pieces to be held", || group.proxy.held() > 0).await;
        drop(reply);
        group.proxy.heal();
        // It needs the whole window, so every piece must have been acknowledged.
        exchange(&group, source, LARGE, 1).await;
        rig.assert_paths(&group, SERVER);
        rig.assert_all_is_released(&group).await;
    }
    assert_eq!(event::count("ran"), 0);
}
