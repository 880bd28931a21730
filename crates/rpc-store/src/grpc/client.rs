//! The store's gRPC client.

use std::{net::SocketAddr, time::Duration};

use async_trait::async_trait;

use super::{
    channel::{Channel, lost},
    dial::dial,
    pop::pop,
    wire::{Addition, Arrival, Empty, Entries, Entry, Key, Keys, Swap, nanos},
};
use crate::{Store, StoreError, Trust, limits, timeout::Timeout, url::host_and_port};

/// A client of a [`StoreServer`](crate::StoreServer).
///
/// Operations share one connection and do not hold each other up. A clone shares it too, and
/// has its own timeout. A broken connection is not dialled again, since a restarted store would
/// be empty: every operation then fails with [`StoreError::Disconnected`].
#[derive(Clone, Debug)]
pub struct GrpcStore {
    channel: Channel,
    local_addr: SocketAddr,
    timeout: Timeout,
}

impl GrpcStore {
    /// Connects and proves the secret, trying for up to `timeout` while the store is not up.
    pub async fn connect(
        host: &str,
        port: u16,
        trust: impl Into<Trust>,
        timeout: Duration,
    ) -> Result<Self, StoreError> {
        let address = host_and_port(host, port);
        let stream = dial(host, port, &trust.into(), timeout).await?;
        Ok(Self {
            local_addr: stream
                .get_ref()
                .local_addr()
                .map_err(|e| lost(&address, &e))?,
            channel: Channel::start(stream, &address).await?,
            timeout: Timeout::default(),
        })
    }

    /// Our end of the connection.
    pub fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }
}

/// Calls a gRPC method, under the store's timeout or the one given.
macro_rules! call {
    ($store:ident.$method:ident($request:expr)) => {
        call!($store.$method($request), $store.timeout())
    };
    ($store:ident.$method:ident($request:expr), $timeout:expr) => {{
        let mut client = $store.channel.client();
        let request = client.$method($request);
        $store.channel.answer($timeout, request).await
    }};
}

fn checked_key(key: &str) -> Result<String, StoreError> {
    limits::check(&[key], &[])?;
    Ok(key.to_owned())
}

fn checked_keys(keys: &[&str], timeout: Duration) -> Result<Keys, StoreError> {
    limits::check(keys, &[])?;
    Ok(Keys {
        keys: keys.iter().map(|&key| key.to_owned()).collect(),
        timeout_ns: nanos(timeout),
    })
}

fn checked_entry(key: &str, value: &[u8]) -> Result<Entry, StoreError> {
    limits::check(&[key], &[value])?;
    let (key, value) = (key.to_owned(), value.to_vec());
    Ok(Entry { key, value })
}

#[async_trait]
impl Store for GrpcStore {
    async fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        let entries = vec![checked_entry(key, value)?];
        call!(self.set(Entries { entries })).map(drop)
    }

    async fn get(&self, key: &str) -> Result<Vec<u8>, StoreError> {
        self.multi_get(&[key]).await.map(|mut one| one.remove(0))
    }

    async fn add(&self, key: &str, amount: i64) -> Result<i64, StoreError> {
        let key = checked_key(key)?;
        Ok(call!(self.add(Addition { key, amount }))?.value)
    }

    async fn compare_set(
        &self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> Result<Vec<u8>, StoreError> {
        limits::check(&[key], &[expected, desired])?;
        let swap = Swap {
            key: key.to_owned(),
            expected: expected.to_vec(),
            desired: desired.to_vec(),
        };
        Ok(call!(self.compare_set(swap))?.value)
    }

    async fn check(&self, keys: &[&str]) -> Result<bool, StoreError> {
        Ok(call!(self.check(checked_keys(keys, Duration::ZERO)?))?.value)
    }

    async fn wait(&self, keys: &[&str], timeout: Option<Duration>) -> Result<(), StoreError> {
        let timeout = timeout.unwrap_or(self.timeout());
        call!(self.wait(checked_keys(keys, timeout)?), timeout).map(drop)
    }

    async fn delete_key(&self, key: &str) -> Result<bool, StoreError> {
        let key = checked_key(key)?;
        Ok(call!(self.delete_key(Key { key }))?.value)
    }

    async fn num_keys(&self) -> Result<u64, StoreError> {
        Ok(call!(self.num_keys(Empty {}))?.value)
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
        call!(self.append(checked_entry(key, value)?)).map(drop)
    }

    async fn multi_get(&self, keys: &[&str]) -> Result<Vec<Vec<u8>>, StoreError> {
        let timeout = self.timeout();
        let values = call!(self.get(checked_keys(keys, timeout)?), timeout)?.values;
        match values.len() == keys.len() {
            true => Ok(values),
            false => Err(self.channel.broken("it sent the wrong number of values")),
        }
    }

    async fn multi_set(&self, entries: &[(&str, &[u8])]) -> Result<(), StoreError> {
        limits::check_entries(entries)?;
        let entries = entries.iter().map(|(key, value)| checked_entry(key, value));
        let entries = entries.collect::<Result<_, _>>()?;
        call!(self.set(Entries { entries })).map(drop)
    }

    async fn list_keys(&self) -> Result<Vec<String>, StoreError> {
        Ok(call!(self.list_keys(Empty {}))?.keys)
    }

    async fn queue_push(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        call!(self.queue_push(checked_entry(key, value)?)).map(drop)
    }

    async fn queue_pop(&self, key: &str, block: bool) -> Result<Vec<u8>, StoreError> {
        limits::check(&[key], &[])?;
        pop(&self.channel, key, block, self.timeout()).await
    }

    async fn queue_len(&self, key: &str) -> Result<u64, StoreError> {
        let key = checked_key(key)?;
        Ok(call!(self.queue_len(Key { key }))?.value)
    }

    async fn barrier(
        &self,
        key: &str,
        world_size: u32,
        timeout: Option<Duration>,
    ) -> Result<(), StoreError> {
        let timeout = timeout.unwrap_or(self.timeout());
        let arrival = Arrival {
            key: checked_key(key)?,
            world_size,
            timeout_ns: nanos(timeout),
        };
        call!(self.barrier(arrival), timeout).map(drop)
    }
}
