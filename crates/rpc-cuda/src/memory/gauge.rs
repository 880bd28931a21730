//! A count of bytes that cannot be left too high.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Default)]
pub(crate) struct Gauge(AtomicUsize);

/// Bytes that count until this is dropped.
pub(crate) struct Counted(&'static Gauge, usize);

impl Gauge {
    pub(crate) fn count(&'static self, bytes: usize) -> Counted {
        self.0.fetch_add(bytes, Relaxed);
        Counted(self, bytes)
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
