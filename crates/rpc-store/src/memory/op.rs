//! The store's operations as values, so that they can be sent, logged and replayed.

use std::collections::VecDeque;

use super::table::Table;
use crate::{StoreError, limits, limits::Limits};

/// One atomic operation that never waits. Each says what its [`Answer`] holds, if anything.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Op<'a> {
    Set(Vec<(&'a str, &'a [u8])>),
    /// The values, empty where one is missing, and 1 if none is.
    Get(Vec<&'a str>),
    /// The sum.
    Add(&'a str, i64),
    /// The value now stored, given the expected and the desired one.
    CompareSet(&'a str, &'a [u8], &'a [u8]),
    Append(&'a str, &'a [u8]),
    /// 1 if every key exists.
    Check(Vec<&'a str>),
    /// 1 if there was a value.
    Delete(&'a str),
    /// The number of values.
    Count,
    /// The keys of the values, in any order.
    List,
    Push(&'a str, &'a [u8]),
    /// The queue's oldest item, if any, and the length that it had.
    Pop(&'a str),
    /// The queue's length.
    Len(&'a str),
    /// Counts a caller in at a barrier of this size.
    Arrive(&'a str, i64),
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Answer {
    pub(crate) number: i64,
    pub(crate) items: Vec<Vec<u8>>,
}

impl Answer {
    pub(crate) fn number(number: impl Into<i64>) -> Self {
        let (number, items) = (number.into(), Vec::new());
        Self { number, items }
    }

    pub(crate) fn items(items: Vec<Vec<u8>>) -> Self {
        Self { number: 0, items }
    }

    pub(crate) fn is_yes(&self) -> bool {
        self.number != 0
    }
}

impl Op<'_> {
    pub(crate) fn writes(&self) -> bool {
        !matches!(
            self,
            Self::Get(_) | Self::Check(_) | Self::Count | Self::List | Self::Len(_)
        )
    }

    pub(crate) fn check(&self, limits: &Limits) -> Result<(), StoreError> {
        match *self {
            Self::Set(ref entries) => limits.check_entries(entries),
            Self::Get(ref keys) | Self::Check(ref keys) => limits.check(keys, &[]),
            Self::CompareSet(key, expected, desired) => limits.check(&[key], &[expected, desired]),
            Self::Append(key, value) | Self::Push(key, value) => limits.check(&[key], &[value]),
            Self::Add(key, _)
            | Self::Delete(key)
            | Self::Pop(key)
            | Self::Len(key)
            | Self::Arrive(key, _) => limits.check(&[key], &[]),
            Self::Count | Self::List => Ok(()),
        }
    }

    /// The answer, and what `key` would then hold, in a store where it holds `value`.
    pub(crate) fn rehearse(
        &self,
        key: &str,
        value: Option<Vec<u8>>,
    ) -> Result<(Answer, Option<Vec<u8>>), StoreError> {
        let mut table = Table::default();
        table.values.extend(value.map(|value| (key.into(), value)));
        Ok((self.apply(&mut table)?, table.values.remove(key)))
    }

    pub(super) fn apply(&self, table: &mut Table) -> Result<Answer, StoreError> {
        Ok(match *self {
            Self::Set(ref entries) => {
                for (key, value) in entries {
                    table.set(key, value.to_vec());
                }
                Answer::default()
            }
            Self::Get(ref keys) => {
                let mut complete = true;
                let value = |key: &&str| {
                    let value = table.values.get(*key);
                    complete &= value.is_some();
                    value.map_or(&[][..], Vec::as_slice)
                };
                let values: Vec<_> = keys.iter().map(value).collect();
                limits::check(&[], &values)?;
                Answer {
                    number: complete.into(),
                    items: values.into_iter().map(<[u8]>::to_vec).collect(),
                }
            }
            Self::Add(key, amount) => Answer::number(table.add(key, amount)?),
            Self::Arrive(key, _) => Answer::number(table.add(key, 1)?),
            Self::CompareSet(key, expected, desired) => {
                Answer::items(vec![table.compare_set(key, expected, desired)])
            }
            Self::Append(key, value) => table.append(key, value).map(|()| Answer::default())?,
            Self::Check(ref keys) => Answer::number(keys.iter().all(|key| table.exists(key))),
            Self::Delete(key) => Answer::number(table.values.remove(key).is_some()),
            Self::Count => Answer::number(table.values.len() as i64),
            Self::List => {
                let keys: Vec<_> = table.values.keys().map(String::as_bytes).collect();
                limits::check(&[], &keys)?;
                Answer::items(keys.into_iter().map(<[u8]>::to_vec).collect())
            }
            Self::Push(key, item) => {
                table.push(key, item, VecDeque::push_back);
                Answer::default()
            }
            Self::Pop(key) => Answer {
                number: table.queue_len(key) as i64,
                items: table.pop(key).into_iter().collect(),
            },
            Self::Len(key) => Answer::number(table.queue_len(key) as i64),
        })
    }
}
