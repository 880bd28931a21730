//! The streams that handlers and transfers borrow.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Stream;
use crate::Result;
use crate::driver::{Context, Queue};

/// With this many in use on one device, further borrowers share them.
const MOST: usize = 128;

pub(crate) struct Pool {
    context: &'static Context,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each with the lease that its borrowers hold.
    streams: Vec<(Arc<Queue>, Arc<()>)>,
    /// The last one lent. Starting there keeps light traffic on few streams, and so on hardware queues
    /// of their own.
    last: usize,
}

impl Pool {
    pub(crate) fn new(context: &'static Context) -> Self {
        let state = Mutex::default();
        Self { context, state }
    }

    /// A stream with no borrower and no unfinished work, so that one that is held stalls nobody else.
    pub(crate) fn take(&self) -> Result<Stream> {
        let mut state = self.state.lock();
        let State { streams, last } = &mut *state;
        let in_turn = |first: usize| (first..streams.len()).chain(0..first);
        let is_free = |&index: &usize| Arc::strong_count(&streams[index].1) == 1;
        let is_idle = |&index: &usize| streams[index].0.is_idle() == Ok(true);
        *last = match in_turn(*last).filter(is_free).find(is_idle) {
            Some(index) => index,
            None if streams.len() == MOST => {
                let next = (*last + 1) % MOST;
                in_turn(next).find(is_free).unwrap_or(next)
            }
            None => {
                streams.push((Arc::new(Queue::new(self.context)?), Arc::default()));
                streams.len() - 1
            }
        };
        let (queue, lease) = streams[*last].clone();
        let _lease = Some(lease);
        Ok(Stream { queue, _lease })
    }
}
