//! Holding a peer's new calls back while too many replies to it are unsent.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::hub::Hub;
use super::serve::Job;
use super::session::Session;

/// How many held calls of one peer are let go in a tick.
const RELEASE: usize = 256;

impl Hub {
    /// Gives the job back, unless it must wait for earlier replies to its caller to leave.
    #[inline(always)]
    pub(super) fn unless_held(&self, job: Job) -> Option<Job> {
        if !self.is_congested(&job.responder.served().session) {
            return Some(job);
        }
        let session = job.responder.served().session.clone();
        let mut inbox = session.peer.inbox.lock();
        // Under the lock, since whoever ends the session lets the held jobs go afterwards.
        if session.has_ended() {
            return Some(job);
        }
        inbox.held.push_back(job);
        drop(inbox);
        if !self.watch.holding.swap(true, SeqCst) {
            self.watch.tower.wake();
        }
        None
    }

    #[inline]
    fn is_congested(&self, session: &Session) -> bool {
        let backlog = session.link.backlog() + session.courier.backlog();
        let window = self.settings.call_window;
        let largest = session.largest_reply.load(Relaxed);
        if backlog == 0 && largest != 0 {
            session.largest_reply.store(0, Relaxed);
        }
        // One reply may be of any size, and our own calls are no reason to hold the peer's.
        backlog > window
            && backlog - window > largest + session.peer.state.lock().outbox.in_flight()
    }

    /// For the I/O thread, which calls it each tick while any are held.
    pub(super) fn release_held(self: &Arc<Self>) {
        if !self.watch.holding.swap(false, SeqCst) {
            return;
        }
        for session in self.sessions() {
            let most = if self.is_congested(&session) {
                0
            } else {
                RELEASE
            };
            let mut inbox = session.peer.inbox.lock();
            let count = inbox.held.len().min(most);
            let released: Vec<_> = inbox.held.drain(..count).collect();
            self.watch.holding.fetch_or(!inbox.held.is_empty(), SeqCst);
            drop(inbox);
            self.submit(released);
        }
    }
}
