//! The task that owns an agent's resources, and releases them in order when it ends.

use std::sync::Arc;

use rpc_store::{Status, StoreServer};
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;

use super::conclude::conclude;
use super::elastic::Membership;
use super::runtime::OwnRuntime;
use crate::call::Hub;
use crate::error::ShutdownError;
use crate::id::Seat;
use crate::peer::Note;
use crate::rref;

/// What a joined agent keeps going.
pub(super) struct Duties {
    pub(super) hub: Arc<Hub>,
    pub(super) notes: mpsc::UnboundedReceiver<(Seat, Note)>,
    pub(super) listening: JoinSet<()>,
    /// Turns surplus workers away, on a store that outlives the group.
    pub(super) doorman: JoinSet<()>,
    pub(super) server: Option<StoreServer>,
    /// That of an elastic group.
    pub(super) membership: Option<Membership>,
}

/// Also covers a join that is given up just as it succeeds.
impl Drop for Duties {
    fn drop(&mut self) {
        self.hub.stop(None);
        self.hub.hang_up();
        rref::clear_states(&self.hub);
    }
}

/// The agent's handle on that task.
pub(super) struct Life {
    arrived: Arc<Notify>,
    outcome: watch::Receiver<Option<Result<(), ShutdownError>>>,
}

impl Life {
    pub(super) fn start(duties: Duties, runtime: &Handle, runtimes: Vec<OwnRuntime>) -> Self {
        let (report, outcome) = watch::channel(None);
        let life = Self {
            arrived: Arc::default(),
            outcome,
        };
        let arrived = life.arrived.clone();
        runtime.spawn(async move {
            report.send_replace(Some(duties.live(&arrived).await));
            drop(runtimes);
        });
        life
    }

    /// This worker has nothing more to do, and waits for the others.
    pub(super) fn arrive(&self) {
        self.arrived.notify_one();
    }

    /// Waits until everything has been released.
    pub(super) async fn end(&self) -> Result<(), ShutdownError> {
        let mut outcome = self.outcome.clone();
        let outcome = outcome
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|outcome| outcome.clone());
        outcome.unwrap_or(Err(ShutdownError::Stopped))
    }
}

impl Duties {
    async fn live(mut self, arrived: &Notify) -> Result<(), ShutdownError> {
        let hub = self.hub.clone();
        let graceful = async {
            let Some(membership) = &mut self.membership else {
                arrived.notified().await;
                return conclude(&hub, &mut self.notes).await;
            };
            tokio::select! {
                biased;
                () = arrived.notified() => membership.drain().await,
                _ = membership.follow() => {}
            }
            Vec::new()
        };
        let lost = tokio::select! {
            biased;
            () = hub.until(|| hub.is_stopped()) => None,
            lost = graceful => Some(lost),
        };

        // Before anyone is told, since they may go straight on to join a new group on this store.
        self.doorman.shutdown().await;
        if let Some(server) = &self.server {
            server.stop_listening().await;
        }
        hub.stop(lost.as_deref());
        self.listening.shutdown().await;
        if let Some(mut membership) = self.membership.take() {
            membership.announce(Status::Left).await;
        }
        hub.close().await;
        if let Some(server) = self.server.take() {
            server.close().await;
        }

        let lost = lost.ok_or(ShutdownError::Stopped)?;
        let members = hub
            .members()
            .into_iter()
            .filter(|(seat, _)| lost.contains(seat));
        let cause = |(seat, info)| (info, hub.standing(seat).cause_of_loss());
        let (workers, causes): (Vec<_>, _) = members.map(cause).unzip();
        if workers.is_empty() {
            Ok(())
        } else {
            Err(ShutdownError::Lost { workers, causes })
        }
    }
}
