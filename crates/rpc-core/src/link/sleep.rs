//! The flag by which one side of a queue asks the other for a wake-up, without missing one.
//!
//! The sleeper raises the flag and then looks at the queue once more. The other side changes the
//! queue and then looks at the flag. Each has a full fence between its two steps, so at least one
//! of them sees what the other did.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// A trait, so that the loom model runs this very code on its own atomics. All writes are swaps, since
/// loom does not keep a plain store from coming between the two halves of a swap.
pub(super) trait SleepFlag {
    /// The caller must look at the queue again before it sleeps.
    fn raise(&self);

    fn lower(&self);

    /// Called after changing the queue. True, once for each raise, if the sleeper must be woken.
    fn claim(&self) -> bool;
}

macro_rules! implement {
    ($($atomic:ident)::+) => {
        impl SleepFlag for $($atomic)::+::AtomicU32 {
            #[inline]
            fn raise(&self) {
                self.swap(1, Relaxed);
                $($atomic)::+::fence(SeqCst); // pairs with the fence in `claim`
            }

            #[inline]
            fn lower(&self) {
                self.swap(0, Relaxed);
            }

            #[inline]
            fn claim(&self) -> bool {
                $($atomic)::+::fence(SeqCst); // pairs with the fence in `raise`
                self.load(Relaxed) != 0 && self.swap(0, Relaxed) != 0
            }
        }
    };
}

implement!(std::sync::atomic);
#[cfg(all(test, tensor_rpc_loom))]
implement!(loom::sync::atomic);
