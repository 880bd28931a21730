//! The letters between two ledgers. They arrive once and in order, over links that may break.
//!
//! One letter is on its way at a time, and is sent again on each new link until it is acknowledged.
//! Meanwhile the next one fills, so a busy worker writes few and long letters.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::id::{Seat, ValueKey};

/// Its reader acts on the fields in this order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Letter<F> {
    pub(crate) number: u64,
    /// References that the writer has got.
    pub(super) holds: Vec<ValueKey>,
    /// Values that it asked for in vain.
    pub(super) failures: Vec<(ValueKey, F)>,
    /// References that it has dropped.
    pub(super) drops: Vec<ValueKey>,
    /// The reader's hand-overs whose pins can go.
    pub(super) settled: Vec<u64>,
    /// The writer's hand-overs that may have been lost.
    pub(super) recalls: Vec<u64>,
}

/// A hand-over, by its sender and number.
type Waiter = (Seat, u64);

pub(super) struct Mailbox<F> {
    /// With each letter, the hand-overs that wait for it to be acknowledged.
    draft: Option<Box<(Letter<F>, Vec<Waiter>)>>,
    posted: Option<(Arc<Letter<F>>, Vec<Waiter>)>,
    repeat: bool,
    written: u64,
    read: u64,
}

impl<F> Default for Mailbox<F> {
    fn default() -> Self {
        let (draft, posted, repeat, written, read) = Default::default();
        Self {
            draft,
            posted,
            repeat,
            written,
            read,
        }
    }
}

impl<F> Mailbox<F> {
    pub(super) fn draft(&mut self) -> &mut Letter<F> {
        let blank = || {
            self.written += 1;
            let (holds, failures, drops, settled, recalls) = Default::default();
            let number = self.written;
            Box::new((
                Letter {
                    number,
                    holds,
                    failures,
                    drops,
                    settled,
                    recalls,
                },
                Vec::new(),
            ))
        };
        &mut self.draft.get_or_insert_with(blank).0
    }

    /// Makes a hand-over wait for the draft. False if it has just been made to.
    pub(super) fn await_ack(&mut self, waiter: Waiter) -> bool {
        let waiters = &mut self.draft.as_mut().expect("there is a draft").1;
        let is_new = waiters.last() != Some(&waiter);
        waiters.extend(is_new.then_some(waiter));
        is_new
    }

    pub(super) fn is_due(&self) -> bool {
        self.repeat || self.posted.is_none() && self.draft.is_some()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.posted.is_none() && self.draft.is_none()
    }

    pub(super) fn post(&mut self) -> Option<Arc<Letter<F>>> {
        if !std::mem::take(&mut self.repeat) {
            let (letter, waiters) = *self.draft.take_if(|_| self.posted.is_none())?;
            self.posted = Some((Arc::new(letter), waiters));
        }
        Some(self.posted.as_ref()?.0.clone())
    }

    pub(super) fn repeat(&mut self) {
        self.repeat = self.posted.is_some();
    }

    pub(super) fn acknowledged(&mut self, number: u64) -> Vec<Waiter> {
        let posted = self.posted.take_if(|(letter, _)| letter.number == number);
        self.repeat &= posted.is_none();
        posted.map(|(_, waiters)| waiters).unwrap_or_default()
    }

    /// Whether a letter from the peer is to be acted on. It counts as read afterwards.
    pub(super) fn is_news(&mut self, letter: &Letter<F>) -> bool {
        let is_news = letter.number > self.read;
        self.read = self.read.max(letter.number);
        is_news
    }

    pub(super) fn into_waiters(self) -> impl Iterator<Item = Waiter> {
        let posted = self.posted.into_iter().flat_map(|(_, waiters)| waiters);
        posted.chain(self.draft.into_iter().flat_map(|draft| draft.1))
    }
}
