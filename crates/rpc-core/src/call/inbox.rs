//! The calls that one peer has made to this worker, from their arrival until they are answered.
//!
//! Answering a call only marks it, so that a batch of replies need not take this lock. Marked calls
//! are cleared out later, mostly by a new call that takes over their allocation.

use std::collections::VecDeque;
use std::sync::Arc;

use super::context::{CallContext, Request, Served};
use super::serve::Job;
use super::session::Session;

/// A few batches of frames.
const MOST_SPARES: usize = 512;

/// It outlasts links, as detached and plain handlers do.
#[derive(Default)]
pub(super) struct Inbox {
    /// By number, which is nearly the order in which they come and go.
    calls: VecDeque<CallContext>,
    /// Answered calls of a link that is still open, kept for their allocations.
    spares: Vec<CallContext>,
    /// How many were left when all answered ones were last cleared out.
    survivors: usize,
    /// Those of the calls that wait for earlier replies to leave.
    pub(super) held: VecDeque<Job>,
    total: u64,
}

fn is_answered(call: &mut CallContext) -> bool {
    call.0.is_answered()
}

impl Inbox {
    /// `None` if there is a call of that number already.
    #[inline(always)]
    pub(super) fn insert(
        &mut self,
        session: &Arc<Session>,
        request: Request,
    ) -> Option<CallContext> {
        if self.calls.len() > 2 * self.survivors + 1024 {
            self.sweep();
        }
        let id = request.id;
        let mut spare = self
            .calls
            .pop_front_if(is_answered)
            .or_else(|| self.spares.pop());
        match spare
            .as_mut()
            .and_then(|spare| triomphe::Arc::get_mut(&mut spare.0))
        {
            Some(served) if Arc::ptr_eq(&served.session, session) => served.request = request,
            _ => {
                spare = Some(CallContext(
                    Served {
                        session: session.clone(),
                        request,
                    }
                    .into(),
                ))
            }
        }
        let call = spare?;
        match self.calls.back() {
            Some(last) if last.0.id >= id => self.calls.insert(self.find(id).err()?, call.clone()),
            _ => self.calls.push_back(call.clone()),
        }
        self.total += 1;
        Some(call)
    }

    fn find(&self, id: u64) -> Result<usize, usize> {
        self.calls.binary_search_by_key(&id, |call| call.0.id)
    }

    pub(super) fn get(&self, id: u64) -> Option<CallContext> {
        Some(self.calls[self.find(id).ok()?].clone())
    }

    /// Whether every call is answered. It clears out only the ends, which takes no search.
    #[inline]
    pub(super) fn is_done(&mut self) -> bool {
        while let Some(call) = self
            .calls
            .pop_back_if(is_answered)
            .or_else(|| self.calls.pop_front_if(is_answered))
        {
            if self.spares.len() < MOST_SPARES && !call.0.session.has_ended() {
                self.spares.push(call);
            }
        }
        self.calls.is_empty()
    }

    /// The unanswered calls, copied out so that they can be cancelled without the lock.
    pub(super) fn unanswered(&mut self) -> Vec<CallContext> {
        self.sweep();
        self.spares.clear();
        self.calls.iter().cloned().collect()
    }

    /// How many calls there have been, if all are answered.
    pub(super) fn tally(&mut self) -> Option<u64> {
        self.is_done().then_some(self.total)
    }

    /// Gives back the room of a burst that is over.
    pub(super) fn shrink(&mut self) {
        if self.is_done() {
            self.calls.shrink_to(64);
            self.held.shrink_to_fit();
        }
        self.spares = Vec::new();
    }

    fn sweep(&mut self) {
        self.calls.retain(|call| !call.0.is_answered());
        self.survivors = self.calls.len();
    }
}
