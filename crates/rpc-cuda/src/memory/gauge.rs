//! A count that cannot be left too high.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub(crate) struct Gauge(AtomicUsize);

/// An amount that counts until this is dropped.
pub(crate) struct Counted(&'static Gauge, usize);

impl Gauge {
    pub(crate) const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    pub(crate) fn count(&'static self, amount: usize) -> Counted {
        self.0.fetch_add(amount, Relaxed);
        Counted(self, amount)
    }

    pub(crate) fn read(&self) -> usize {
        self.0.load(Relaxed)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.0.fetch_sub(self.1, Relaxed);
    }
}
