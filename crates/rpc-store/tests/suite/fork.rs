//! A forked child holds none of our sockets.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    env,
    os::{
        fd::{AsRawFd, RawFd},
        unix::net::UnixDatagram,
    },
    thread,
};

use rpc_store::{CloseOnFork, Store};

use crate::fixture::{connect, rerun, serve};

/// The descriptors that are IPv4 sockets. Calls only async-signal-safe functions.
fn network_sockets() -> impl Iterator<Item = RawFd> {
    (0..256).filter(|&fd| family(fd) == Some(libc::AF_INET))
}

fn family(fd: RawFd) -> Option<i32> {
    let mut len = size_of::<libc::sockaddr_storage>() as libc::socklen_t;
    // SAFETY: zeros are a valid `sockaddr_storage`, and `len` is its size.
    unsafe {
        let mut address: libc::sockaddr_storage = std::mem::zeroed();
        let found = libc::getsockname(fd, (&raw mut address).cast(), &mut len) == 0;
        found.then_some(address.ss_family.into())
    }
}

fn holds_in_child(condition: impl FnOnce() -> bool) -> bool {
    let mut status = -1;
    // SAFETY: the child runs `condition`, which is async-signal-safe, and exits.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(i32::from(!condition())),
            child => assert!(child > 0 && libc::waitpid(child, &mut status, 0) == child),
        }
    }
    status == 0
}

/// Forks as late as an exit handler would, and expects the child to have this many sockets.
struct ForksLast(usize);

impl Drop for ForksLast {
    fn drop(&mut self) {
        assert!(holds_in_child(|| network_sockets().count() == self.0));
    }
}

thread_local!(static LAST: Cell<Option<ForksLast>> = const { Cell::new(None) });

#[tokio::test]
async fn a_forked_child_loses_our_sockets_and_keeps_the_rest() {
    // In a process of its own, where no other test has sockets.
    if env::var_os("TEST_FORKS").is_none() {
        let mut alone = rerun("fork::a_forked_child_loses_our_sockets_and_keeps_the_rest");
        let output = alone.env("TEST_FORKS", "1").output().unwrap();
        return assert_eq!(String::from_utf8_lossy(&output.stderr), "checked");
    }
    let inherited = network_sockets().count();
    let server = serve().await;
    let client = connect(&server).await;
    assert_eq!(network_sockets().count(), inherited + 3);

    let freed = CloseOnFork::open(UnixDatagram::unbound)
        .unwrap()
        .as_raw_fd();
    let users = UnixDatagram::unbound().unwrap();
    assert_eq!(users.as_raw_fd(), freed);

    assert!(holds_in_child(|| network_sockets().count() == inherited));
    assert!(holds_in_child(|| family(freed) == Some(libc::AF_UNIX)));
    let exiting = thread::spawn(move || {
        // Locals are destroyed last to first, so this one outlives any that a fork makes.
        LAST.set(Some(ForksLast(inherited)));
        holds_in_child(|| true)
    });
    assert!(exiting.join().unwrap());
    client.set("k", b"v").await.unwrap();
    assert_eq!(connect(&server).await.get("k").await.unwrap(), b"v");
    eprint!("checked");
}
