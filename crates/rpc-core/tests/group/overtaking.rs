//! Invariant 5: a small call does not wait behind a large transfer or a busy handler.

use futures::FutureExt;
use rpc_core::{Transport, function};
use rpc_testkit::{
    Direction, MIB, as_between_hosts, on_every_link, pair, pattern, scenario, until,
};

use crate::functions::{
    Gate, assert_answers, block_at, bounce, exchange, produce, proxied_pair, successor, text_len,
    wait_at,
};

on_every_link!(a_small_call_overtakes_busy_handlers);
as_between_hosts!(a_small_call_overtakes_busy_handlers);

const LARGE: usize = 48 * MIB;

/// An async handler that computes without ever yielding.
#[function]
async fn hog_at(gate: String) {
    Gate(&gate).pass_blocking();
}

async fn a_small_call_overtakes_busy_handlers(transport: Transport) {
    let group = pair(transport).await;
    let gate = Gate("gate");
    let mut busy = Vec::new();
    // More of each than the runtime has threads.
    for call in [wait_at, block_at, hog_at].repeat(6) {
        busy.push(gate.hold_call(&group, "server", call(gate.name())).await);
        assert_answers(&group, "server").await;
        exchange(&group, "server", 8, 0).await;
    }
    gate.open();
    for reply in busy {
        reply.await.unwrap();
    }
}

#[test]
fn a_small_call_overtakes_a_large_argument_or_reply_that_is_held() {
    scenario(async {
        for call in [
            successor(pattern::tensor(LARGE, 0), LARGE, 0),
            produce(LARGE, 1),
        ] {
            let group = proxied_pair().linked().await;
            group.proxy.hold_after(MIB);
            let mut large = group.call("server", call);
            until("the transfer to be held", || group.proxy.held() > 0).await;
            for seed in 0..10 {
                exchange(&group, "server", 1000, seed).await;
            }
            assert!((&mut large).now_or_never().is_none());
            group.proxy.heal();
            assert!(pattern::matches(&large.await.unwrap(), LARGE, 1));
        }
    });
}

#[test]
fn a_small_call_overtakes_a_large_payload_that_is_not_a_tensor() {
    scenario(async {
        let group = proxied_pair().linked().await;
        let sent = || group.proxy.forwarded(Direction::ToWorker);
        group.proxy.throttle(2 * MIB);
        let large = group.call("server", text_len("x".repeat(LARGE)));
        until("the transfer to begin", || sent() > MIB / 4).await;
        assert_answers(&group, "server").await;
        assert!(sent() < LARGE * 3 / 4, "it waited for {} bytes", sent());
        group.proxy.heal();
        assert_eq!(large.await.unwrap(), LARGE);
    });
}

#[test]
fn a_workers_own_large_calls_do_not_hold_back_its_peers() {
    scenario(async {
        let group = proxied_pair()
            .driver(|driver| driver.call_window(MIB))
            .linked()
            .await;
        group.proxy.hold_after(MIB);
        let large = |len| group.call("server", successor(pattern::tensor(len, 0), len, 0));
        let _held = [large(LARGE), large(7 * MIB)];
        until("the transfers to be held", || group.proxy.held() > 0).await;
        let there_and_back = bounce("driver".to_owned(), 1, pattern::tensor(8, 0));
        assert_eq!(group.call("server", there_and_back).await, Ok(1));
    });
}
