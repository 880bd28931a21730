//! Stopping a hub: first its calls and handlers, and then its links and threads.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::context::Served;
use super::hub::{Hub, Peer};
use crate::id::Seat;
use crate::wire::{Frame, Kind};

/// How long peers have to hang up after a goodbye. Closing first could lose it on the way.
const FAREWELL: Duration = Duration::from_secs(1);

impl Hub {
    #[inline]
    pub(crate) fn is_stopped(&self) -> bool {
        self.stopped.get().is_some()
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stopping.load(SeqCst)
    }

    /// Fails this worker's calls, cancels its handlers and tells its peers. It does not wait.
    ///
    /// `verdict` is the workers that the group lost, if the group is done.
    pub(crate) fn stop(self: &Arc<Self>, verdict: Option<&[Seat]>) {
        if self.is_inherited() {
            return;
        }
        self.stopped.get_or_init(|| {
            self.stopping.store(true, SeqCst);
            self.end_events();
            for peer in self.peers().iter() {
                peer.state.lock().stopped = true;
                self.refuse_calls(peer);
            }
            // Before any handler is cancelled, so that callers learn the true reason.
            self.sessions()
                .for_each(|session| session.signal(Frame::control(Kind::Goodbye, 0, &verdict)));
        });
        self.peers()
            .iter()
            .for_each(|peer| self.cancel_served(peer, |_| true));
        for session in self.sessions() {
            self.rest(&session);
        }
        self.handlers.close();
        self.close_books();
        self.observer.flush();
        self.changed.notify_waiters();
    }

    /// Ends the links and the I/O thread of a hub that has stopped.
    pub(crate) async fn close(self: &Arc<Self>) {
        let hung_up = self.until(|| self.sessions().next().is_none());
        if tokio::time::timeout(FAREWELL, hung_up).await.is_err() {
            tracing::debug!("some peers did not hang up");
        }
        self.hang_up();
        self.await_destructors().await;
    }

    /// As [`Self::close`], without waiting for the peers.
    pub(crate) fn hang_up(self: &Arc<Self>) {
        self.sessions()
            .for_each(|session| self.end_session(&session, "this agent has shut down"));
        self.watch.end();
        self.observer.flush();
    }

    /// Waits for a condition on the hub's links, its peers' standing or its being stopped.
    pub(crate) async fn until(&self, condition: impl Fn() -> bool) {
        loop {
            let changed = self.changed.notified();
            if condition() {
                return;
            }
            changed.await;
        }
    }

    /// Cancels those of the peer's calls that `which` picks.
    pub(super) fn cancel_served(self: &Arc<Self>, peer: &Peer, which: impl Fn(&Served) -> bool) {
        let mut inbox = peer.inbox.lock();
        let (calls, held) = (inbox.unanswered(), std::mem::take(&mut inbox.held));
        drop(inbox);
        calls
            .iter()
            .filter(|call| which(&call.0))
            .for_each(|call| call.0.cancel());
        self.submit(held);
    }
}
