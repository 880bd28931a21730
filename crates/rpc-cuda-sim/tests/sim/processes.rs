//! What the stand-in checks between processes.

use std::io::{self, BufRead, BufReader};
use std::process::{Child, Stdio};

use cudarc::driver::sys::CUresult;
use rpc_cuda_sim::rig::{Gpu, Memory, PEER_PASSED, given_handle, peer_command, run_peer};
use rpc_cuda_sim::{POISON, Peers, Setup, Sim, with_stand_in};

use crate::{devices, expect_violation, on_gpu};

/// In the first process, returns memory and a peer that has it open. The peer does not return
/// until its input ends, and then gets the memory alone.
fn share(gpu: &Gpu) -> (Memory, Option<Child>) {
    if let Some(handle) = given_handle() {
        let memory = gpu.open(handle).unwrap();
        println!("\nopened at {}", memory.address());
        assert_eq!(io::stdin().lines().count(), 0);
        return (memory, None);
    }
    let (memory, stream) = (gpu.memory(4096), gpu.stream());
    stream.fill(memory, 7);
    stream.synchronize();
    let mut command = peer_command(memory.export().unwrap());
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut peer = command.spawn().unwrap();
    let mut lines = BufReader::new(peer.stdout.as_mut().unwrap()).lines();
    let address = lines.find_map(|line| line.ok()?.strip_prefix("opened at ")?.parse().ok());
    assert!(address.is_some_and(|address: u64| address != memory.address()));
    (memory, Some(peer))
}

#[test]
fn freeing_before_the_importer_closes_is_reported_by_both() {
    on_gpu(|gpu| {
        let (memory, peer) = share(gpu);
        let Some(mut peer) = peer else {
            let read = gpu.stream().read(memory.part(0, 4));
            memory.close();
            expect_violation("cuIpcCloseMemHandle: exported memory was freed");
            return assert_eq!(read, [POISON; 4]);
        };
        memory.free();
        expect_violation("cuMemFree_v2: exported memory was freed");
        drop(peer.stdin.take());
        assert_eq!(peer.wait().unwrap().code(), Some(PEER_PASSED));
    });
}

#[test]
fn freeing_after_the_importer_died_is_allowed() {
    on_gpu(|gpu| {
        let (memory, peer) = share(gpu);
        let mut peer = peer.expect("the peer is killed before it returns");
        peer.kill().unwrap();
        memory.free();
        peer.wait().unwrap();
        Sim::from_env().unwrap().assert_clean();
    });
}

#[test]
fn a_stale_or_damaged_handle_does_not_open() {
    on_gpu(|gpu| {
        if let Some(handle) = given_handle() {
            return assert_eq!(gpu.open(handle), Err(CUresult::CUDA_ERROR_INVALID_HANDLE));
        }
        let memory = gpu.memory(4096);
        let handle = memory.export().unwrap();
        let mut damaged = handle;
        damaged.reserved[25] ^= 1;
        run_peer(peer_command(damaged));
        memory.free();
        run_peer(peer_command(handle));
    });
}

#[test]
fn memory_is_matched_by_gpu_not_by_ordinal() {
    let setup = Setup {
        peers: Peers::None,
        ..devices(2)
    };
    with_stand_in(setup.clone(), || {
        let gpu = Gpu::new(0);
        if let Some(handle) = given_handle() {
            let unsupported = CUresult::CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
            assert_eq!(gpu.open(handle), Err(unsupported));
            return Gpu::new(1).open(handle).unwrap().close();
        }
        let visible = Some(vec![1, 0]);
        let mut peer = peer_command(gpu.memory(4096).export().unwrap());
        peer.envs(Sim::from_env().unwrap().env(&Setup { visible, ..setup }));
        run_peer(peer);
    });
}
