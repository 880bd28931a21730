//! The side of a stream that makes its items. It is a value whose one method gives the next batch.

use std::convert::Infallible;
use std::error::Error;
use std::panic::AssertUnwindSafe;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, Stream, StreamExt};
use serde::{Deserialize, Serialize};
use sync_wrapper::SyncWrapper;

use super::{RRef, RemoteStream};
use crate::call::{self, CallContext, Function, Mode, Returned, current_origin, failed};
use crate::error::Failure;
use crate::wire::{Batch, Message, Sealed};

pub(super) const PULL: &str = "RemoteStream.next";

/// A batch ends once it is full for the bytes that its pull asks for, or has this many items, or has taken this long.
const BATCH_ITEMS: usize = 1024;
const BATCH_TIME: Duration = Duration::from_micros(100);
/// A pull that finds no item ends within this time, so that an idle stream holds up no shutdown.
const PATIENCE: Duration = Duration::from_millis(500);

/// The answer to a pull.
#[derive(Serialize, Deserialize)]
pub(super) struct Pulled {
    pub(super) items: Sealed,
    /// Zero if there are none.
    pub(super) bytes: usize,
    /// Whether another such item would have been more than the pull asked for.
    pub(super) is_full: bool,
    /// How the stream ended after them, if it did.
    pub(super) end: Option<Result<(), Failure>>,
}

pub(super) struct Source {
    /// `None` once it has ended.
    items: Option<SyncWrapper<Box<dyn Items>>>,
    /// Kept from pull to pull, since starting one costs more than a pull does.
    timer: Option<SyncWrapper<BoxFuture<'static, ()>>>,
}

/// A stream of any type of item.
trait Items: Send {
    fn poll_into(
        &mut self,
        batch: &mut Batch,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<(), Failure>>>;
}

impl<T: Serialize> Items for BoxStream<'static, Result<T, Failure>> {
    fn poll_into(
        &mut self,
        batch: &mut Batch,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<(), Failure>>> {
        let push = |item: Result<T, _>| {
            batch
                .push(&item?)
                .map_err(|failure| failure.0.kind.ran(true))
        };
        self.poll_next_unpin(cx).map(|item| item.map(push))
    }
}

#[doc(hidden)]
pub fn serve_stream<T: Serialize + 'static>(
    items: impl Stream<Item = T> + Send + 'static,
) -> RemoteStream<T> {
    serve_fallible_stream(items.map(Ok::<T, Infallible>))
}

#[doc(hidden)]
pub fn serve_fallible_stream<T: Serialize + 'static, E: Into<Box<dyn Error + Send + Sync>>>(
    items: impl Stream<Item = Result<T, E>> + Send + 'static,
) -> RemoteStream<T> {
    // Caught here, so that the items before a panic still arrive.
    let items = AssertUnwindSafe(items).catch_unwind();
    let items = items.map(|item| item.map_err(call::panicked)?.map_err(failed));
    let source = Source {
        items: Some(SyncWrapper::new(Box::new(items.boxed()))),
        timer: None,
    };
    call::lift_current_deadline();
    let hold = current_origin(|origin| origin.wrap(source, call::refuse::<Source>));
    RemoteStream::new(RRef::new(hold))
}

inventory::submit!(Function::asynchronous(
    PULL,
    module_path!(),
    Some(Mode::Exclusive),
    |cx, invocation| {
        let cx = cx.clone();
        Box::pin(async move {
            let ((wanted,), mut scope) = invocation.open()?;
            let pulled = scope.exclusive::<Source>()?.pull(&cx, wanted).await;
            Message::encode(&pulled).map(Returned::Encoded)
        })
    }
));

impl Source {
    /// It waits only while it has no item, so no item is lost if it is cancelled.
    async fn pull(&mut self, call: &CallContext, wanted: usize) -> Pulled {
        // A large item can go beyond this, so it must leave room under the limit on messages.
        let (mut batch, enough) = (Batch::new(), wanted.min(call.largest_reply() / 4));
        let end = std::future::poll_fn(|cx| self.poll_batch(&mut batch, enough, call, cx)).await;
        if end.is_some() {
            (self.items, self.timer) = (None, None);
        }
        Pulled {
            bytes: if batch.len() == 0 { 0 } else { batch.bytes() },
            is_full: batch.is_full(wanted),
            items: batch.seal(),
            end,
        }
    }

    fn poll_batch(
        &mut self,
        batch: &mut Batch,
        enough: usize,
        call: &CallContext,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<(), Failure>>> {
        let (Some(items), start) = (&mut self.items, Instant::now()) else {
            return Poll::Ready(Some(Ok(())));
        };
        while let Poll::Ready(item) = items.get_mut().poll_into(batch, cx) {
            match item {
                None => return Poll::Ready(Some(Ok(()))),
                Some(Err(failure)) => return Poll::Ready(Some(Err(failure))),
                Some(Ok(())) => {}
            }
            // Items tend to cost alike, so the clock is read less often once many have been quick.
            let is_late = (batch.len() < 16 || batch.len().is_multiple_of(16))
                && start.elapsed() > BATCH_TIME;
            if is_late || batch.len() >= BATCH_ITEMS || batch.is_full(enough) {
                break;
            }
        }
        if batch.len() == 0 {
            let start = || SyncWrapper::new(call.origin().hub.sleep(PATIENCE).boxed());
            std::task::ready!(
                self.timer
                    .get_or_insert_with(start)
                    .get_mut()
                    .poll_unpin(cx)
            );
            self.timer = None;
        }
        Poll::Ready(None)
    }
}
