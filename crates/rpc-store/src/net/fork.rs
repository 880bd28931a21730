//! The list of descriptors that a forked child gives up, and the handlers that `fork` runs.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    collections::BTreeSet,
    mem::ManuallyDrop,
    os::fd::RawFd,
    sync::{Mutex, MutexGuard, Once, PoisonError},
};

type Listed = MutexGuard<'static, BTreeSet<RawFd>>;

/// The standard mutex, because a child can unlock it without touching any other lock.
static LISTED: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    /// The lock, while this thread is inside `fork`. With no destructor it is there for exit handlers too.
    static FORKING: Cell<Option<ManuallyDrop<Listed>>> = const { Cell::new(None) };
}

/// Locks the list. No `fork` happens until the guard is dropped.
pub(super) fn listed() -> Listed {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        // SAFETY: the handlers are plain functions that live as long as the process.
        let code = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        assert_eq!(code, 0, "no memory to register the fork handlers");
    });
    lock()
}

fn lock() -> Listed {
    LISTED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn take_lock() -> Option<Listed> {
    FORKING.take().map(ManuallyDrop::into_inner)
}

extern "C" fn before() {
    FORKING.set(Some(ManuallyDrop::new(lock())));
}

extern "C" fn in_parent() {
    drop(take_lock());
}

/// Puts `/dev/null` in each descriptor's place. Merely closing them would let their owners, if
/// the child drops them, close whatever had taken the numbers since.
extern "C" fn in_child() {
    let Some(listed) = take_lock() else { return };
    let Some(&first) = listed.first() else { return };
    // SAFETY: these calls are async-signal-safe, the child has no other thread, and every listed
    // descriptor is open and belongs to a `CloseOnFork`, which allows its replacement.
    unsafe {
        libc::close(first); // makes room in a process that is at its descriptor limit
        let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC);
        for &fd in listed.iter() {
            libc::dup2(null, fd);
            libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
        }
        if !listed.contains(&null) {
            libc::close(null);
        }
    }
}
