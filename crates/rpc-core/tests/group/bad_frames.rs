//! Invariant 15: what a peer sends is checked, and a bad frame costs its connection, not the process.

use std::time::Duration;

use rpc_core::{Call, CallErrorKind, Tensor, Transport, function};
use rpc_testkit::{
    Direction, Group, KIB, MIB, Usage, Worker, between_processes, event, fails, on_every_link,
    pair, pattern, scenario,
};
use serde::{Deserialize, Serialize};

use crate::functions::{Gate, add, assert_recovers, echo_all, note_with, proxied_pair};

on_every_link!(data_nested_too_deep_is_an_error_and_not_a_crash);
between_processes!(a_receiver_refuses_a_message_over_its_own_limit);

const DIRECTIONS: [Direction; 2] = [Direction::ToWorker, Direction::ToDriver];

#[test]
fn a_wrecked_frame_costs_its_connection_and_no_other() {
    scenario(async {
        let group = proxied_pair().workers(["bystander"]).linked().await;
        let bystander = Gate("gate").hold(&group, "bystander").await;
        for direction in DIRECTIONS {
            let connections = group.proxy.accepted();
            group.proxy.corrupt(direction, 0..KIB);
            fails!(
                group.call("server", add(1, 2)).await,
                CallErrorKind::LinkBroken(_)
            );
            assert_recovers(&group, "server").await;
            assert!(group.proxy.accepted() > connections);
        }
        Gate("gate").open();
        bystander.await.unwrap();
    });
}

/// Overwrites each of the first bytes of a call or a reply in turn, alone and with those after it.
async fn damage_every_position(direction: Direction) {
    let group = proxied_pair().linked().await;
    let call = || {
        let strided = Tensor::from_vec(vec![1u16; 6], &[2, 3])
            .unwrap()
            .transpose(0, 1);
        echo_all(vec![strided.unwrap()])
    };
    let before = group.proxy.forwarded(direction);
    group.call("server", call()).await.unwrap();
    let frame = group.proxy.forwarded(direction) - before;

    let mut failures = 0;
    for start in 0..frame {
        for width in [1, 4] {
            group.proxy.corrupt(direction, start..start + width);
            // A damaged id or length may leave the call unanswered; damaged data goes unnoticed.
            match group
                .call("server", call().timeout(Duration::from_millis(100)))
                .await
            {
                Ok(xs) => xs.iter().for_each(|x| drop(x.contiguous())),
                Err(_) => failures += 1,
            }
            group.proxy.heal();
            group.proxy.cut().await;
            assert_recovers(&group, "server").await;
        }
    }
    assert!(failures > 0, "the damage never showed");
    for usage in [Usage::own(), group.process("server").usage()] {
        assert!(
            usage.peak_resident() < 128 * MIB,
            "{} bytes",
            usage.peak_resident()
        );
    }
}

#[test]
fn damage_anywhere_in_a_call_leaves_both_workers_usable() {
    scenario(damage_every_position(Direction::ToWorker));
}

#[test]
fn damage_anywhere_in_a_reply_leaves_both_workers_usable() {
    scenario(damage_every_position(Direction::ToDriver));
}

#[derive(Serialize, Deserialize)]
struct Nest(Vec<Nest>);

#[function]
fn depth_of(nest: Nest) -> usize {
    std::iter::successors(Some(&nest), |nest| nest.0.first()).count()
}

async fn data_nested_too_deep_is_an_error_and_not_a_crash(transport: Transport) {
    let group = pair(transport).await;
    let nested = |depth| -> Call<usize> {
        depth_of((1..depth).fold(Nest(Vec::new()), |inner, _| Nest(vec![inner])))
    };
    let outcome = group.call("server", nested(600)).await;
    let error = fails!(
        outcome,
        CallErrorKind::Encode(_) | CallErrorKind::BadArguments(_)
    );
    assert!(!error.may_have_run());
    assert_eq!(group.call("server", nested(100)).await.unwrap(), 100);
}

async fn a_receiver_refuses_a_message_over_its_own_limit(transport: Transport) {
    let server = Worker::named("server").set("TENSOR_RPC_MAX_MESSAGE_SIZE", "1MiB");
    let group = Group::on(transport).worker(server).linked().await;
    let call = note_with("ran".into(), pattern::tensor(100 * MIB, 0));
    fails!(
        group.call("server", call).await,
        CallErrorKind::TooLarge { .. } | CallErrorKind::LinkBroken(_)
    );
    assert_recovers(&group, "server").await;
    assert_eq!(event::count("ran"), 0);
    assert!(group.process("server").usage().peak_resident() < 64 * MIB);
}
