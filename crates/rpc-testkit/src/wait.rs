//! Waits on conditions, with time limits.

use std::thread;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

/// How often a condition is looked at.
pub(crate) const POLL: Duration = Duration::from_millis(5);
/// How long a condition may take where no invariant states a limit.
const PATIENCE: Duration = Duration::from_secs(45);

/// Awaits `future`, and panics naming `what` if that takes longer than `limit`.
pub async fn within<T>(limit: Duration, what: &str, future: impl Future<Output = T>) -> T {
    let outcome = timeout(limit, future).await;
    outcome.unwrap_or_else(|_| panic!("waited {limit:?} in vain for: {what}"))
}

/// Waits until `condition` holds, and panics naming `what` if it never does.
pub async fn until(what: &str, condition: impl FnMut() -> bool) {
    until_within(PATIENCE, what, condition).await;
}

/// [`until`] with a stated limit.
pub async fn until_within(limit: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let holds = async {
        while !condition() {
            sleep(POLL).await;
        }
    };
    within(limit, what, holds).await;
}

/// [`until`] for code that may block its thread.
pub fn until_blocking(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "waited in vain for: {what}");
        thread::sleep(POLL);
    }
}

/// What `read` gives once it has not changed for half a second.
///
/// This is for showing that something does not happen, which no event can mark.
pub async fn settled<T: PartialEq>(mut read: impl FnMut() -> T) -> T {
    let (mut value, mut since) = (read(), Instant::now());
    until("a value to settle", || {
        let latest = read();
        if latest != value {
            (value, since) = (latest, Instant::now());
        }
        since.elapsed() > Duration::from_millis(500)
    })
    .await;
    value
}
