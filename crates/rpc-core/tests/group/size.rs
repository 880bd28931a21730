//! Sizes: a tensor past 4 GiB arrives, and a message past the limit fails where it was made.

use std::time::Duration;

use anyhow::{Result, ensure};
use rpc_core::{CallErrorKind, Tensor, Transport, function};
use rpc_testkit::{
    GIB, Group, KIB, MIB, Worker, between_processes, event, fails, on_every_link, pair, pattern,
    scenario_within,
};

use crate::errors::assert_describes;
use crate::functions::{exchange, note_with, produce, text_len};
use rpc_testkit::scale;

on_every_link!(a_call_just_over_the_limit_fails_at_the_sender);
between_processes!(a_reply_over_the_limit_is_an_error_for_the_caller);

const HUGE: usize = 4 * GIB + 3 * MIB + 1;

/// Checks all of `x`, and answers with the mebibytes that begin at `starts`.
#[function]
fn sample_huge(x: Tensor, starts: Vec<usize>) -> Result<Vec<Tensor>> {
    ensure!(pattern::matches(&x, HUGE, 0), "it came damaged");
    starts
        .iter()
        .map(|&start| Ok(x.narrow(0, start, MIB)?))
        .collect()
}

/// One test for both links, so that no more than one copy is in flight on the machine.
#[test]
fn a_tensor_past_4_gib_arrives_over_shared_memory_and_tcp() {
    scenario_within(Duration::from_secs(600), async {
        let x = pattern::tensor(HUGE, 0);
        let starts = [2 * GIB - KIB, 4 * GIB - KIB, HUGE - MIB];
        for transport in [Transport::SharedMemory, Transport::Tcp] {
            let group = pair(transport).await;
            let call = sample_huge(x.clone(), starts.into()).no_timeout();
            let samples = group.call("server", call).await.unwrap();
            for (i, start) in starts.into_iter().enumerate() {
                assert!(
                    pattern::matches(&samples[i], MIB, start),
                    "{transport} at {start}"
                );
            }
            // Replies too, and a length that fits 32 bits only without a sign.
            for &len in scale(&[][..], &[2 * GIB + 1, HUGE]) {
                let reply = group.call("server", produce(len, 1).no_timeout()).await;
                assert!(pattern::matches(&reply.unwrap(), len, 1), "{transport}");
            }
            group.finish().await;
        }
    });
}

async fn a_call_just_over_the_limit_fails_at_the_sender(transport: Transport) {
    let builder = Group::on(transport).driver(|driver| driver.max_message_size(MIB));
    let group = builder.workers(["server"]).linked().await;
    let call = note_with("ran".into(), pattern::tensor(MIB + 1, 0));
    let error = fails!(
        group.call("server", call).await,
        CallErrorKind::TooLarge { size, limit: MIB } if (MIB + 1..MIB + KIB).contains(size)
    );
    assert_describes(&error, "server", "note_with", false);
    let CallErrorKind::TooLarge { size, .. } = error.kind() else {
        unreachable!()
    };
    let text = error.to_string().to_lowercase();
    assert!(
        text.contains(&size.to_string()) && text.contains("max_message_size"),
        "{error}"
    );

    let call = text_len("x".repeat(MIB + 1));
    fails!(
        group.call("server", call).await,
        CallErrorKind::TooLarge { .. }
    );
    exchange(&group, "server", MIB - KIB, 0).await;
    assert_eq!(event::count("ran"), 0);
}

async fn a_reply_over_the_limit_is_an_error_for_the_caller(transport: Transport) {
    let server = Worker::named("server").set("TENSOR_RPC_MAX_MESSAGE_SIZE", "1MiB");
    let group = Group::on(transport).worker(server).linked().await;
    let outcome = group.call("server", produce(MIB + 1, 0)).await;
    let error = fails!(outcome, CallErrorKind::TooLarge { limit: MIB, .. });
    assert_describes(&error, "server", "produce", true);
    exchange(&group, "server", MIB - KIB, 0).await;
}
