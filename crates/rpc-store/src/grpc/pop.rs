//! Popping from a remote queue without losing the item when the caller gives up.

use std::time::Duration;

use tokio::{runtime::Handle, sync::mpsc};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::{
    channel::Channel,
    wire::{Entry, Pop, nanos},
};
use crate::{DEFAULT_TIMEOUT, StoreError};

/// An item between the queue and the caller. If it is dropped there, it goes back.
struct InTransit {
    entry: Option<Entry>,
    channel: Channel,
    runtime: Handle,
}

impl Drop for InTransit {
    fn drop(&mut self) {
        let Some(entry) = self.entry.take() else {
            return;
        };
        let channel = self.channel.clone();
        self.runtime.spawn(async move {
            let mut client = channel.client();
            let restored = channel.answer(DEFAULT_TIMEOUT, client.queue_restore(entry));
            if let Err(error) = restored.await {
                tracing::warn!(%error, "cannot give an unwanted item back to its queue");
            }
        });
    }
}

pub(super) async fn pop(
    channel: &Channel,
    key: &str,
    block: bool,
    timeout: Duration,
) -> Result<Vec<u8>, StoreError> {
    let key = key.to_owned();
    let request = Pop {
        key: key.clone(),
        block,
        timeout_ns: nanos(timeout),
    };
    // The request's stream stays open for as long as this future lives.
    let (waiting, requests) = mpsc::unbounded_channel();
    waiting.send(request).expect("the receiver is right here");
    let requests = UnboundedReceiverStream::new(requests);

    // In a task of its own, which sees the answer even if this future is dropped.
    let popping = tokio::spawn({
        let channel = channel.clone();
        async move {
            let mut client = channel.client();
            let popped = channel.answer(timeout, client.queue_pop(requests));
            let value = popped.await?.value;
            Ok::<_, StoreError>(InTransit {
                entry: Some(Entry { key, value }),
                channel,
                runtime: Handle::current(),
            })
        }
    });
    let stopped = |_| channel.broken("its client's runtime is shutting down");
    let entry = popping.await.map_err(stopped)??.entry.take();
    Ok(entry.expect("taken only here or on drop").value)
}
