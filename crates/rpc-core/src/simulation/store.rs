//! One host's way to the store, on which requests and answers take time.

use std::time::Duration;

use async_trait::async_trait;
use rpc_store::{MemoryStore, Store, StoreError};

use super::Host;
use super::world::{latency, wait_out};

pub(super) struct DistantStore(pub(super) Host, pub(super) MemoryStore);

impl DistantStore {
    async fn request<T>(&self, operation: impl Future<Output = T>) -> T {
        self.travel().await;
        let answer = operation.await;
        self.travel().await;
        answer
    }

    async fn travel(&self) {
        wait_out(|world| world.store_down_until).await;
        self.0.pause(latency() / 4).await;
        if self.0.has_crashed() {
            std::future::pending::<()>().await;
        }
    }
}

#[async_trait]
impl Store for DistantStore {
    async fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.request(self.1.set(key, value)).await
    }

    async fn get(&self, key: &str) -> Result<Vec<u8>, StoreError> {
        self.request(self.1.get(key)).await
    }

    async fn add(&self, key: &str, amount: i64) -> Result<i64, StoreError> {
        self.request(self.1.add(key, amount)).await
    }

    async fn compare_set(&self, key: &str, old: &[u8], new: &[u8]) -> Result<Vec<u8>, StoreError> {
        self.request(self.1.compare_set(key, old, new)).await
    }

    async fn check(&self, keys: &[&str]) -> Result<bool, StoreError> {
        self.request(self.1.check(keys)).await
    }

    async fn wait(&self, keys: &[&str], timeout: Option<Duration>) -> Result<(), StoreError> {
        self.request(self.1.wait(keys, timeout)).await
    }

    async fn delete_key(&self, key: &str) -> Result<bool, StoreError> {
        self.request(self.1.delete_key(key)).await
    }

    async fn num_keys(&self) -> Result<u64, StoreError> {
        self.request(self.1.num_keys()).await
    }

    fn timeout(&self) -> Duration {
        self.1.timeout()
    }

    fn set_timeout(&self, timeout: Duration) {
        self.1.set_timeout(timeout);
    }
}
