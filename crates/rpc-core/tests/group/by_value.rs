//! Invariant 6, for values: a tensor passes as it was at the call, and a call cut short never runs.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use rpc_core::{CallErrorKind, DType, Storage, Tensor, Transport, function};
use rpc_testkit::{
    Group, KIB, MIB, Usage, event, fails, on_every_link, pair, pattern, scenario, settled, until,
};

use crate::functions::{
    Gate, assert_answers, echo, echo_after, exchange, note_with, proxied_pair, successor,
};

on_every_link!(
    a_write_after_the_call_does_not_reach_the_handler,
    a_handlers_write_does_not_reach_the_caller,
    a_write_to_a_reply_does_not_reach_the_handlers_copy,
    foreign_memory_is_read_at_the_call_even_if_the_call_must_queue,
    a_foreign_owner_is_released_after_the_call,
    shared_zeros_are_zero_and_pass_by_value,
);

const LENS: [usize; 3] = [64, 100 * KIB, 9 * MIB];

async fn a_write_after_the_call_does_not_reach_the_handler(transport: Transport) {
    let group = pair(transport).await;
    let send = |len| {
        let mut x = pattern::tensor(len, 0);
        let reply = group.call("server", echo_after("gate".into(), x.clone()));
        x.as_bytes_mut().unwrap().fill(0);
        (len, reply)
    };
    let sent = LENS.map(send);
    Gate("gate").open();
    for (len, reply) in sent {
        assert!(pattern::matches(&reply.await.unwrap(), len, 0), "{len}");
    }
}

#[function]
fn wipe(mut x: Tensor) -> Result<Tensor> {
    x.as_bytes_mut()?.fill(0);
    Ok(x)
}

async fn a_handlers_write_does_not_reach_the_caller(transport: Transport) {
    let group = pair(transport).await;
    for len in LENS {
        // The received one lies in the link's own memory, from where it could be handed back.
        for x in [
            pattern::tensor(len, 1),
            exchange(&group, "server", len, 0).await,
        ] {
            let wiped = group.call("server", wipe(x.clone())).await.unwrap();
            assert!(wiped.as_bytes().unwrap() == vec![0; len]);
            assert!(pattern::matches(&x, len, 1), "{len}");
        }
    }
}

/// Keeps `x`, and answers with it and with the tensor kept before.
#[function]
fn keep_latest(x: Tensor) -> (Tensor, Option<Tensor>) {
    static KEPT: Mutex<Option<Tensor>> = Mutex::new(None);
    (x.clone(), KEPT.lock().unwrap().replace(x))
}

async fn a_write_to_a_reply_does_not_reach_the_handlers_copy(transport: Transport) {
    let group = pair(transport).await;
    for len in LENS {
        let keep = |x| group.call("server", keep_latest(x));
        let (mut reply, _) = keep(pattern::tensor(len, 0)).await.unwrap();
        reply.as_bytes_mut().unwrap().fill(0);
        let (_, kept) = keep(reply).await.unwrap();
        assert!(pattern::matches(&kept.unwrap(), len, 0), "{len}");
    }
}

#[allow(unsafe_code)]
async fn foreign_memory_is_read_at_the_call_even_if_the_call_must_queue(transport: Transport) {
    let builder = Group::on(transport).driver(|driver| driver.call_window(KIB));
    let group = builder.workers(["server"]).linked().await;
    let mut sent = Vec::new();
    for len in LENS {
        let mut owner = vec![0u8; len];
        let memory = NonNull::new(owner.as_mut_ptr()).unwrap();
        // SAFETY: `owner` keeps `len` bytes at `memory` alive, and moving it does not move them.
        let storage = unsafe { Storage::from_raw_parts(memory, len, owner) };
        let x = Tensor::from_storage(storage, DType::U8, &[len], &[1], 0).unwrap();
        for seed in 0..4 {
            let bytes = pattern::bytes(len, seed);
            // SAFETY: `x` keeps the memory alive, and it may change between calls.
            unsafe { memory.as_ptr().copy_from(bytes.as_ptr(), len) };
            let reply = group.call("server", echo_after("gate".into(), x.clone()));
            sent.push((len, seed, reply));
        }
    }
    Gate("gate").open();
    for (len, seed, reply) in sent {
        assert!(
            pattern::matches(&reply.await.unwrap(), len, seed),
            "{len} {seed}"
        );
    }
}

async fn a_foreign_owner_is_released_after_the_call(transport: Transport) {
    let group = pair(transport).await;
    for len in LENS {
        let owner: Arc<[u8]> = pattern::bytes(len, 0).into();
        let storage = Storage::from_owner(owner.clone());
        let x = Tensor::from_storage(storage, DType::U8, &[len - 3], &[1], 3).unwrap();
        group
            .call("server", successor(x, len - 3, 3))
            .await
            .unwrap();
        until("the owner's release", || Arc::strong_count(&owner) == 1).await;
    }
}

async fn shared_zeros_are_zero_and_pass_by_value(transport: Transport) {
    let group = pair(transport).await;
    // Each length comes twice, so that the second may get a used block.
    for len in LENS.repeat(2) {
        let mut x = group
            .shared_zeros("server", DType::U8, &[len])
            .await
            .unwrap();
        assert!(x.as_bytes().unwrap() == vec![0; len]);
        x.as_bytes_mut()
            .unwrap()
            .copy_from_slice(&pattern::bytes(len, 0));
        group.call("server", wipe(x.clone())).await.unwrap();
        assert!(pattern::matches(&x, len, 0));
        group.call("server", successor(x, len, 0)).await.unwrap();
    }
}

#[test]
fn a_shared_block_with_one_owner_moves_there_and_back_with_no_copy() {
    scenario(async {
        let group = pair(Transport::SharedMemory).await;
        let mut x = group
            .shared_zeros("server", DType::U8, &[4 * MIB])
            .await
            .unwrap();
        x.as_bytes_mut()
            .unwrap()
            .copy_from_slice(&pattern::bytes(4 * MIB, 0));
        assert!(Usage::is_shared_memory(x.as_bytes().unwrap()));
        let address = x.as_bytes().unwrap().as_ptr();
        let back = group.call("server", echo(x)).await.unwrap();
        assert!(pattern::matches(&back, 4 * MIB, 0));
        assert_eq!(back.as_bytes().unwrap().as_ptr(), address);
    });
}

#[test]
fn a_call_that_ends_in_mid_send_never_runs() {
    scenario(async {
        for expires in [false, true] {
            let group = proxied_pair().linked().await;
            group.proxy.hold_after(MIB);
            let mut call = note_with("ran".into(), pattern::tensor(64 * MIB, 0));
            if expires {
                call = call.timeout(Duration::from_secs(2));
            }
            let reply = group.call("server", call);
            until("the transfer to be held", || group.proxy.held() > 0).await;
            if expires {
                fails!(reply.await, CallErrorKind::TimedOut);
            } else {
                drop(reply);
            }
            assert_answers(&group, "server").await;
            group.proxy.heal();
            exchange(&group, "server", 64 * MIB, 0).await;
            assert_eq!(settled(|| event::count("ran")).await, 0);
            group.finish().await;
        }
    });
}

#[test]
fn the_owner_of_foreign_memory_is_let_go_before_the_call_returns() {
    rpc_testkit::scenario(async {
        for transport in Transport::ALL {
            let group = pair(transport).await;
            let owner: std::sync::Arc<[u8]> = vec![7; 32 * MIB].into();
            let storage = Storage::from_owner(owner.clone());
            let x = Tensor::from_storage(storage, DType::U8, &[owner.len()], &[1], 0).unwrap();
            let reply = group.call("server", crate::functions::echo(x));
            assert_eq!(std::sync::Arc::strong_count(&owner), 1);
            assert!(reply.await.unwrap().as_bytes().unwrap() == &owner[..]);
        }
    });
}
