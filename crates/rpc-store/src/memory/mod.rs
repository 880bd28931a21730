//! The in-memory store, which is also the engine under the store server.

mod op;
mod table;

use std::{collections::VecDeque, fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
use parking_lot::Mutex;

use self::table::{Event, Table};
pub(crate) use self::{
    op::{Answer, Op},
    table::number,
};
use crate::{
    Store, StoreError, limits,
    store::{borrow_keys, within},
    timeout::Timeout,
};

/// A store in this process's memory. A clone shares the data and has its own timeout.
#[derive(Clone)]
pub struct MemoryStore {
    table: Arc<Mutex<Table>>,
    timeout: Timeout,
}

/// Removes a waiter however its wait ends.
struct Watch<'a> {
    table: &'a Mutex<Table>,
    key: &'a str,
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        self.table.lock().unwatch(self.key);
    }
}

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self {
            table: Arc::default(),
            timeout: Timeout::default(),
        }
    }

    /// How many operations are blocked right now.
    pub fn num_waiters(&self) -> usize {
        self.table.lock().num_waiters()
    }

    /// Waits until every key is `ready`, and then runs `finish` under the same lock.
    async fn when<T>(
        &self,
        keys: &[&str],
        event: Event,
        timeout: Duration,
        ready: impl Fn(&Table, &str) -> bool,
        finish: impl FnOnce(&mut Table) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        let waiting = async {
            loop {
                let (_watch, woken) = {
                    let mut table = self.table.lock();
                    let Some(key) = keys.iter().find(|key| !ready(&table, key)) else {
                        return finish(&mut table);
                    };
                    // Enabled under the lock, so no write falls between the look and the wait.
                    let mut woken = Box::pin(table.watch(key, event).notified_owned());
                    woken.as_mut().enable();
                    let table = &*self.table;
                    (Watch { table, key }, woken)
                };
                woken.await;
            }
        };
        within(timeout, waiting).await.unwrap_or_else(|| {
            let table = self.table.lock();
            let mut missing = keys.to_vec();
            missing.retain(|key| !ready(&table, key));
            let keys = if missing.is_empty() { keys } else { &missing };
            let keys = keys.iter().map(|&key| key.to_owned()).collect();
            Err(StoreError::TimedOut { keys, timeout })
        })
    }

    pub(crate) async fn get_within(
        &self,
        keys: &[&str],
        timeout: Duration,
    ) -> Result<Vec<Vec<u8>>, StoreError> {
        limits::check(keys, &[])?;
        let ready = |table: &Table, key: &str| table.values.contains_key(key);
        self.when(keys, Event::Change, timeout, ready, |table| {
            let values: Vec<&[u8]> = keys.iter().map(|&key| &*table.values[key]).collect();
            limits::check(&[], &values)?;
            Ok(values.into_iter().map(<[u8]>::to_vec).collect())
        })
        .await
    }

    pub(crate) async fn pop_within(
        &self,
        key: &str,
        block: bool,
        timeout: Duration,
    ) -> Result<Vec<u8>, StoreError> {
        limits::check(&[key], &[])?;
        let ready = |table: &Table, key: &str| !block || table.queue_len(key) > 0;
        self.when(&[key], Event::Item, timeout, ready, |table| {
            let item = table.pop(key);
            item.ok_or_else(|| StoreError::QueueEmpty { key: key.into() })
        })
        .await
    }

    /// The caller has held the operation's sizes to its own limits.
    pub(crate) fn apply(&self, op: &Op<'_>) -> Result<Answer, StoreError> {
        op.apply(&mut self.table.lock())
    }

    pub(crate) fn has_all(&self, keys: &[&str]) -> bool {
        let table = self.table.lock();
        keys.iter().all(|key| table.exists(key))
    }

    pub(crate) async fn until_all_exist(
        &self,
        keys: &[&str],
        timeout: Duration,
    ) -> Result<(), StoreError> {
        self.when(keys, Event::Change, timeout, Table::exists, |_| Ok(()))
            .await
    }

    pub(crate) async fn until_count(
        &self,
        key: &str,
        count: i64,
        timeout: Duration,
    ) -> Result<(), StoreError> {
        let reached = |table: &Table, key: &str| table.number(key) >= Some(count);
        self.when(&[key], Event::Change, timeout, reached, |_| Ok(()))
            .await
    }

    /// Undoes a pop.
    pub(crate) fn restore(&self, key: &str, item: &[u8]) -> Result<(), StoreError> {
        limits::check(&[key], &[item])?;
        self.table.lock().push(key, item, VecDeque::push_front);
        Ok(())
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").finish_non_exhaustive()
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.multi_set(&[(key, value)]).await
    }

    async fn get(&self, key: &str) -> Result<Vec<u8>, StoreError> {
        Ok(self.multi_get(&[key]).await?.remove(0))
    }

    async fn add(&self, key: &str, amount: i64) -> Result<i64, StoreError> {
        limits::check(&[key], &[])?;
        self.table.lock().add(key, amount)
    }

    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Vec<u8>, StoreError> {
        limits::check(&[key], &[expected, desired])?;
        Ok(self.table.lock().compare_set(key, expected, desired))
    }

    async fn check(&self, keys: &[&str]) -> Result<bool, StoreError> {
        limits::check(keys, &[])?;
        Ok(self.has_all(keys))
    }

    async fn wait(&self, keys: &[&str], timeout: Option<Duration>) -> Result<(), StoreError> {
        limits::check(keys, &[])?;
        let timeout = timeout.unwrap_or(self.timeout());
        self.until_all_exist(keys, timeout).await
    }

    async fn delete_key(&self, key: &str) -> Result<bool, StoreError> {
        limits::check(&[key], &[])?;
        Ok(self.table.lock().values.remove(key).is_some())
    }

    async fn num_keys(&self) -> Result<u64, StoreError> {
        Ok(self.table.lock().values.len() as u64)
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
        limits::check(&[key], &[value])?;
        self.table.lock().append(key, value)
    }

    async fn multi_get(&self, keys: &[&str]) -> Result<Vec<Vec<u8>>, StoreError> {
        self.get_within(keys, self.timeout()).await
    }

    async fn multi_set(&self, entries: &[(&str, &[u8])]) -> Result<(), StoreError> {
        limits::check_entries(entries)?;
        let mut table = self.table.lock();
        for (key, value) in entries {
            table.set(key, value.to_vec());
        }
        Ok(())
    }

    async fn list_keys(&self) -> Result<Vec<String>, StoreError> {
        let mut keys: Vec<String> = self.table.lock().values.keys().cloned().collect();
        limits::check(&borrow_keys(&keys), &[])?;
        keys.sort_unstable();
        Ok(keys)
    }

    async fn queue_push(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        limits::check(&[key], &[value])?;
        self.table.lock().push(key, value, VecDeque::push_back);
        Ok(())
    }

    async fn queue_pop(&self, key: &str, block: bool) -> Result<Vec<u8>, StoreError> {
        self.pop_within(key, block, self.timeout()).await
    }

    async fn queue_len(&self, key: &str) -> Result<u64, StoreError> {
        limits::check(&[key], &[])?;
        Ok(self.table.lock().queue_len(key) as u64)
    }

    async fn barrier(
        &self,
        key: &str,
        world_size: u32,
        timeout: Option<Duration>,
    ) -> Result<(), StoreError> {
        self.add(key, 1).await?;
        let timeout = timeout.unwrap_or(self.timeout());
        self.until_count(key, world_size.into(), timeout).await
    }
}
