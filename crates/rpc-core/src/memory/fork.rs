//! What happens to our memory when the process forks.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::pool;

static GENERATION: AtomicUsize = AtomicUsize::new(0);

/// Held across `fork`, so that the child finds no lock taken by a thread that it lacks.
struct Held {
    pool: pool::Locked,
    #[cfg(memfd)]
    blocks: super::registry::Fork,
}

thread_local! {
    /// With no destructor it is there for exit handlers too, which run after a thread's destructors.
    static HELD: Cell<Option<ManuallyDrop<Held>>> = const { Cell::new(None) };
}

/// How many forks lie between the first process and this one.
#[inline]
pub(crate) fn generation() -> usize {
    GENERATION.load(Ordering::Relaxed)
}

/// Installs the handlers, once.
pub(crate) fn watch() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        // SAFETY: the handlers take no arguments and do not unwind.
        let status = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        assert_eq!(status, 0, "no memory for fork handlers");
    });
}

extern "C" fn before() {
    // With no agent running, nothing else clears up after earlier children.
    #[cfg(memfd)]
    super::registry::release_retired();
    HELD.set(Some(ManuallyDrop::new(Held {
        pool: pool::lock(),
        #[cfg(memfd)]
        blocks: super::registry::Fork::prepare(),
    })));
}

extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    if let Some(mut held) = HELD.take().map(ManuallyDrop::into_inner) {
        held.pool.forked();
        #[cfg(memfd)]
        held.blocks.in_child();
    }
}

#[cfg(test)]
mod tests {
    use rpc_testkit::{fork, scenario_blocking};

    use super::*;

    struct ForksLast;

    impl Drop for ForksLast {
        fn drop(&mut self) {
            fork(|| assert_eq!(generation(), 1)).join();
        }
    }

    thread_local!(static LAST: ForksLast = const { ForksLast });

    #[test]
    fn a_thread_may_fork_while_it_exits() {
        scenario_blocking(|| {
            watch();
            let exiting = std::thread::spawn(|| {
                // Locals are destroyed last to first, so this one outlives any that a fork makes.
                LAST.with(|_| ());
                fork(|| ()).join();
            });
            exiting.join().unwrap();
        });
    }
}
