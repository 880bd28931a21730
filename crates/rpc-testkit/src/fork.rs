//! Runs a closure in a forked child, as a data loader would.
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};

use rustix::process::{Pid, WaitOptions, waitpid};

use crate::usage::Usage;

/// A forked child. It stays in the scenario's process group, and ends with it.
pub struct Forked(Pid);

/// Forks. The child runs `body` and exits; it must not take a lock that another thread may hold.
pub fn fork(body: impl FnOnce()) -> Forked {
    // SAFETY: the child runs only `body`, for which the C library keeps `malloc` usable, and
    // leaves by `_exit`.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0, "fork failed");
    if let Some(child) = Pid::from_raw(pid) {
        return Forked(child);
    }
    let panicked = catch_unwind(AssertUnwindSafe(body)).is_err();
    // SAFETY: `_exit` has no preconditions, and runs none of the parent's exit handlers.
    unsafe { libc::_exit(panicked.into()) }
}

impl Forked {
    /// What the child takes from the system.
    pub fn usage(&self) -> Usage {
        Usage::of(self.0.as_raw_pid() as u32)
    }

    /// Waits for the child, and panics unless its closure returned.
    pub fn join(self) {
        let ended = waitpid(Some(self.0), WaitOptions::empty()).expect("a child");
        let status = ended.and_then(|(_, status)| status.exit_status());
        assert_eq!(status, Some(0), "the forked child failed");
    }
}
