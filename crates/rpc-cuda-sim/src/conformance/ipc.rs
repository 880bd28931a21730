//! Legacy IPC. A check that needs a second process runs again there, and is given a handle.

use cudarc::driver::sys;

use super::second_gpu;
use crate::rig::{Gpu, given_handle, ok, peer_command, run_peer};

super::checks! {
    another_process_reads_and_writes_exported_memory,
    opens_of_one_handle_are_counted,
    a_process_cannot_open_its_own_handle,
    pool_memory_cannot_be_exported,
    a_reused_address_gets_a_new_handle,
    another_device_opens_a_handle_if_it_is_a_peer,
}

/// Smaller allocations may share a block, which IPC would expose whole.
const LEN: usize = 2 << 20;

fn another_process_reads_and_writes_exported_memory(gpu: &Gpu) {
    let stream = gpu.stream();
    if let Some(handle) = given_handle() {
        let memory = gpu.open(handle).unwrap();
        assert_eq!(stream.read(memory.part(LEN - 4, 4)), [7; 4]);
        stream.fill(memory.part(1000, 2), 9);
        stream.synchronize();
        return memory.close();
    }
    let memory = gpu.memory(LEN);
    stream.fill(memory, 7);
    stream.synchronize();
    run_peer(peer_command(memory.export().unwrap()));
    assert_eq!(stream.read(memory.part(999, 4)), [7, 9, 9, 7]);
    memory.free();
}

fn opens_of_one_handle_are_counted(gpu: &Gpu) {
    let Some(handle) = given_handle() else {
        return run_peer(peer_command(gpu.memory(LEN).export().unwrap()));
    };
    let (stream, memory) = (gpu.stream(), gpu.open(handle).unwrap());
    assert_eq!(gpu.open(handle), Ok(memory));
    memory.close();
    stream.fill(memory, 7);
    assert_eq!(stream.read(memory.part(0, 4)), [7; 4]);
    memory.close();
}

fn a_process_cannot_open_its_own_handle(gpu: &Gpu) {
    let handle = gpu.memory(LEN).export().unwrap();
    assert!(gpu.open(handle).is_err());
    gpu.stream().synchronize();
}

fn pool_memory_cannot_be_exported(gpu: &Gpu) {
    let stream = gpu.stream();
    let memory = stream.pool_memory(LEN);
    stream.synchronize();
    assert!(memory.export().is_err());
}

fn a_reused_address_gets_a_new_handle(gpu: &Gpu) {
    let handles = [(); 2].map(|()| {
        let memory = gpu.memory(LEN);
        let handle = memory.export().unwrap();
        memory.free();
        handle.reserved
    });
    assert_ne!(handles[0], handles[1]);
}

fn another_device_opens_a_handle_if_it_is_a_peer(first: &Gpu) {
    let Some(handle) = given_handle() else {
        let handle = first.memory(LEN).export().unwrap();
        second_gpu();
        return run_peer(peer_command(handle));
    };
    let (second, mut is_peer) = (second_gpu(), 0);
    // SAFETY: the result goes to a local.
    ok(unsafe { sys::cuDeviceCanAccessPeer(&mut is_peer, 1, 0) });
    assert_eq!(second.open(handle).is_ok(), is_peer == 1);
}
