//! Whether any other process still maps a shared file.
//!
//! Each side holds a read lock through a file description of its own. A mapping keeps its description
//! open, so the lock lasts for as long as that process, or any child that it forked, can read the file.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};

/// Opens a description of our own for a file that the peer has passed to us.
pub(super) fn reopen(file: OwnedFd) -> OwnedFd {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    // With one description between them, neither side ever sees the other, and so neither clears up.
    File::options()
        .read(true)
        .write(true)
        .open(path)
        .map_or(file, OwnedFd::from)
}

pub(super) fn announce(file: &OwnedFd) {
    lock(file, libc::F_OFD_SETLK, libc::F_RDLCK);
}

/// `None` if the system cannot tell.
pub(super) fn others_remain(file: &OwnedFd) -> Option<bool> {
    Some(lock(file, libc::F_OFD_GETLK, libc::F_WRLCK)? != libc::F_UNLCK)
}

/// Sets or tests a lock on the whole file, and yields the kind that the system reports back.
fn lock(file: &OwnedFd, command: libc::c_int, kind: libc::c_int) -> Option<libc::c_int> {
    // SAFETY: all zeros is a valid `flock`, which covers the whole file.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = kind as libc::c_short;
    // SAFETY: both commands take a pointer to one `flock`.
    let status = unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) };
    (status == 0).then_some(lock.l_type.into())
}
