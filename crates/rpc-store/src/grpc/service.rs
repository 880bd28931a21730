//! The gRPC methods, each a thin call into the in-memory store.

use std::time::Duration;

use tonic::{Request, Response, Status, Streaming};

use super::wire::{
    Addition, Arrival, Count, Empty, Entries, Entry, Flag, Key, Keys, Number, Pop, Swap, Value,
    Values, store_server,
};
use crate::{MemoryStore, Store, store::borrow_keys};

type Reply<T> = Result<Response<T>, Status>;

pub(super) struct Service(pub(super) MemoryStore);

#[async_trait::async_trait]
impl store_server::Store for Service {
    async fn set(&self, request: Request<Entries>) -> Reply<Empty> {
        let entries = request.get_ref().entries.iter();
        let entries: Vec<_> = entries.map(|entry| (&*entry.key, &*entry.value)).collect();
        self.0.multi_set(&entries).await?;
        Ok(Empty {}.into())
    }

    async fn get(&self, request: Request<Keys>) -> Reply<Values> {
        let Keys { keys, timeout_ns } = request.into_inner();
        let timeout = Duration::from_nanos(timeout_ns);
        let values = self.0.get_within(&borrow_keys(&keys), timeout).await?;
        Ok(Values { values }.into())
    }

    async fn add(&self, request: Request<Addition>) -> Reply<Number> {
        let Addition { key, amount } = request.into_inner();
        let value = self.0.add(&key, amount).await?;
        Ok(Number { value }.into())
    }

    async fn compare_set(&self, request: Request<Swap>) -> Reply<Value> {
        let swap = request.into_inner();
        let value = self.0.compare_set(&swap.key, &swap.expected, &swap.desired);
        let value = value.await?;
        Ok(Value { value }.into())
    }

    async fn check(&self, request: Request<Keys>) -> Reply<Flag> {
        let value = self.0.check(&borrow_keys(&request.get_ref().keys)).await?;
        Ok(Flag { value }.into())
    }

    async fn wait(&self, request: Request<Keys>) -> Reply<Empty> {
        let Keys { keys, timeout_ns } = request.into_inner();
        let timeout = Some(Duration::from_nanos(timeout_ns));
        self.0.wait(&borrow_keys(&keys), timeout).await?;
        Ok(Empty {}.into())
    }

    async fn delete_key(&self, request: Request<Key>) -> Reply<Flag> {
        let value = self.0.delete_key(&request.get_ref().key).await?;
        Ok(Flag { value }.into())
    }

    async fn append(&self, request: Request<Entry>) -> Reply<Empty> {
        let Entry { key, value } = request.into_inner();
        self.0.append(&key, &value).await?;
        Ok(Empty {}.into())
    }

    async fn num_keys(&self, _: Request<Empty>) -> Reply<Count> {
        let value = self.0.num_keys().await?;
        Ok(Count { value }.into())
    }

    async fn list_keys(&self, _: Request<Empty>) -> Reply<Keys> {
        let keys = self.0.list_keys().await?;
        let timeout_ns = 0;
        Ok(Keys { keys, timeout_ns }.into())
    }

    async fn queue_push(&self, request: Request<Entry>) -> Reply<Empty> {
        let Entry { key, value } = request.into_inner();
        self.0.queue_push(&key, &value).await?;
        Ok(Empty {}.into())
    }

    async fn queue_pop(&self, request: Request<Streaming<Pop>>) -> Reply<Value> {
        let withdrawn = || Status::cancelled("the caller stopped waiting");
        let mut stream = request.into_inner();
        let pop = stream.message().await?.ok_or_else(withdrawn)?;
        let timeout = Duration::from_nanos(pop.timeout_ns);
        tokio::select! {
            biased;
            _ = stream.message() => Err(withdrawn()),
            item = self.0.pop_within(&pop.key, pop.block, timeout) => {
                Ok(Value { value: item? }.into())
            }
        }
    }

    async fn queue_restore(&self, request: Request<Entry>) -> Reply<Empty> {
        let Entry { key, value } = request.into_inner();
        self.0.restore(&key, &value)?;
        Ok(Empty {}.into())
    }

    async fn queue_len(&self, request: Request<Key>) -> Reply<Count> {
        let value = self.0.queue_len(&request.get_ref().key).await?;
        Ok(Count { value }.into())
    }

    async fn barrier(&self, request: Request<Arrival>) -> Reply<Empty> {
        let arrival = request.into_inner();
        let timeout = Some(Duration::from_nanos(arrival.timeout_ns));
        let passed = self.0.barrier(&arrival.key, arrival.world_size, timeout);
        passed.await?;
        Ok(Empty {}.into())
    }
}
