//! A store in an etcd cluster.
//!
//! A key's value is at `PREFIX/KEY` and the byte 0xFF, which no text contains. Each item of its
//! queue adds a random suffix to that, and items are in the order of their creation.

mod members;

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use etcd_client::{
    Compare, CompareOp, GetOptions, GetResponse, SortOrder, SortTarget, Txn, TxnOp, TxnOpResponse,
    WatchFilterType, WatchOptions,
};
use tokio::sync::Mutex;

use self::members::{Members, keys_of};
use crate::{
    StoreClient, StoreError,
    client::Backend,
    limits::{self, Limits, MAX_BATCH_KEYS},
    memory::{Answer, Op},
    nonce,
};

/// Within etcd's default of 1.5 MiB for a request.
const LIMITS: Limits = Limits {
    value_bytes: 1 << 20,
    batch_keys: MAX_BATCH_KEYS,
    batch_bytes: 64 << 20,
};
const MAX_WRITE_BYTES: usize = 1280 << 10;
/// etcd's default for the operations in a transaction.
const MAX_TXN_OPS: usize = 128;
const KEY_END: u8 = 0xFF;

impl StoreClient {
    /// Connects to an etcd cluster through any of `members`, trying for up to `timeout` while none
    /// is up. The store is the part of its keys under `prefix`.
    pub async fn etcd(
        members: &[(String, u16)],
        prefix: &str,
        timeout: Duration,
    ) -> Result<Self, StoreError> {
        Ok(connect(members, prefix, timeout).await?.0)
    }
}

/// Also gives our address that reached the cluster.
pub(crate) async fn connect(
    members: &[(String, u16)],
    prefix: &str,
    timeout: Duration,
) -> Result<(StoreClient, IpAddr), StoreError> {
    let (members, local_ip) = Members::connect(members, timeout).await?;
    let backend = EtcdBackend {
        members,
        prefix: format!("{prefix}/"),
        updating: Mutex::new(()),
    };
    Ok((StoreClient::new(Arc::new(backend)), local_ip))
}

struct EtcdBackend {
    members: Members,
    prefix: String,
    /// Keeps this client's updates from spoiling each other's attempts.
    updating: Mutex<()>,
}

impl EtcdBackend {
    fn value_key(&self, key: &str) -> Vec<u8> {
        [self.prefix.as_bytes(), key.as_bytes(), &[KEY_END]].concat()
    }

    /// The range that holds the items of a queue, whose suffixes are hexadecimal.
    fn queue(&self, key: &str) -> (Vec<u8>, GetOptions) {
        let bound = |byte| [self.value_key(key), vec![byte]].concat();
        (bound(b'0'), GetOptions::new().with_range(bound(b'g')))
    }

    /// Reads any number of ranges, all as they were at one moment.
    async fn read(&self, ranges: &[(Vec<u8>, GetOptions)]) -> Result<Vec<GetResponse>, StoreError> {
        // It starts over if it fails, since by then its revision may have been compacted away.
        let at_one_revision = |client| async move {
            let (mut keys, mut found, mut revision) = (keys_of(&client), Vec::new(), 0);
            for ranges in ranges.chunks(MAX_TXN_OPS) {
                let get = |(key, options): &(Vec<u8>, GetOptions)| {
                    TxnOp::get(key.clone(), Some(options.clone().with_revision(revision)))
                };
                let gets = Txn::new().and_then(ranges.iter().map(get).collect::<Vec<_>>());
                let response = keys.txn(gets).await?;
                if revision == 0 {
                    revision = response.header().map_or(0, |header| header.revision());
                }
                for each in response.op_responses() {
                    if let TxnOpResponse::Get(range) = each {
                        found.push(range);
                    }
                }
            }
            Ok(found)
        };
        let found = self.members.ask(true, at_one_revision).await?;
        match found.len() == ranges.len() {
            true => Ok(found),
            false => Err(StoreError::Other("etcd left out part of a reply".into())),
        }
    }

    async fn read_one(&self, range: (Vec<u8>, GetOptions)) -> Result<GetResponse, StoreError> {
        Ok(self.read(&[range]).await?.remove(0))
    }

    async fn write(&self, ops: Vec<TxnOp>) -> Result<Answer, StoreError> {
        self.members.write(Txn::new().and_then(ops)).await?;
        Ok(Answer::default())
    }

    /// Says whether there was anything to delete.
    async fn delete(&self, key: Vec<u8>) -> Result<bool, StoreError> {
        let exists = Compare::version(key.clone(), CompareOp::Greater, 0);
        let txn = (Txn::new().when([exists])).and_then([TxnOp::delete(key, None)]);
        Ok(self.members.write(txn).await?.succeeded())
    }

    async fn set(&self, entries: &[(&str, &[u8])]) -> Result<Answer, StoreError> {
        // etcd refuses a transaction that writes a key twice.
        let entries: BTreeMap<_, _> = entries.iter().copied().collect();
        let bytes =
            (entries.iter()).map(|(key, value)| self.prefix.len() + key.len() + value.len());
        limits::at_most(
            "the operation's size in bytes",
            bytes.sum(),
            MAX_WRITE_BYTES,
        )?;
        limits::at_most("the number of keys to set", entries.len(), MAX_TXN_OPS)?;
        let put = |(key, value)| TxnOp::put(self.value_key(key), value, None);
        self.write(entries.into_iter().map(put).collect()).await
    }

    /// Performs an operation on one value here, and stores the result if nobody wrote meanwhile.
    async fn update(&self, op: &Op<'_>, key: &str) -> Result<Answer, StoreError> {
        let (place, _turn) = (self.value_key(key), self.updating.lock().await);
        let mut window = Duration::from_millis(2);
        loop {
            let stored = self.read_one((place.clone(), GetOptions::new())).await?;
            let stored = stored.kvs().first();
            let (answer, value) = op.rehearse(key, stored.map(|kv| kv.value().to_vec()))?;
            let Some(value) = value.filter(|new| stored.is_none_or(|old| old.value() != new))
            else {
                return Ok(answer);
            };
            LIMITS.check_value_len(value.len())?;
            let revision = stored.map_or(0, |kv| kv.mod_revision());
            let unchanged = Compare::mod_revision(place.clone(), CompareOp::Equal, revision);
            let put = TxnOp::put(place.clone(), value, None);
            let txn = Txn::new().when([unchanged]).and_then([put]);
            if self.members.write(txn).await?.succeeded() {
                return Ok(answer);
            }
            // Spreads out the rivals, of whom only one wins each attempt.
            tokio::time::sleep(window * nonce()[0].into() / 255).await;
            window = Duration::from_millis(500).min(window * 2);
        }
    }

    async fn pop(&self, key: &str) -> Result<Answer, StoreError> {
        let (start, range) = self.queue(key);
        let oldest = range.with_sort(SortTarget::Create, SortOrder::Ascend);
        let oldest = (start, oldest.with_limit(1));
        loop {
            let Some(item) = self.read_one(oldest.clone()).await?.take_kvs().pop() else {
                return Ok(Answer::default());
            };
            let (place, item) = item.into_key_value();
            if self.delete(place).await? {
                return Ok(Answer::items(vec![item]));
            }
        }
    }

    async fn list(&self) -> Result<Vec<Vec<u8>>, StoreError> {
        let (prefix, all) = (self.prefix.as_bytes(), GetOptions::new().with_prefix());
        let all = self.read_one((prefix.into(), all.with_keys_only())).await?;
        let keys = all.kvs().iter().map(|kv| kv.key());
        let keys = keys.filter_map(|key| key.strip_prefix(prefix)?.strip_suffix(&[KEY_END]));
        Ok(keys.map(<[u8]>::to_vec).collect())
    }
}

#[async_trait]
impl Backend for EtcdBackend {
    fn address(&self) -> &str {
        &self.members.address
    }

    fn limits(&self) -> Limits {
        LIMITS
    }

    async fn perform(&self, op: &Op<'_>) -> Result<Answer, StoreError> {
        let read_each = async |keys: &[&str], options: GetOptions| {
            let range = |key: &&str| (self.value_key(key), options.clone());
            let ranges: Vec<_> = keys.iter().map(range).collect();
            self.read(&ranges).await
        };
        Ok(match *op {
            Op::Set(ref entries) => self.set(entries).await?,
            Op::Get(ref keys) => {
                let found = read_each(keys, GetOptions::new()).await?;
                let number = found.iter().all(|range| range.count() > 0).into();
                let value = |mut range: GetResponse| match range.take_kvs().pop() {
                    Some(kv) => kv.into_key_value().1,
                    None => Vec::new(),
                };
                let items = found.into_iter().map(value).collect();
                Answer { number, items }
            }
            Op::Check(ref keys) => {
                let value_or_items = GetOptions::new().with_prefix().with_count_only();
                let found = read_each(keys, value_or_items).await?;
                Answer::number(found.iter().all(|range| range.count() > 0))
            }
            Op::Add(key, _) | Op::Arrive(key, _) | Op::CompareSet(key, ..) | Op::Append(key, _) => {
                self.update(op, key).await?
            }
            Op::Delete(key) => Answer::number(self.delete(self.value_key(key)).await?),
            Op::Count => Answer::number(self.list().await?.len() as i64),
            Op::List => Answer::items(self.list().await?),
            Op::Push(key, item) => {
                let place = [self.value_key(key), hex::encode(nonce()).into()].concat();
                self.write(vec![TxnOp::put(place, item, None)]).await?
            }
            Op::Pop(key) => self.pop(key).await?,
            Op::Len(key) => {
                let (start, range) = self.queue(key);
                let counted = self.read_one((start, range.with_count_only())).await?;
                Answer::number(counted.count())
            }
        })
    }

    async fn appears(&self, key: &str) -> Result<(), StoreError> {
        let place = &self.value_key(key);
        let watching = self.members.ask(true, |mut client| async move {
            let puts = WatchOptions::new().with_prefix();
            let puts = puts.with_filters([WatchFilterType::NoDelete]);
            let mut stream = client.watch(place.clone(), Some(puts)).await?;
            // The first message says that the watch stands, so nothing falls before the check.
            stream.message().await?;
            Ok(stream)
        });
        let mut stream = watching.await?;
        if !self.perform(&Op::Check(vec![key])).await?.is_yes() {
            // A watch that breaks counts as an event: the next attempt finds another member.
            let _ = stream.message().await;
        }
        Ok(())
    }
}
