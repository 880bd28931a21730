//! When a long wait says what it is waiting for.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

const LATEST_FIRST: Duration = Duration::from_secs(10);
const LONGEST_GAP: Duration = Duration::from_secs(60);

/// Falls due well within a wait's timeout, and then at growing intervals.
pub(crate) struct Reminder {
    due: Instant,
    gap: Duration,
}

impl Reminder {
    pub(crate) fn new(timeout: Duration) -> Self {
        let gap = (timeout / 3).clamp(Duration::from_millis(100), LATEST_FIRST);
        let due = Instant::now() + gap;
        Self { due, gap }
    }

    /// True once each time that it has fallen due.
    pub(crate) fn is_due(&mut self) -> bool {
        let is_due = Instant::now() >= self.due;
        if is_due {
            self.gap = LONGEST_GAP.min(self.gap * 2);
            self.due = Instant::now() + self.gap;
        }
        is_due
    }

    /// Waits until it falls due. Cancel-safe.
    pub(crate) async fn tick(&mut self) {
        while !self.is_due() {
            sleep_until(self.due).await;
        }
    }
}
