//! A worker that runs out of address space, memory or descriptors gets an error or the next link, and
//! never a signal.

use std::fs::File;
use std::sync::Arc;

use rpc_core::store::MemoryStore;
use rpc_core::{Agent, CallErrorKind, DType, Tensor, Transport, function};
use rpc_testkit::{GIB, Group, MIB, Worker, fails, pair, reserve_port, scenario};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::functions::{add, assert_answers, echo, exchange, guest_of};

/// For this process, and those that it starts.
pub(crate) fn cap(resource: Resource, limit: usize) {
    let (current, maximum) = (Some(limit as u64), Some(limit as u64));
    setrlimit(resource, Rlimit { current, maximum }).unwrap();
}

/// That field of `/proc/self/statm`, in bytes.
fn mapped(field: usize) -> usize {
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
    statm
        .split(' ')
        .nth(field)
        .unwrap()
        .parse::<usize>()
        .unwrap()
        * rustix::param::page_size()
}

/// Leaves this process `room` bytes of address space beyond what it has.
fn limit_address_space(room: usize) {
    cap(Resource::As, mapped(0) + room);
}

/// Leaves it `room` bytes of private memory.
#[function]
fn limit_memory(room: usize) {
    cap(Resource::Data, mapped(5) + room);
}

async fn server_on_either_link() -> Group {
    let server = Worker::named("server").set("TENSOR_RPC_TRANSPORTS", "shm,tcp");
    Group::builder().worker(server).start().await
}

async fn assert_tcp_takes_over(group: &Group, remedy: &str) {
    exchange(group, "server", 8 * MIB, 0).await;
    let link = group.link("server").unwrap();
    let [(Transport::SharedMemory, reason)] = &link.fallbacks[..] else {
        panic!("{link:?}")
    };
    assert_eq!(link.transport, Transport::Tcp);
    assert!(reason.contains("TENSOR_RPC_SHARED_MEMORY_SIZE"), "{reason}");
    assert!(reason.contains(remedy), "{reason}");
}

#[test]
fn with_little_address_space_the_next_link_is_used_and_the_reason_names_the_setting() {
    scenario(async {
        limit_address_space(8 * GIB);
        let group = server_on_either_link().await;
        // Less than the pool would like to reserve.
        limit_address_space(GIB * 3 / 4);
        assert_tcp_takes_over(&group, "ulimit -v").await;
    });
}

#[test]
fn with_a_limit_on_file_size_the_next_link_is_used_and_the_reason_names_the_setting() {
    scenario(async {
        cap(Resource::Fsize, GIB);
        assert_tcp_takes_over(&server_on_either_link().await, "ulimit -f").await;
    });
}

#[test]
fn a_receiver_with_no_memory_for_a_tensor_fails_that_call_alone() {
    scenario(async {
        let group = pair(Transport::Tcp).await;
        group.call("server", limit_memory(48 * MIB)).await.unwrap();
        let call = echo(Tensor::zeros(DType::U8, &[64 * MIB]).unwrap());
        let error = fails!(
            group.call("server", call).await,
            CallErrorKind::OutOfMemory(_)
        );
        assert!(!error.may_have_run());
        exchange(&group, "server", 4 * MIB, 0).await;
    });
}

#[function]
fn length(text: String) -> usize {
    text.len()
}

#[test]
fn a_receiver_with_memory_for_only_one_copy_of_a_string_fails_that_call_alone() {
    scenario(async {
        let group = pair(Transport::Tcp).await;
        group.call("server", limit_memory(48 * MIB)).await.unwrap();
        let call = group.call("server", length("x".repeat(30 * MIB)));
        fails!(call.await, CallErrorKind::OutOfMemory(_));
        assert_answers(&group, "server").await;
    });
}

/// From now on, this system call fails in this process whenever the argument at `index` is `value`.
#[allow(unsafe_code)]
fn refuse(call: libc::c_long, (index, value): (u32, i32), errno: i32) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k: u32, jf| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, offset, 0);
    let skip_unless = |value, steps| step(BPF_JMP | BPF_JEQ, value, steps);
    let mut steps = [
        load(0),
        skip_unless(call as u32, 3),
        load(16 + 8 * index),
        skip_unless(value as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | errno as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let (len, filter) = (steps.len() as u16, steps.as_mut_ptr());
    let program = libc::sock_fprog { len, filter };
    let (mode, all_threads) = (
        libc::SECCOMP_SET_MODE_FILTER,
        libc::SECCOMP_FILTER_FLAG_TSYNC,
    );
    // SAFETY: the one pointer is to a whole program, which the system copies.
    unsafe {
        assert_eq!(
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize),
            0
        );
        assert_eq!(
            libc::syscall(libc::SYS_seccomp, mode, all_threads, &raw const program),
            0
        );
    }
}

const POPULATE: (u32, i32) = (2, libc::MADV_POPULATE_WRITE);

/// A call that went through would have used pages without asking, which raises SIGBUS if there are none.
async fn assert_large_calls_fail(group: &Group) {
    for len in [MIB, MIB, 16 * MIB, 16 * MIB] {
        let call = echo(Tensor::zeros(DType::U8, &[len]).unwrap());
        fails!(
            group.call("server", call).await,
            CallErrorKind::OutOfMemory(_)
        );
        assert_answers(group, "server").await;
    }
}

#[test]
fn a_call_fails_each_time_that_the_system_refuses_its_shared_pages() {
    scenario(async {
        let group = pair(Transport::SharedMemory).await;
        refuse(libc::SYS_madvise, POPULATE, libc::ENOMEM);
        assert_large_calls_fail(&group).await;
    });
}

#[test]
fn a_kernel_that_cannot_populate_a_mapping_is_asked_for_the_pages_in_another_way() {
    scenario(async {
        let group = pair(Transport::SharedMemory).await;
        refuse(libc::SYS_madvise, POPULATE, libc::EINVAL);
        exchange(&group, "server", MIB / 4, 0).await;
        refuse(libc::SYS_fallocate, (1, 0), libc::ENOSPC);
        assert_large_calls_fail(&group).await;
    });
}

/// Tries `attempt` with no descriptor left, then with one, and so on until it works.
async fn with_ever_more_descriptors<T, E: ToString>(attempt: impl AsyncFn() -> Result<T, E>) -> T {
    cap(Resource::Nofile, 128);
    let mut taken = Vec::new();
    for left in 0..40 {
        taken.extend(std::iter::from_fn(|| File::open("/dev/null").ok()));
        taken.truncate(taken.len() - left);
        match attempt().await.map_err(|error| error.to_string()) {
            Ok(_) if left == 0 => panic!("it needs no descriptor"),
            Ok(value) => return value,
            Err(error) => assert!(
                error.contains("Too many open files"),
                "with {left} left: {error}"
            ),
        }
    }
    panic!("it never worked");
}

#[test]
fn joining_is_an_error_wherever_the_descriptors_run_out() {
    scenario(async {
        let alone = || {
            Agent::builder("alone")
                .world_size(1)
                .store(Arc::new(MemoryStore::new()))
        };
        let agent = with_ever_more_descriptors(async || alone().join().await).await;
        assert_answers(&agent, "alone").await;
    });
}

#[test]
fn dialling_is_an_error_wherever_the_descriptors_run_out_and_works_once_they_are_back() {
    scenario(async {
        let master = reserve_port();
        let _host = Worker::named("host").ranked(0, 2, master).spawn();
        let agent = guest_of(master)
            .transports([Transport::SharedMemory])
            .join()
            .await
            .unwrap();
        let sum = with_ever_more_descriptors(async || agent.call("host", add(1, 2)).await).await;
        assert_eq!(sum, 3);
    });
}
