//! When this process may not call the driver: after a fork, and while it exits.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rpc_core::device::DeviceError;

use crate::Result;

/// How long the end of the process waits for other threads to leave the driver.
const PATIENCE: Duration = Duration::from_secs(1);

static FORKED: AtomicBool = AtomicBool::new(false);
static EXITING: AtomicBool = AtomicBool::new(false);
static VISITS: AtomicUsize = AtomicUsize::new(0);

/// Whether this process was forked from one that had loaded the driver. If so it must not call the
/// driver, or take a lock of this crate: the thread that held it may be gone.
pub(crate) fn is_forked() -> bool {
    FORKED.load(Ordering::Relaxed)
}

pub(super) fn ensure_not_forked() -> Result<()> {
    const WHY: &str = "CUDA cannot be used in a process that was forked after it was first used: \
                       start a new program instead, or fork earlier";
    match is_forked() {
        true => Err(DeviceError::Unavailable(WHY.to_owned())),
        false => Ok(()),
    }
}

pub(super) fn watch_forks() -> Result<(), String> {
    extern "C" fn in_child() {
        FORKED.store(true, Ordering::Relaxed);
    }
    // SAFETY: the handler only stores to an atomic.
    match unsafe { libc::pthread_atfork(None, None, Some(in_child)) } {
        0 => Ok(()),
        _ => Err("there is no memory for a fork handler".to_owned()),
    }
}

/// Keeps the driver from tearing itself down under this crate's threads, which are often still closing
/// a link's memory when `main` returns. Exit handlers run last to first, so call it after the driver has
/// installed its own.
pub(super) fn watch_exit() {
    extern "C" fn at_exit() {
        EXITING.store(true, Ordering::SeqCst); // pairs with the load in `Visit::begin`
        let deadline = Instant::now() + PATIENCE;
        while !is_forked() && VISITS.load(Ordering::SeqCst) > 0 && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    }
    // SAFETY: the handler does not unwind. If there is no room for it, the exit is merely unguarded.
    unsafe { libc::atexit(at_exit) };
}

/// Leave to call the driver.
pub(super) struct Visit(());

impl Visit {
    pub(super) fn begin() -> Result<Self> {
        ensure_not_forked()?;
        VISITS.fetch_add(1, Ordering::SeqCst); // pairs with the load in `at_exit`
        let visit = Self(());
        match EXITING.load(Ordering::SeqCst) {
            true => Err(DeviceError::Unavailable(
                "the process is exiting".to_owned(),
            )),
            false => Ok(visit),
        }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        VISITS.fetch_sub(1, Ordering::SeqCst);
    }
}
