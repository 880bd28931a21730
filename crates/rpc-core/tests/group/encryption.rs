//! Invariant 13's encryption, as someone on the way sees it.

use rpc_core::{CallErrorKind, Encryption, Tensor, Transport};
use rpc_testkit::{
    Direction, Group, KIB, MIB, Worker, event, fails, pair, scenario, scenario_encrypted, settled,
};

use crate::bad_input::assert_hangs_up_on;
use crate::functions::{Gate, assert_answers, assert_recovers, echo, note, proxied_pair};

const WORDS: &[u8] = b"weights to hide.";

fn secret_tensor(len: usize) -> Tensor {
    Tensor::from_vec(WORDS.repeat(len / WORDS.len()), &[len]).unwrap()
}

/// Whether a tensor shows to the proxy: in its frame, after it, and on the lanes.
async fn shows_in_the_clear(group: &Group) -> [bool; 3] {
    let mut shows = [false; 3];
    for (shown, len) in shows.iter_mut().zip([KIB, 64 * KIB, 3 * MIB]) {
        group.proxy.record();
        let x = secret_tensor(len);
        assert!(group.call("server", echo(x.clone())).await.unwrap() == x);
        assert!(group.proxy.recorded(Direction::ToDriver).len() > len);
        *shown = group.proxy.saw(WORDS);
    }
    shows
}

#[test]
fn one_side_that_asks_for_encryption_hides_frames_and_lanes() {
    scenario(async {
        for encryption in [Encryption::Auto, Encryption::Always] {
            let server = Worker::named("server").set("TENSOR_RPC_ENCRYPTION", encryption);
            let group = Group::on(Transport::Tcp).worker(server.proxied());
            let (group, hidden) = (group.linked().await, encryption == Encryption::Always);
            assert_eq!(group.link("server").unwrap().encrypted, hidden);
            assert_eq!(shows_in_the_clear(&group).await, [!hidden; 3]);
        }
    });
}

#[test]
fn a_grpc_link_is_encrypted_even_within_a_host_unless_that_is_off() {
    scenario(async {
        for encryption in [Encryption::Auto, Encryption::Off] {
            let server = Worker::named("server").set("TENSOR_RPC_ENCRYPTION", encryption);
            let group = Group::on(Transport::Grpc).driver(|it| it.encryption(encryption));
            let group = group.worker(server.proxied()).linked().await;
            let hidden = encryption == Encryption::Auto;
            assert_eq!(group.link("server").unwrap().encrypted, hidden);
            assert_eq!(shows_in_the_clear(&group).await, [!hidden; 3]);
        }
    });
}

#[test]
fn shared_memory_is_used_and_plain_whatever_the_setting() {
    scenario_encrypted(async {
        let group = pair(Transport::SharedMemory).await;
        assert!(!group.link("server").unwrap().encrypted);
        assert_answers(&group, "server").await;
    });
}

#[test]
fn a_mismatch_fails_the_call_with_the_setting_and_sends_nothing() {
    scenario(async {
        for (ours, theirs) in [(Encryption::Off, "Always"), (Encryption::Always, " OFF ")] {
            let server = Worker::named("server").set("TENSOR_RPC_ENCRYPTION", theirs);
            let group = Group::on(Transport::Tcp).driver(|driver| driver.encryption(ours));
            let group = group.worker(server.proxied()).start().await;
            group.proxy.record();
            let outcome = group.call("server", note("a name to hide".into())).await;
            let error = fails!(outcome, CallErrorKind::Unreachable(_));
            assert!(error.to_string().contains("TENSOR_RPC_ENCRYPTION"));
            assert!(!error.may_have_run() && !group.proxy.saw(b"a name to hide"));
        }
    });
}

#[test]
fn a_flipped_bit_costs_its_link_and_is_never_delivered() {
    scenario_encrypted(async {
        let group = proxied_pair().workers(["bystander"]).linked().await;
        let bystander = Gate("gate").hold(&group, "bystander").await;
        // A record's length, a frame, a tensor after its frame, and a piece on a lane.
        for (len, at) in [(KIB, 1), (KIB, 500), (64 * KIB, 40 * KIB), (8 * MIB, MIB)] {
            for direction in [Direction::ToWorker, Direction::ToDriver] {
                let mut before = at;
                group.proxy.rewrite(direction, move |chunk| {
                    let hit = chunk.get_mut(before).map(|byte| *byte ^= 0x20).is_some();
                    before = before.saturating_sub(chunk.len());
                    hit
                });
                let outcome = group.call("server", echo(secret_tensor(len))).await;
                fails!(outcome, CallErrorKind::LinkBroken(_));
                assert_recovers(&group, "server").await;
            }
        }
        Gate("gate").open();
        bystander.await.unwrap();
    });
}

#[test]
fn a_recorded_connection_cannot_be_replayed() {
    scenario_encrypted(async {
        let group = proxied_pair().start().await;
        group.proxy.record();
        group.call("server", note("ran".into())).await.unwrap();
        let recording = group.proxy.recorded(Direction::ToWorker);
        group.proxy.cut().await;
        assert_hangs_up_on(group.address_of("server").unwrap(), &recording).await;
        assert_eq!(settled(|| event::count("ran")).await, 1);
        assert_recovers(&group, "server").await;
    });
}
