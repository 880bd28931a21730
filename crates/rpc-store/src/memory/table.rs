//! The in-memory store's values and queues, and the waiters on each key.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use tokio::sync::Notify;

use crate::{StoreError, limits};

/// A value as a number, or `None` if it is something else.
pub(crate) fn number(value: &[u8]) -> Option<i64> {
    str::from_utf8(value).ok()?.trim().parse().ok()
}

/// What a blocked operation waits for on its key.
#[derive(Clone, Copy)]
pub(super) enum Event {
    /// Any write or push. Wakes every such waiter.
    Change,
    /// An item to take. Wakes one waiter, and `Notify` passes the turn on if that one is dropped.
    Item,
}

#[derive(Default)]
struct Waiters {
    count: usize,
    change: Arc<Notify>,
    item: Arc<Notify>,
}

#[derive(Default)]
pub(super) struct Table {
    pub(super) values: HashMap<String, Vec<u8>>,
    /// Holds no empty queue.
    queues: HashMap<String, VecDeque<Vec<u8>>>,
    /// Holds only keys that somebody waits for.
    waiters: HashMap<String, Waiters>,
}

impl Table {
    pub(super) fn exists(&self, key: &str) -> bool {
        self.values.contains_key(key) || self.queues.contains_key(key)
    }

    pub(super) fn set(&mut self, key: &str, value: Vec<u8>) {
        match self.values.get_mut(key) {
            Some(stored) => *stored = value,
            None => drop(self.values.insert(key.to_owned(), value)),
        }
        self.changed(key);
    }

    pub(super) fn append(&mut self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        limits::check_value_len(self.values.get(key).map_or(0, Vec::len) + value.len())?;
        let stored = self.values.entry(key.to_owned()).or_default();
        stored.extend_from_slice(value);
        self.changed(key);
        Ok(())
    }

    /// The key's value as a number, or `None` if it is something else.
    pub(super) fn number(&self, key: &str) -> Option<i64> {
        match self.values.get(key) {
            Some(value) => number(value),
            None => Some(0),
        }
    }

    pub(super) fn add(&mut self, key: &str, amount: i64) -> Result<i64, StoreError> {
        let sum = self
            .number(key)
            .ok_or_else(|| StoreError::NotANumber { key: key.into() })?
            .checked_add(amount)
            .ok_or_else(|| StoreError::Overflow { key: key.into() })?;
        self.set(key, sum.to_string().into_bytes());
        Ok(sum)
    }

    pub(super) fn compare_set(&mut self, key: &str, expected: &[u8], desired: &[u8]) -> Vec<u8> {
        match self.values.get(key) {
            Some(current) if current != expected => current.clone(),
            None if !expected.is_empty() => expected.to_vec(),
            _ => {
                self.set(key, desired.to_vec());
                desired.to_vec()
            }
        }
    }

    /// Adds an item at the end that `insert` chooses.
    pub(super) fn push(
        &mut self,
        key: &str,
        item: &[u8],
        insert: fn(&mut VecDeque<Vec<u8>>, Vec<u8>),
    ) {
        insert(self.queues.entry(key.into()).or_default(), item.to_vec());
        self.changed(key);
        if let Some(waiters) = self.waiters.get(key) {
            waiters.item.notify_one();
        }
    }

    pub(super) fn pop(&mut self, key: &str) -> Option<Vec<u8>> {
        let queue = self.queues.get_mut(key)?;
        let item = queue.pop_front();
        if queue.is_empty() {
            self.queues.remove(key);
        }
        item
    }

    pub(super) fn queue_len(&self, key: &str) -> usize {
        self.queues.get(key).map_or(0, VecDeque::len)
    }

    fn changed(&self, key: &str) {
        if let Some(waiters) = self.waiters.get(key) {
            waiters.change.notify_waiters();
        }
    }

    /// Adds a waiter, which must later call [`unwatch`](Self::unwatch).
    pub(super) fn watch(&mut self, key: &str, event: Event) -> Arc<Notify> {
        let waiters = self.waiters.entry(key.to_owned()).or_default();
        waiters.count += 1;
        match event {
            Event::Change => waiters.change.clone(),
            Event::Item => waiters.item.clone(),
        }
    }

    pub(super) fn unwatch(&mut self, key: &str) {
        if let Some(waiters) = self.waiters.get_mut(key) {
            waiters.count -= 1;
            if waiters.count == 0 {
                self.waiters.remove(key);
            }
        }
    }

    pub(super) fn num_waiters(&self) -> usize {
        self.waiters.values().map(|waiters| waiters.count).sum()
    }
}
