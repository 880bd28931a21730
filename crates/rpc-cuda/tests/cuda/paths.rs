//! Each path carries tensors, and is chosen for the right reason.

use rpc_core::{Tensor, Transport, function};
use rpc_cuda::{Stream, cuda};
use rpc_cuda_sim::{CopyKind, Fault, Peers, Setup, probe, with_stand_in};
use rpc_testkit::{Group, MIB, Worker, scenario, until};

use crate::rig::*;

/// Sends tensors of many sizes, behind a held stream, to the server's `target` and back.
fn assert_path(setup: Setup, link: Transport, server: Worker, target: u32, expected: [&str; 2]) {
    with_stand_in(setup, || {
        scenario(async {
            let group = Group::on(link).device_maps(&format!("cuda:0=server/{}", cuda(target)));
            let group = group.worker(server).linked().await;
            let lens = [0, 4, 1000, MIB + 1, 9 * MIB];
            let (mut xs, mut late) = (lens.map(|len| patterned(len, len)).to_vec(), zeros(77));
            let side = Stream::new(GPU).unwrap();
            let gate = shut(&side);
            fill(&mut late, 6, &side);
            xs.push(late);
            let reply = group.call("server", echo(xs));
            assert_eq!(round_trip(&group, zeros(0)).await.device(), GPU);
            assert!(is_patterned(
                &round_trip(&group, patterned(5, 0)).await,
                5,
                0
            ));
            gate.open();
            let mut ys = reply.await.unwrap();
            assert!(is_all(&ys.pop().unwrap(), 6));
            assert!(
                ys.into_iter()
                    .zip(lens)
                    .all(|(y, len)| is_patterned(&y, len, len))
            );

            let found = path(&group);
            let reason = found.reason.unwrap_or_default();
            assert!(
                found.path == expected[0] && reason.contains(expected[1]),
                "{reason}"
            );
            let held = || [stats().in_use, stats().in_peers, stats().pinned];
            until("all memory to be back", || held() == [0; 3]).await;
            group.finish().await;
        });
    });
}

fn server() -> Worker {
    Worker::named("server")
}

fn without_peer_access() -> Setup {
    Setup {
        peers: Peers::None,
        ..gpus(2)
    }
}

#[test]
fn within_a_process_on_one_gpu() {
    assert_path(gpus(1), Transport::Local, server(), 0, ["same process", ""]);
}

#[test]
fn within_a_process_between_gpus() {
    assert_path(gpus(2), Transport::Local, server(), 1, ["same process", ""]);
}

#[test]
fn within_a_process_without_peer_access() {
    assert_path(
        without_peer_access(),
        Transport::Local,
        server(),
        1,
        ["staged", "no peer access"],
    );
}

#[test]
fn between_processes_on_one_gpu() {
    assert_path(
        gpus(1),
        Transport::SharedMemory,
        server(),
        0,
        ["cuda ipc", ""],
    );
}

#[test]
fn between_processes_and_gpus() {
    assert_path(
        Setup {
            eager: true,
            ..gpus(2)
        },
        Transport::Tcp,
        server(),
        1,
        ["cuda ipc", ""],
    );
}

#[test]
fn between_processes_without_peer_access() {
    assert_path(
        without_peer_access(),
        Transport::Tcp,
        server(),
        1,
        ["staged", "no peer access"],
    );
}

#[test]
fn to_a_hidden_gpu_that_the_trial_cannot_reach() {
    let setup = Setup {
        visible: Some(vec![0]),
        ..without_peer_access()
    };
    let server = server().set("CUDA_VISIBLE_DEVICES", 1);
    assert_path(
        setup,
        Transport::SharedMemory,
        server,
        0,
        ["staged", "cannot reach"],
    );
}

#[test]
fn where_ipc_is_refused() {
    let setup = Setup {
        refuse_ipc: true,
        ..gpus(1)
    };
    assert_path(
        setup,
        Transport::SharedMemory,
        server(),
        0,
        ["staged", "refused CUDA IPC"],
    );
}

#[test]
fn where_the_trial_write_is_lost() {
    on_one_gpu(|| {
        scenario(async {
            let group = Group::on(Transport::SharedMemory).device_maps("cuda:0=server/cuda:0");
            let (group, x) = (group.worker(server()).linked().await, patterned(100, 0));
            // The trial's second copy reports success, and does nothing.
            probe::inject(Fault::once("cuMemcpyAsync", 0).after(1));
            assert!(is_patterned(&round_trip(&group, x).await, 100, 0));
            assert!(path(&group).reason.unwrap().contains("was lost"));
            until("the segment to be closed", || probe::report().imports == 0).await;
        });
    });
}

#[test]
fn where_ipc_is_turned_off() {
    let server = server().set("TENSOR_RPC_CUDA_IPC", " Off ");
    assert_path(
        gpus(1),
        Transport::Tcp,
        server,
        0,
        ["staged", "is off for the peer"],
    );
}

#[function]
async fn is_held(_x: Tensor) -> anyhow::Result<bool> {
    Ok(!Stream::current(GPU)?.is_done()?)
}

#[test]
fn within_a_process_a_tensor_moves_with_no_copy_and_streams_follow_it() {
    on_one_gpu(|| {
        scenario(async {
            let group = Group::on(Transport::Local).device_maps("cuda:0=server/cuda:0");
            let group = group.worker(server()).linked().await;
            let (mut x, side) = (zeros(MIB), Stream::new(GPU).unwrap());
            let (gate, place) = (shut(&side), address(&x));
            fill(&mut x, 1, &side);
            assert!(group.call("server", is_held(x.clone())).await.unwrap());
            let mut y = round_trip(&group, x).await;
            assert!(!Stream::current(GPU).unwrap().is_done().unwrap());
            fill(&mut y, 2, &Stream::new(GPU).unwrap());
            assert_eq!(address(&y), place);
            assert_eq!(probe::report().copies(CopyKind::WithinDevice).count, 0);
            gate.open();
            assert!(is_all(&y, 2));
        });
    });
}

#[test]
fn a_tensor_that_many_passing_streams_receive_does_not_keep_them_all() {
    on_one_gpu(|| {
        scenario(async {
            let group = Group::on(Transport::Local).device_maps("cuda:0=server/cuda:0");
            let (group, x) = (group.worker(server()).linked().await, patterned(8, 0));
            for _ in 0..600 {
                let _entered = Stream::new(GPU).unwrap().enter();
                assert_eq!(address(&round_trip(&group, x.clone()).await), address(&x));
            }
            assert!(probe::report().streams < 300);
        });
    });
}

#[test]
fn within_a_process_a_call_does_not_wait_for_the_memory_of_its_copy() {
    with_stand_in(gpus(2), || {
        scenario(async {
            let group = Group::on(Transport::Local).device_maps("cuda:0=server/cuda:1");
            let group = group.worker(server()).linked().await;
            round_trip(&group, zeros(1)).await;
            let x = patterned(MIB, 0);
            // An allocation keeps trying while a block is on its way back.
            let (mut leaving, side) = (zeros(1), Stream::new(GPU).unwrap());
            let gate = shut(&side);
            fill(&mut leaving, 1, &side);
            drop(leaving);
            probe::inject(Fault::always("cuMemAlloc_v2", OUT_OF_MEMORY));
            let reply = group.call("server", echo(vec![x]));
            probe::clear_faults();
            gate.open();
            assert!(is_patterned(&reply.await.unwrap()[0], MIB, 0));
        });
    });
}
