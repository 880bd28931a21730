//! Waiting until a peer can be called.

use std::cell::Cell;
use std::sync::Arc;

use super::context;
use super::hub::{Hub, Peer, PeerState};
use super::session::Session;
use crate::error::{CallError, CallErrorKind};
use crate::id::{Seat, WorkerKey};
use crate::memory::Buffer;

thread_local! {
    /// The callee and number of a binding's call that has just filled its queue.
    static OVERFLOW: Cell<Option<(Seat, u64)>> = const { Cell::new(None) };
}

impl Hub {
    pub(super) fn note_overflow(peer: Seat, call: u64) {
        OVERFLOW.set(Some((peer, call)));
    }

    #[inline]
    pub(crate) fn take_overflow() -> Option<(Seat, u64)> {
        OVERFLOW.take()
    }

    /// Waits until `call` is no longer in a full queue.
    pub(crate) async fn room_behind(self: &Arc<Self>, peer: Seat, call: u64) {
        let Some(peer) = self.peer(WorkerKey::Seat(peer)) else {
            return;
        };
        loop {
            let changed = peer.changed.notified();
            let session = {
                let mut state = peer.state.lock();
                if !state.outbox.overflows(call) {
                    return;
                }
                state.wants_credit = true;
                state.session.clone()
            };
            if let Some(session) = session {
                self.rest(&session);
            }
            changed.await;
        }
    }

    /// Waits until a call of any size, made from here, would leave at once.
    pub(crate) async fn ready(
        self: &Arc<Self>,
        to: WorkerKey<'_>,
        depth: Option<u16>,
    ) -> Result<(), CallError> {
        let depth = depth
            .or_else(|| context::with_current(|parent| Some(parent?.depth)))
            .map_or(0, |depth| depth.saturating_add(1));
        let outcome = self
            .wait_until(to, |state| state.outbox.is_ready(depth))
            .await;
        outcome.map(drop).map_err(|kind| self.error(to, "", kind))
    }

    /// A buffer in the memory shared with `to`, if the link to it has such.
    pub(crate) async fn allocate_for(
        self: &Arc<Self>,
        to: WorkerKey<'_>,
        len: usize,
    ) -> Result<Buffer, CallError> {
        let fail = |kind| self.error(to, "", kind);
        let session = self.wait_until(to, |_| true).await.map_err(fail)?;
        session
            .link
            .allocate(len)
            .map_or_else(|| Buffer::zeros(len), Ok)
            .map_err(|error| fail(error.into()))
    }

    /// Waits until there is a link to `to` and `enough` holds.
    async fn wait_until(
        self: &Arc<Self>,
        to: WorkerKey<'_>,
        enough: impl Fn(&PeerState) -> bool,
    ) -> Result<Arc<Session>, CallErrorKind> {
        if self.is_elastic() && !self.is_inherited() {
            let has_come = |peer: &Arc<Peer>| peer.state.lock().refusal().is_none();
            tokio::select! {
                biased;
                () = self.until(|| self.is_stopped() || self.peer(to).is_some_and(has_come)) => {}
                () = async { self.sleep(self.settings.join_timeout).await } => {}
            }
        }
        let peer = self.callee(to)?;
        let failed_dials = peer.state.lock().failed_dials;
        loop {
            let changed = peer.changed.notified();
            let session = {
                let mut state = peer.state.lock();
                if let Some(refusal) = state.refusal() {
                    return Err(refusal);
                }
                match &state.session {
                    Some(session) if enough(&state) => return Ok(session.clone()),
                    None if state.failed_dials != failed_dials => {
                        return Err(CallErrorKind::Unreachable(state.trouble.clone()));
                    }
                    _ => self.want_link(peer, &mut state),
                }
                state.wants_credit = true;
                state.session.clone()
            };
            if let Some(session) = session {
                self.rest(&session);
            }
            changed.await;
        }
    }
}
