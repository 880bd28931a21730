//! The sizes that the built-in stores accept.

use crate::StoreError;

/// The longest key, in bytes, with any prefix.
pub const MAX_KEY_BYTES: usize = 4096;
/// The largest value or queue item, in bytes, in memory and over `grpc://`.
pub const MAX_VALUE_BYTES: usize = 64 << 20;
/// The most keys that one operation may name or list there.
pub const MAX_BATCH_KEYS: usize = 1 << 20;
/// The most bytes of keys and values in one request or reply there.
pub const MAX_BATCH_BYTES: usize = 256 << 20;

/// What one kind of store takes in one operation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) value_bytes: usize,
    pub(crate) batch_keys: usize,
    pub(crate) batch_bytes: usize,
}

const IN_MEMORY: Limits = Limits {
    value_bytes: MAX_VALUE_BYTES,
    batch_keys: MAX_BATCH_KEYS,
    batch_bytes: MAX_BATCH_BYTES,
};

pub(crate) fn at_most(what: &str, size: usize, limit: usize) -> Result<(), StoreError> {
    if size <= limit {
        return Ok(());
    }
    Err(StoreError::TooLarge {
        what: what.to_owned(),
        size: size as u64,
        limit: limit as u64,
    })
}

impl Limits {
    pub(crate) fn check_value_len(&self, len: usize) -> Result<(), StoreError> {
        at_most("the value's length in bytes", len, self.value_bytes)
    }

    /// Checks all that one request or reply carries.
    pub(crate) fn check(&self, keys: &[&str], values: &[&[u8]]) -> Result<(), StoreError> {
        at_most("the number of keys", keys.len(), self.batch_keys)?;
        let mut total = 0usize;
        for key in keys {
            at_most("the key's length in bytes", key.len(), MAX_KEY_BYTES)?;
            total = total.saturating_add(key.len());
        }
        for value in values {
            self.check_value_len(value.len())?;
            total = total.saturating_add(value.len());
        }
        at_most("the operation's size in bytes", total, self.batch_bytes)
    }

    pub(crate) fn check_entries(&self, entries: &[(&str, &[u8])]) -> Result<(), StoreError> {
        let (keys, values): (Vec<_>, Vec<_>) = entries.iter().copied().unzip();
        self.check(&keys, &values)
    }
}

pub(crate) fn check_value_len(len: usize) -> Result<(), StoreError> {
    IN_MEMORY.check_value_len(len)
}

pub(crate) fn check(keys: &[&str], values: &[&[u8]]) -> Result<(), StoreError> {
    IN_MEMORY.check(keys, values)
}

pub(crate) fn check_entries(entries: &[(&str, &[u8])]) -> Result<(), StoreError> {
    IN_MEMORY.check_entries(entries)
}
