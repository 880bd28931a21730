//! The calls that one peer has made to this worker, from their arrival until they are answered.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use triomphe::Arc;

use super::context::Served;
use super::serve::Job;

/// It outlasts links, as detached and plain handlers do.
#[derive(Default)]
pub(super) struct Inbox {
    calls: FxHashMap<u64, Arc<Served>>,
    /// Those of the calls that wait for earlier replies to leave.
    pub(super) held: VecDeque<Job>,
    total: u64,
}

impl Inbox {
    /// False if there is a call of that number already.
    #[inline]
    pub(super) fn insert(&mut self, served: &Arc<Served>) -> bool {
        let Entry::Vacant(place) = self.calls.entry(served.id) else {
            return false;
        };
        place.insert(served.clone());
        self.total += 1;
        true
    }

    /// True if that was the last.
    #[inline]
    pub(super) fn remove(&mut self, id: u64) -> bool {
        self.calls.remove(&id);
        self.calls.is_empty()
    }

    pub(super) fn get(&self, id: u64) -> Option<Arc<Served>> {
        self.calls.get(&id).cloned()
    }

    /// Copied out, so that they can be cancelled without the lock.
    pub(super) fn all(&self) -> Vec<Arc<Served>> {
        self.calls.values().cloned().collect()
    }

    /// How many calls there have been, if all are answered.
    pub(super) fn tally(&self) -> Option<u64> {
        self.calls.is_empty().then_some(self.total)
    }

    /// Gives back the room of a burst that is over.
    pub(super) fn shrink(&mut self) {
        if self.calls.is_empty() {
            self.calls.shrink_to(64);
            self.held.shrink_to_fit();
        }
    }
}
