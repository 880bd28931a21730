//! The sizes that the built-in stores accept.

use crate::StoreError;

/// The longest key, in bytes, with any prefix.
pub const MAX_KEY_BYTES: usize = 4096;
/// The largest value or queue item, in bytes.
pub const MAX_VALUE_BYTES: usize = 64 << 20;
/// The most keys that one operation may name or list.
pub const MAX_BATCH_KEYS: usize = 1 << 20;
/// The most bytes of keys and values in one request or reply.
pub const MAX_BATCH_BYTES: usize = 256 << 20;

fn at_most(what: &str, size: usize, limit: usize) -> Result<(), StoreError> {
    if size <= limit {
        return Ok(());
    }
    Err(StoreError::TooLarge {
        what: what.to_owned(),
        size: size as u64,
        limit: limit as u64,
    })
}

pub(crate) fn check_value_len(len: usize) -> Result<(), StoreError> {
    at_most("the value's length in bytes", len, MAX_VALUE_BYTES)
}

/// Checks all that one request or reply carries.
pub(crate) fn check(keys: &[&str], values: &[&[u8]]) -> Result<(), StoreError> {
    at_most("the number of keys", keys.len(), MAX_BATCH_KEYS)?;
    let mut total = 0usize;
    for key in keys {
        at_most("the key's length in bytes", key.len(), MAX_KEY_BYTES)?;
        total = total.saturating_add(key.len());
    }
    for value in values {
        check_value_len(value.len())?;
        total = total.saturating_add(value.len());
    }
    at_most("the operation's size in bytes", total, MAX_BATCH_BYTES)
}

pub(crate) fn check_entries(entries: &[(&str, &[u8])]) -> Result<(), StoreError> {
    let (keys, values): (Vec<_>, Vec<_>) = entries.iter().copied().unzip();
    check(&keys, &values)
}
