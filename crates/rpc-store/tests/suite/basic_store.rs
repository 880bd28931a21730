//! A store with only the required operations, which counts its requests and can delay them.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use async_trait::async_trait;
use rpc_store::{MemoryStore, Store, StoreError};

pub(crate) struct BasicStore {
    inner: MemoryStore,
    /// In milliseconds, used in turn.
    delays: Vec<u64>,
    requests: AtomicUsize,
}

impl BasicStore {
    pub(crate) fn new(inner: &MemoryStore, delays: &[u64]) -> Self {
        Self {
            inner: inner.clone(),
            delays: delays.to_vec(),
            requests: AtomicUsize::new(0),
        }
    }

    pub(crate) fn requests(&self) -> usize {
        self.requests.load(Ordering::Relaxed)
    }

    async fn request(&self) -> &MemoryStore {
        let number = self.requests.fetch_add(1, Ordering::Relaxed);
        if let Some(turn) = number.checked_rem(self.delays.len()) {
            tokio::time::sleep(Duration::from_millis(self.delays[turn])).await;
        }
        &self.inner
    }
}

#[async_trait]
impl Store for BasicStore {
    async fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.request().await.set(key, value).await
    }

    async fn get(&self, key: &str) -> Result<Vec<u8>, StoreError> {
        self.request().await.get(key).await
    }

    async fn add(&self, key: &str, amount: i64) -> Result<i64, StoreError> {
        self.request().await.add(key, amount).await
    }

    async fn compare_set(&self, key: &str, old: &[u8], new: &[u8]) -> Result<Vec<u8>, StoreError> {
        self.request().await.compare_set(key, old, new).await
    }

    async fn check(&self, keys: &[&str]) -> Result<bool, StoreError> {
        self.request().await.check(keys).await
    }

    async fn wait(&self, keys: &[&str], timeout: Option<Duration>) -> Result<(), StoreError> {
        self.request().await.wait(keys, timeout).await
    }

    async fn delete_key(&self, key: &str) -> Result<bool, StoreError> {
        self.request().await.delete_key(key).await
    }

    async fn num_keys(&self) -> Result<u64, StoreError> {
        self.request().await.num_keys().await
    }

    fn timeout(&self) -> Duration {
        self.inner.timeout()
    }

    fn set_timeout(&self, timeout: Duration) {
        self.inner.set_timeout(timeout);
    }
}

#[tokio::test]
async fn the_default_operations_work_over_the_required_ones() {
    let store = BasicStore::new(&MemoryStore::new(), &[]);
    store.multi_set(&[("a", b"x"), ("b", b"")]).await.unwrap();
    for key in ["a", "b", "c"] {
        store.append(key, b"x").await.unwrap();
    }
    let values = store.multi_get(&["a", "b", "c"]).await.unwrap();
    assert_eq!(values, [&b"xx"[..], b"x", b"x"]);

    let mut first = store.barrier("gate", 2, None);
    assert!(futures::poll!(&mut first).is_pending());
    tokio::try_join!(store.barrier("gate", 2, None), first).unwrap();

    assert!(!store.has_extended_api());
    let refused = store.queue_push("q", b"").await;
    assert!(matches!(refused, Err(StoreError::Unsupported { .. })));
}
