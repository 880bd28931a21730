//! The `Store` trait: the operations of PyTorch's c10d store, with the same meanings.

use std::time::Duration;

use async_trait::async_trait;

use crate::StoreError;

/// How long a new store's blocking operations wait.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

/// A key-value store that a group of workers shares.
///
/// A timeout of zero means none. Dropping an operation's future is safe: a write may or may not
/// have happened, and a wait leaves nothing behind.
///
/// To bring your own store, write the required methods; the roster needs no others.
///
/// ```
/// use rpc_store::{MemoryStore, Store};
///
/// # #[tokio::main] async fn main() -> Result<(), rpc_store::StoreError> {
/// let store = MemoryStore::new();
/// store.add("epoch", 3).await?;
/// assert_eq!(store.get("epoch").await?, b"3");
/// # Ok(()) }
/// ```
#[async_trait]
pub trait Store: Send + Sync + 'static {
    /// Writes a value, and wakes those who wait for the key.
    async fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError>;

    /// Reads a value, waiting up to the store's timeout for the key to exist.
    async fn get(&self, key: &str) -> Result<Vec<u8>, StoreError>;

    /// Adds to a number kept as ASCII decimal, and returns the sum. A missing key counts as 0.
    async fn add(&self, key: &str, amount: i64) -> Result<i64, StoreError>;

    /// Writes `desired` if the value is `expected`, and returns the value now stored.
    ///
    /// A missing key matches an empty `expected`. Otherwise it stays missing, and `expected`
    /// is returned.
    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Vec<u8>, StoreError>;

    /// Whether every key has a value or a non-empty queue. Does not wait.
    async fn check(&self, keys: &[&str]) -> Result<bool, StoreError>;

    /// Waits until [`check`](Self::check) would be true, up to `timeout` or else the store's.
    async fn wait(&self, keys: &[&str], timeout: Option<Duration>) -> Result<(), StoreError>;

    /// Removes a key's value, and says whether it had one.
    async fn delete_key(&self, key: &str) -> Result<bool, StoreError>;

    /// Counts the keys that have values. Queues are not counted.
    async fn num_keys(&self) -> Result<u64, StoreError>;

    /// How long this handle's blocking operations wait.
    fn timeout(&self) -> Duration;

    /// Changes [`timeout`](Self::timeout) for operations that start later.
    fn set_timeout(&self, timeout: Duration);

    /// Whether `append`, `multi_get` and `multi_set` are each one atomic request.
    fn has_extended_api(&self) -> bool {
        false
    }

    /// Adds bytes to the end of a value, creating the key if needed.
    ///
    /// The default is built on `compare_set`, which has no success flag: two equal appends that
    /// race can count as one. The built-in stores append atomically.
    async fn append(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        let mut current = match self.check(&[key]).await? {
            true => self.get(key).await?,
            false => Vec::new(),
        };
        loop {
            let desired = [&current, value].concat();
            let stored = self.compare_set(key, &current, &desired).await?;
            current = match stored {
                _ if stored == desired => return Ok(()),
                _ if stored == current => Vec::new(), // the key was deleted meanwhile
                other => other,
            };
        }
    }

    /// Waits for all the keys, and returns their values in order.
    async fn multi_get(&self, keys: &[&str]) -> Result<Vec<Vec<u8>>, StoreError> {
        futures::future::try_join_all(keys.iter().map(|key| self.get(key))).await
    }

    /// Writes several values.
    async fn multi_set(&self, entries: &[(&str, &[u8])]) -> Result<(), StoreError> {
        for (key, value) in entries {
            self.set(key, value).await?;
        }
        Ok(())
    }

    /// The keys that have values, sorted.
    async fn list_keys(&self) -> Result<Vec<String>, StoreError> {
        unsupported("list_keys")
    }

    /// Adds an item to the back of a queue. Queues and values do not share keys.
    async fn queue_push(&self, _key: &str, _value: &[u8]) -> Result<(), StoreError> {
        unsupported("queue_push")
    }

    /// Takes the oldest item of a queue. If there is none, waits up to the store's timeout when
    /// `block` is set, and otherwise fails with [`StoreError::QueueEmpty`].
    ///
    /// A pop that is dropped or times out loses no item.
    async fn queue_pop(&self, _key: &str, _block: bool) -> Result<Vec<u8>, StoreError> {
        unsupported("queue_pop")
    }

    /// Counts the items in a queue.
    async fn queue_len(&self, _key: &str) -> Result<u64, StoreError> {
        unsupported("queue_len")
    }

    /// Counts this caller in, and waits for `world_size` callers. A key serves one barrier.
    async fn barrier(
        &self,
        key: &str,
        world_size: u32,
        timeout: Option<Duration>,
    ) -> Result<(), StoreError> {
        let open = format!("{key}/open");
        if self.add(key, 1).await? >= i64::from(world_size) {
            return self.set(&open, b"1").await;
        }
        self.wait(&[&open], timeout).await
    }
}

fn unsupported<T>(operation: &'static str) -> Result<T, StoreError> {
    Err(StoreError::Unsupported { operation })
}

/// How long a store may take to answer an operation with this timeout, before it counts as lost.
pub(crate) fn answer_limit(timeout: Duration) -> Duration {
    const GRACE: Duration = Duration::from_secs(5);
    match timeout.is_zero() {
        true => timeout,
        false => timeout.saturating_add(GRACE),
    }
}

/// Runs `work` for at most `timeout`, where zero means no limit.
pub(crate) async fn within<T>(timeout: Duration, work: impl Future<Output = T>) -> Option<T> {
    match timeout.is_zero() {
        true => Some(work.await),
        false => tokio::time::timeout(timeout, work).await.ok(),
    }
}

/// Borrows owned keys in the form that the operations take.
pub(crate) fn borrow_keys(keys: &[String]) -> Vec<&str> {
    keys.iter().map(String::as_str).collect()
}
