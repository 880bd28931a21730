//! Random operations give the same answers on every store as on a plain model.

use std::collections::BTreeMap;

use proptest::{
    collection::vec, prelude::*, sample::select, strategy::ValueTree, test_runner::TestRunner,
};
use rpc_store::{Store, StoreError};

use crate::{behaviour::Subject, fixture::seeded};

type Key = &'static str;

const KEYS: [Key; 4] = ["a", "a/b", "é", ""];

#[derive(Clone, Debug)]
enum Op {
    Set(Vec<(Key, &'static str)>),
    Add(Key, i64),
    CompareSet(Key, &'static str, &'static str),
    Append(Key, &'static str),
    Check(Vec<Key>),
    Delete(Key),
    Push(Key, &'static str),
    Pop(Key),
    Len(Key),
}

fn op() -> impl Strategy<Value = Op> {
    let key = || select(&KEYS[..]);
    let value = || select(&["", "1", "-4", "x", "9223372036854775807"][..]);
    prop_oneof![
        vec((key(), value()), 0..3).prop_map(Op::Set),
        (key(), -2..3i64).prop_map(|(k, n)| Op::Add(k, n)),
        (key(), value(), value()).prop_map(|(k, old, new)| Op::CompareSet(k, old, new)),
        (key(), value()).prop_map(|(k, v)| Op::Append(k, v)),
        vec(key(), 0..3).prop_map(Op::Check),
        key().prop_map(Op::Delete),
        (key(), value()).prop_map(|(k, v)| Op::Push(k, v)),
        key().prop_map(Op::Pop),
        key().prop_map(Op::Len),
    ]
}

#[derive(Default)]
struct Model {
    values: BTreeMap<Key, String>,
    items: Vec<(Key, &'static str)>,
}

impl Model {
    fn apply(&mut self, op: Op) -> String {
        let Self { values, items } = self;
        match op {
            Op::Set(entries) => values.extend(entries.iter().map(|&(k, v)| (k, v.into()))),
            Op::Append(key, value) => values.entry(key).or_default().push_str(value),
            Op::Push(key, item) => items.push((key, item)),
            Op::Add(key, amount) => {
                let number = values.get(key).map_or(Ok(0), |text| text.parse::<i64>());
                match number.map(|number| number.checked_add(amount)) {
                    Ok(Some(sum)) => drop(values.insert(key, sum.to_string())),
                    Ok(None) => return "overflow".into(),
                    Err(_) => return "not a number".into(),
                }
                return values[key].clone();
            }
            Op::CompareSet(key, old, new) => {
                if values.get(key).map_or("", |value| value) == old {
                    values.insert(key, new.into());
                }
                return values.get(key).cloned().unwrap_or(old.into());
            }
            Op::Check(keys) => {
                let has = |k: &Key| values.contains_key(k) || items.iter().any(|i| i.0 == *k);
                return keys.iter().all(has).to_string();
            }
            Op::Delete(key) => return values.remove(key).is_some().to_string(),
            Op::Pop(key) => {
                let oldest = items.iter().position(|item| item.0 == key);
                return oldest.map_or("empty", |at| items.remove(at).1).into();
            }
            Op::Len(key) => return items.iter().filter(|i| i.0 == key).count().to_string(),
        }
        String::new()
    }
}

async fn apply(store: &dyn Store, op: Op) -> String {
    let text = |bytes| String::from_utf8(bytes).unwrap();
    let nothing = |()| String::new();
    let answer = match op {
        Op::Set(entries) => {
            let entries: Vec<_> = entries.iter().map(|&(k, v)| (k, v.as_bytes())).collect();
            store.multi_set(&entries).await.map(nothing)
        }
        Op::Add(key, amount) => store.add(key, amount).await.map(|n| n.to_string()),
        Op::CompareSet(key, old, new) => {
            let stored = store.compare_set(key, old.as_bytes(), new.as_bytes());
            stored.await.map(text)
        }
        Op::Append(key, value) => store.append(key, value.as_bytes()).await.map(nothing),
        Op::Check(keys) => store.check(&keys).await.map(|all| all.to_string()),
        Op::Delete(key) => store.delete_key(key).await.map(|had| had.to_string()),
        Op::Push(key, item) => store.queue_push(key, item.as_bytes()).await.map(nothing),
        Op::Pop(key) => store.queue_pop(key, false).await.map(text),
        Op::Len(key) => store.queue_len(key).await.map(|len| len.to_string()),
    };
    answer.unwrap_or_else(|error| match error {
        StoreError::Overflow { .. } => "overflow".into(),
        StoreError::NotANumber { .. } => "not a number".into(),
        StoreError::QueueEmpty { .. } => "empty".into(),
        other => panic!("{other}"),
    })
}

async fn compare(store: &dyn Store, ops: &[Op]) {
    let mut model = Model::default();
    for (done, op) in ops.iter().enumerate() {
        let expected = model.apply(op.clone());
        assert_eq!(
            apply(store, op.clone()).await,
            expected,
            "{:?}",
            &ops[..=done]
        );
    }
    let (keys, values): (Vec<_>, Vec<_>) = model.values.into_iter().unzip();
    let values: Vec<_> = values.into_iter().map(String::into_bytes).collect();
    assert_eq!(store.list_keys().await.unwrap(), keys);
    assert_eq!(store.num_keys().await.unwrap(), keys.len() as u64);
    assert_eq!(store.multi_get(&keys).await.unwrap(), values);
}

pub(crate) async fn random_operations_agree_with_the_model(_: &Subject, store: &dyn Store) {
    let mut runner = TestRunner::new(seeded(64));
    for _ in 0..runner.config().cases {
        let ops = vec(op(), 0..50).new_tree(&mut runner).unwrap().current();
        compare(store, &ops).await;
        for key in KEYS {
            store.delete_key(key).await.unwrap();
            while store.queue_pop(key, false).await.is_ok() {}
        }
    }
}
