//! A worker with little address space: shared memory fails on first use, and TCP takes over.

use rpc_core::Transport;
use rpc_testkit::{GIB, Group, MIB, Worker, scenario};

use crate::functions::exchange;

/// Leaves this process `room` bytes of address space beyond what it has.
#[allow(unsafe_code)]
fn limit_address_space(room: usize) {
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
    let pages: usize = statm.split(' ').next().unwrap().parse().unwrap();
    // SAFETY: it has no preconditions.
    let size = (pages * unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize + room) as u64;
    let limit = libc::rlimit {
        rlim_cur: size,
        rlim_max: size,
    };
    // SAFETY: the pointer is to a whole `rlimit`.
    let status = unsafe { libc::setrlimit(libc::RLIMIT_AS, &raw const limit) };
    assert_eq!(status, 0);
}

#[test]
fn the_next_link_is_used_and_the_reason_names_the_setting() {
    scenario(async {
        limit_address_space(8 * GIB);
        let server = Worker::named("server").set("TENSOR_RPC_TRANSPORTS", "shm,tcp");
        let group = Group::builder().worker(server).start().await;
        // Less than the pool would like to reserve.
        limit_address_space(GIB * 3 / 4);
        exchange(&group, "server", 8 * MIB, 0).await;
        let link = group.link("server").unwrap();
        let [(Transport::SharedMemory, reason)] = &link.fallbacks[..] else {
            panic!("{link:?}")
        };
        assert_eq!(link.transport, Transport::Tcp);
        assert!(reason.contains("TENSOR_RPC_SHARED_MEMORY_SIZE"), "{reason}");
    });
}
