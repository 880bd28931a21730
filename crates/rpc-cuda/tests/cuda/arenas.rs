//! The life of arenas between two processes.

use std::collections::VecDeque;

use rpc_core::{CallErrorKind, Transport, function};
use rpc_cuda::{Stream, empty_cache};
use rpc_cuda_sim::{CopyKind, Setup, probe, with_stand_in};
use rpc_testkit::{Group, MIB, Worker, fails, scenario, settled, until};

use crate::rig::*;

async fn pair_with(server: Worker) -> Group {
    let group = Group::on(Transport::SharedMemory).device_maps("cuda:0=server/cuda:0");
    group.worker(server).linked().await
}

async fn pair() -> Group {
    pair_with(Worker::named("server")).await
}

/// Copies on the GPU, and calls that warm traffic must not make.
#[function]
fn counts() -> (u64, u64) {
    let slow = ["Alloc", "Free", "Ipc", "Synchronize", "Module"];
    let report = probe::report();
    let is_slow = |(call, _): &(&String, &u64)| slow.iter().any(|part| call.contains(part));
    let calls = report.calls.iter().filter(is_slow).map(|(_, count)| count);
    (report.copies(CopyKind::WithinDevice).count, calls.sum())
}

#[function]
fn keep(x: rpc_core::Tensor, seed: usize) -> (bool, usize) {
    let intact = is_patterned(&x, x.numel(), seed);
    std::mem::forget(x);
    (intact, stats().arenas)
}

#[test]
fn warm_traffic_makes_one_copy_for_each_tensor_and_no_slow_call() {
    on_one_gpu(|| {
        scenario(async {
            let (group, xs) = (pair().await, vec![patterned(4, 0), patterned(20 * MIB, 1)]);
            let both = async || {
                let own = group.call("driver", counts()).await.unwrap();
                [own, group.call("server", counts()).await.unwrap()]
            };
            drop(group.call("server", echo(xs.clone())).await.unwrap());
            let before = both().await;
            for _ in 0..20 {
                drop(group.call("server", echo(xs.clone())).await.unwrap());
            }
            assert_eq!(
                both().await,
                before.map(|(copies, slow)| (copies + 40, slow))
            );
        });
    });
}

#[test]
fn kept_tensors_never_fill_the_arena_and_a_larger_one_is_staged() {
    on_one_gpu(|| {
        scenario(async {
            let server = Worker::named("server").set("TENSOR_RPC_CUDA_ARENA_SIZE", "16 MiB");
            let group = pair_with(server).await;
            for (seed, len) in [3 * MIB, 1000, MIB]
                .into_iter()
                .cycle()
                .take(30)
                .enumerate()
            {
                let kept = group.call("server", keep(patterned(len, seed), seed)).await;
                assert!(matches!(kept.unwrap(), (true, arena) if arena <= 16 * MIB));
                assert_eq!(path(&group).reason, None, "{seed}");
            }
            assert!(
                group
                    .call("server", keep(patterned(17 * MIB, 0), 0))
                    .await
                    .unwrap()
                    .0
            );
            assert!(
                path(&group)
                    .reason
                    .unwrap()
                    .contains("TENSOR_RPC_CUDA_ARENA_SIZE")
            );
        });
    });
}

#[test]
fn a_cancelled_push_gives_its_room_back_once_its_copy_has_run() {
    on_one_gpu(|| {
        scenario(async {
            let (group, side) = (pair().await, Stream::new(GPU).unwrap());
            let (mut x, gate) = (zeros(MIB), shut(&side));
            fill(&mut x, 1, &side);
            let reply = group.call("server", echo(vec![x]));
            until("the push to have room", || stats().in_peers == MIB).await;
            drop(reply);
            assert!(is_patterned(
                &round_trip(&group, patterned(MIB, 0)).await,
                MIB,
                0
            ));
            assert_eq!(settled(|| stats().in_peers).await, MIB);
            gate.open();
            until("the room to be back", || {
                stats().in_peers + stats().in_use == 0
            })
            .await;
        });
    });
}

#[test]
fn unused_segments_are_given_back_on_request_and_when_idle() {
    on_one_gpu(|| {
        scenario(async {
            let group = pair().await;
            let small = round_trip(&group, patterned(8, 0)).await;
            drop(round_trip(&group, patterned(MIB, 0)).await);
            until("the block to be back", || stats().in_use < MIB).await;
            assert_eq!(stats().arenas, 36 * MIB);
            empty_cache(GPU).unwrap();
            until("the large segment to go", || stats().arenas == 4 * MIB).await;
            assert!(is_patterned(&small, 8, 0));
            drop(small);
            let held = || (probe::report().device_bytes, probe::report().imports);
            until("all segments to go", || held() == (0, 0)).await;
            assert!(is_patterned(
                &round_trip(&group, patterned(8, 1)).await,
                8,
                1
            ));
            assert_eq!(path(&group).path, "cuda ipc");
        });
    });
}

#[test]
fn a_segment_is_freed_only_once_its_importer_is_dead_and_its_tensors_are_gone() {
    on_one_gpu(|| {
        scenario(async {
            let heartbeat = std::time::Duration::from_secs(3);
            let group = Group::on(Transport::Tcp).device_maps("cuda:0=server/cuda:0");
            let group = group.driver(|driver| driver.heartbeat_timeout(heartbeat));
            let server = Worker::named("server").set("TENSOR_RPC_HEARTBEAT_TIMEOUT", 3);
            let group = group.worker(server).linked().await;
            let kept = group.call("server", make(8, 0)).await.unwrap();
            drop(group.call("server", make(MIB, 0)).await.unwrap());

            group.process("server").freeze();
            fails!(
                group.call("server", make(1, 0)).await,
                CallErrorKind::PeerDead(_)
            );
            until("the link to end", || stats().quarantined > 0).await;
            assert_eq!(settled(|| stats().quarantined).await, 32 * MIB);
            group.process("server").kill();
            until("the segment to be freed", || stats().quarantined == 0).await;
            assert!(is_patterned(&kept, 8, 0));
            drop(kept);
            until("the last to be freed", || probe::report().device_bytes == 0).await;
        });
    });
}

#[test]
fn a_full_device_takes_back_idle_arenas() {
    with_stand_in(
        Setup {
            memory: 64 << 20,
            ..gpus(1)
        },
        || {
            scenario(async {
                let group = pair().await;
                drop(group.call("server", make(MIB, 0)).await.unwrap());
                assert_eq!(stats().arenas, 32 * MIB);
                let large = tokio::task::spawn_blocking(|| zeros(50 * MIB))
                    .await
                    .unwrap();
                assert_eq!(stats().arenas, 0);
                let refused = group.call("server", make(20 * MIB, 0)).await.unwrap_err();
                assert!(refused.to_string().contains("cannot allocate"), "{refused}");
                assert!(is_patterned(
                    &group.call("server", make(MIB, 1)).await.unwrap(),
                    MIB,
                    1
                ));
                drop(large);
            });
        },
    );
}

#[test]
fn concurrent_calls_of_changing_sizes_keep_their_bytes_in_a_small_arena() {
    on_one_gpu(|| {
        scenario(async {
            let server = Worker::named("server").set("TENSOR_RPC_CUDA_ARENA_SIZE", "12 MiB");
            let (group, mut calls) = (pair_with(server).await, VecDeque::new());
            for seed in 0..300usize {
                let len = (seed * 0x9e37_79b9) % (2 << (seed % 22));
                let reply = group.call("server", echo(vec![patterned(len, seed)]));
                // One in seven is cancelled.
                calls.extend((seed % 7 != 0).then_some((reply, len, seed)));
                while calls.len() > 12.min(299 - seed) {
                    let (reply, len, seed) = calls.pop_front().unwrap();
                    assert!(is_patterned(&reply.await.unwrap()[0], len, seed), "{seed}");
                }
            }
            until("all memory to be back", || {
                stats().in_use + stats().in_peers == 0
            })
            .await;
        });
    });
}
