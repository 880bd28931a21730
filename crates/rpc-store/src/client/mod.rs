//! The client of the stores that cannot run our blocking operations for us.
//!
//! Each of them is a [`Backend`], which performs what never waits and tells when a key appears.

mod blocking;

use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;

use self::blocking::Session;
use crate::{
    Store, StoreError,
    limits::Limits,
    memory::{Answer, Op},
    timeout::Timeout,
};

#[async_trait]
pub(crate) trait Backend: Send + Sync + 'static {
    /// Where the store is, as errors show it.
    fn address(&self) -> &str;

    fn limits(&self) -> Limits;

    /// The operation is within the limits, and names at least one key if it takes any.
    async fn perform(&self, op: &Op<'_>) -> Result<Answer, StoreError>;

    /// Resolves when `key` has a value or a queue, or sooner.
    async fn appears(&self, key: &str) -> Result<(), StoreError>;
}

/// A client of a `tcp://`, `file://` or `etcd://` store.
///
/// Operations do not hold each other up. A clone shares the connection or file, and has its own
/// timeout.
#[derive(Clone)]
pub struct StoreClient {
    session: Arc<Session>,
    timeout: Timeout,
}

impl StoreClient {
    pub(crate) fn new(backend: Arc<dyn Backend>) -> Self {
        Self {
            session: Arc::new(Session::new(backend)),
            timeout: Timeout::default(),
        }
    }

    /// How many operations of this client and its clones are blocked right now.
    pub fn num_waiters(&self) -> usize {
        self.session.num_waiters()
    }

    async fn perform(&self, op: Op<'_>) -> Result<Answer, StoreError> {
        self.session.perform(&op, self.timeout()).await
    }
}

impl fmt::Debug for StoreClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "StoreClient({})", self.session.address())
    }
}

#[async_trait]
impl Store for StoreClient {
    async fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.multi_set(&[(key, value)]).await
    }

    async fn get(&self, key: &str) -> Result<Vec<u8>, StoreError> {
        Ok(self.multi_get(&[key]).await?.remove(0))
    }

    async fn add(&self, key: &str, amount: i64) -> Result<i64, StoreError> {
        Ok(self.perform(Op::Add(key, amount)).await?.number)
    }

    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Vec<u8>, StoreError> {
        let mut stored = self.perform(Op::CompareSet(key, expected, desired)).await?;
        Ok(stored.items.remove(0))
    }

    async fn check(&self, keys: &[&str]) -> Result<bool, StoreError> {
        Ok(self.perform(Op::Check(keys.to_vec())).await?.is_yes())
    }

    async fn wait(&self, keys: &[&str], timeout: Option<Duration>) -> Result<(), StoreError> {
        let (check, timeout) = (Op::Check(keys.to_vec()), timeout.unwrap_or(self.timeout()));
        let waited = self.session.until(&check, keys, timeout, Answer::is_yes);
        waited.await.map(drop)
    }

    async fn delete_key(&self, key: &str) -> Result<bool, StoreError> {
        Ok(self.perform(Op::Delete(key)).await?.is_yes())
    }

    async fn num_keys(&self) -> Result<u64, StoreError> {
        Ok(self.perform(Op::Count).await?.number as u64)
    }

    fn timeout(&self) -> Duration {
        self.timeout.get()
    }

    fn set_timeout(&self, timeout: Duration) {
        self.timeout.set(timeout);
    }

    fn has_extended_api(&self) -> bool {
        true
    }

    async fn append(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.perform(Op::Append(key, value)).await.map(drop)
    }

    async fn multi_get(&self, keys: &[&str]) -> Result<Vec<Vec<u8>>, StoreError> {
        let (get, timeout) = (Op::Get(keys.to_vec()), self.timeout());
        let waited = self.session.until(&get, keys, timeout, Answer::is_yes);
        Ok(waited.await?.items)
    }

    async fn multi_set(&self, entries: &[(&str, &[u8])]) -> Result<(), StoreError> {
        self.perform(Op::Set(entries.to_vec())).await.map(drop)
    }

    async fn list_keys(&self) -> Result<Vec<String>, StoreError> {
        let listed = self.perform(Op::List).await?.items.into_iter();
        // Other clients may write keys that are not text, which ours could never name.
        let mut keys: Vec<_> = listed.flat_map(String::from_utf8).collect();
        keys.sort_unstable();
        Ok(keys)
    }

    async fn queue_push(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.perform(Op::Push(key, value)).await.map(drop)
    }

    async fn queue_pop(&self, key: &str, block: bool) -> Result<Vec<u8>, StoreError> {
        self.session.pop(key, block, self.timeout()).await
    }

    async fn queue_len(&self, key: &str) -> Result<u64, StoreError> {
        Ok(self.perform(Op::Len(key)).await?.number as u64)
    }

    async fn barrier(
        &self,
        key: &str,
        world_size: u32,
        timeout: Option<Duration>,
    ) -> Result<(), StoreError> {
        let size = i64::from(world_size);
        self.perform(Op::Arrive(key, size)).await?;
        let full = |count: &Answer| crate::memory::number(&count.items[0]) >= Some(size);
        let (get, timeout) = (Op::Get(vec![key]), timeout.unwrap_or(self.timeout()));
        self.session.until(&get, &[key], timeout, full).await?;
        Ok(())
    }
}
