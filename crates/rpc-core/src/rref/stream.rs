//! The side of a stream that takes its items, a few batches ahead of its reader.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::{FutureExt, Stream, StreamExt};
use serde::de::DeserializeOwned;
use serde::ser::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::RRef;
use super::source::{PULL, Pulled, Source};
use crate::call::{Call, Reply, block_on};
use crate::error::{CallError, CallErrorKind, Failure};

/// Unread items and the pulls under way share these bytes. While items are ready, pulls grow few and large, since
/// links move a large message on several threads. Otherwise they are many, which hides the link's delay.
const AHEAD_BYTES: usize = 16 << 20;
const AHEAD: std::ops::RangeInclusive<usize> = 2..=16;

/// The items of a function that returns `impl Stream<Item = T>`, as its caller gets them.
///
/// The stream runs on the callee, from when its first item is asked for, and about 16 MiB ahead of its
/// reader, in 2 to 16 batches. A batch has what is ready at once, up to 1,024 items or 8 MiB. Dropping this
/// drops that stream. Items have no deadline, and an error is the last one. Until it has been polled, it can be
/// passed on in a call.
#[must_use = "a stream does nothing until it is polled"]
pub struct RemoteStream<T> {
    /// `None` once it has ended.
    source: Option<RRef<Source>>,
    /// Each with the bytes that it asks for.
    pulls: VecDeque<(Reply<Pulled>, usize)>,
    /// The sum of those.
    asked: usize,
    /// How many pulls to keep going. Zero until it is first polled.
    ahead: usize,
    items: std::vec::IntoIter<T>,
    /// The average size of those items.
    item_bytes: usize,
    error: Option<CallError>,
}

impl<T> Unpin for RemoteStream<T> {}

impl<T> RemoteStream<T> {
    pub(super) fn new(source: RRef<Source>) -> Self {
        let (pulls, asked, ahead, items, item_bytes, error) = Default::default();
        let source = Some(source);
        Self {
            source,
            pulls,
            asked,
            ahead,
            items,
            item_bytes,
            error,
        }
    }
}

impl<T: DeserializeOwned> RemoteStream<T> {
    /// The next item, or `None` after the last. Cancel-safe.
    #[expect(clippy::should_implement_trait, reason = "it is async")]
    pub fn next(&mut self) -> impl Future<Output = Option<Result<T, CallError>>> + Unpin + '_ {
        StreamExt::next(self)
    }

    /// [`Self::next`], blocking this thread.
    pub fn next_blocking(&mut self) -> Option<Result<T, CallError>> {
        while self.items.len() == 0 && self.pull_ahead() {
            let pulled = self.pop_pull().wait();
            self.absorb(pulled);
        }
        block_on(self.next())
    }

    fn pop_pull(&mut self) -> Reply<Pulled> {
        let (pull, wanted) = self.pulls.pop_front().expect("a pull is under way");
        self.asked -= wanted;
        pull
    }

    /// False if the stream has ended.
    fn pull_ahead(&mut self) -> bool {
        self.ahead = self.ahead.max(1);
        while let Some(source) = self
            .source
            .as_ref()
            .filter(|_| self.pulls.len() < self.ahead)
        {
            let wanted = AHEAD_BYTES / self.ahead.max(*AHEAD.start());
            let unread = self.items.len().saturating_mul(self.item_bytes);
            if !self.pulls.is_empty() && unread.saturating_add(self.asked + wanted) > AHEAD_BYTES {
                break;
            }
            self.asked += wanted;
            let mut pull = Call::new(PULL.into(), (wanted,)).no_timeout();
            pull.options.outlasts = true;
            self.pulls.push_back((source.call(pull), wanted));
        }
        self.source.is_some()
    }

    fn absorb(&mut self, pulled: Result<Pulled, CallError>) {
        let source = self.source.as_ref().expect("it has not ended");
        let named = |failure: Failure| failure.of_call(source.owner().name(), PULL);
        let end = pulled.and_then(
            |Pulled {
                 items,
                 bytes,
                 is_full,
                 end,
             }| {
                let items: Vec<T> = items
                    .open()
                    .map_err(|cause| named(CallErrorKind::BadReply(cause).ran(true)))?;
                self.item_bytes = bytes / items.len().max(1);
                self.items = items.into_iter();
                let most = if is_full { self.ahead / 2 } else { usize::MAX };
                let ahead = AHEAD_BYTES.checked_div(bytes).map(|fit| fit.min(most));
                self.ahead = ahead.map_or(1, |ahead| ahead.clamp(*AHEAD.start(), *AHEAD.end()));
                end.transpose().map_err(named)
            },
        );
        if let Some(end) = end.transpose() {
            self.pulls.clear();
            (self.source, self.error) = (None, end.err());
        }
    }
}

impl<T: DeserializeOwned> Stream for RemoteStream<T> {
    type Item = Result<T, CallError>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        while self.items.len() == 0 && self.pull_ahead() {
            let pulled = ready!(self.pulls[0].0.poll_unpin(cx));
            drop(self.pop_pull());
            self.absorb(pulled);
        }
        let item = self.items.next();
        // Now, so that the next batch is made while the reader works on this one.
        self.pull_ahead();
        Poll::Ready(item.map(Ok).or_else(|| self.error.take().map(Err)))
    }
}

impl<T> Serialize for RemoteStream<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.source {
            Some(source) if self.ahead == 0 => source.serialize(serializer),
            _ => Err(S::Error::custom(
                "a stream cannot be passed on once it has been polled",
            )),
        }
    }
}

impl<'de, T> Deserialize<'de> for RemoteStream<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        RRef::deserialize(deserializer).map(Self::new)
    }
}

impl<T> fmt::Debug for RemoteStream<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RemoteStream").field(&self.source).finish()
    }
}
