//! The timeout of one handle to a store.

use std::{fmt, time::Duration};

use parking_lot::Mutex;

use crate::DEFAULT_TIMEOUT;

/// A clone starts with the same value, and changes apart from it.
pub(crate) struct Timeout(Mutex<Duration>);

impl Timeout {
    pub(crate) fn get(&self) -> Duration {
        *self.0.lock()
    }

    pub(crate) fn set(&self, timeout: Duration) {
        *self.0.lock() = timeout;
    }
}

impl Default for Timeout {
    fn default() -> Self {
        Self(Mutex::new(DEFAULT_TIMEOUT))
    }
}

impl Clone for Timeout {
    fn clone(&self) -> Self {
        Self(Mutex::new(self.get()))
    }
}

impl fmt::Debug for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
