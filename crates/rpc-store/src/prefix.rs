//! A wrapper that gives its user a corner of another store.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;

use crate::{Store, StoreError, store::borrow_keys};

/// A store whose keys are `prefix/key` in another.
///
/// As in c10d, `num_keys` counts the whole inner store, and the timeout is the inner store's.
/// Errors show keys with their prefix.
#[derive(Clone)]
pub struct PrefixStore {
    prefix: String,
    inner: Arc<dyn Store>,
}

impl PrefixStore {
    /// Wraps `inner`.
    pub fn new(prefix: impl Into<String>, inner: Arc<dyn Store>) -> Self {
        let prefix = prefix.into() + "/";
        Self { prefix, inner }
    }

    fn key(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    fn keys(&self, keys: &[&str]) -> Vec<String> {
        keys.iter().map(|key| self.key(key)).collect()
    }
}

#[async_trait]
impl Store for PrefixStore {
    async fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.inner.set(&self.key(key), value).await
    }

    async fn get(&self, key: &str) -> Result<Vec<u8>, StoreError> {
        self.inner.get(&self.key(key)).await
    }

    async fn add(&self, key: &str, amount: i64) -> Result<i64, StoreError> {
        self.inner.add(&self.key(key), amount).await
    }

    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Vec<u8>, StoreError> {
        let key = self.key(key);
        self.inner.compare_set(&key, expected, desired).await
    }

    async fn check(&self, keys: &[&str]) -> Result<bool, StoreError> {
        self.inner.check(&borrow_keys(&self.keys(keys))).await
    }

    async fn wait(&self, keys: &[&str], timeout: Option<Duration>) -> Result<(), StoreError> {
        let keys = self.keys(keys);
        self.inner.wait(&borrow_keys(&keys), timeout).await
    }

    async fn delete_key(&self, key: &str) -> Result<bool, StoreError> {
        self.inner.delete_key(&self.key(key)).await
    }

    async fn num_keys(&self) -> Result<u64, StoreError> {
        self.inner.num_keys().await
    }

    fn timeout(&self) -> Duration {
        self.inner.timeout()
    }

    fn set_timeout(&self, timeout: Duration) {
        self.inner.set_timeout(timeout);
    }

    fn has_extended_api(&self) -> bool {
        self.inner.has_extended_api()
    }

    async fn append(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.inner.append(&self.key(key), value).await
    }

    async fn multi_get(&self, keys: &[&str]) -> Result<Vec<Vec<u8>>, StoreError> {
        self.inner.multi_get(&borrow_keys(&self.keys(keys))).await
    }

    async fn multi_set(&self, entries: &[(&str, &[u8])]) -> Result<(), StoreError> {
        let (keys, values): (Vec<_>, Vec<_>) = entries.iter().copied().unzip();
        let keys = self.keys(&keys);
        let entries: Vec<_> = borrow_keys(&keys).into_iter().zip(values).collect();
        self.inner.multi_set(&entries).await
    }

    async fn list_keys(&self) -> Result<Vec<String>, StoreError> {
        let keys = self.inner.list_keys().await?;
        let ours = keys.iter().filter_map(|key| key.strip_prefix(&self.prefix));
        Ok(ours.map(str::to_owned).collect())
    }

    async fn queue_push(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.inner.queue_push(&self.key(key), value).await
    }

    async fn queue_pop(&self, key: &str, block: bool) -> Result<Vec<u8>, StoreError> {
        self.inner.queue_pop(&self.key(key), block).await
    }

    async fn queue_len(&self, key: &str) -> Result<u64, StoreError> {
        self.inner.queue_len(&self.key(key)).await
    }

    async fn barrier(
        &self,
        key: &str,
        world_size: u32,
        timeout: Option<Duration>,
    ) -> Result<(), StoreError> {
        let key = self.key(key);
        self.inner.barrier(&key, world_size, timeout).await
    }
}
