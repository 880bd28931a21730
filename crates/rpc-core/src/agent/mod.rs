//! The agent: one worker's membership of a group, from joining to shutdown.

mod builder;
mod conclude;
mod elastic;
mod fixed;
mod join;
mod life;
mod onlooker;
mod roll_call;
mod runtime;
mod venue;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub use builder::{AgentBuilder, Introduction};
pub use onlooker::{Onlooker, StatusError};
use serde::de::DeserializeOwned;

use self::life::Life;
use crate::call::{Call, Hub, LinkStatus, Origin, Reply, WorkerEvents, block_on};
use crate::device::{Device, DeviceMap, Storage};
use crate::error::{CallError, CallErrorKind, ShutdownError};
use crate::id::{ToWorker, WorkerInfo};
use crate::tensor::{DType, Tensor};

/// One worker of a group. It serves the program's `#[function]`s, and calls those of other workers.
///
/// Clones are cheap, and are all the same worker. Dropping the last one is [`Agent::shutdown_now`].
#[derive(Clone)]
pub struct Agent(Arc<Inner>);

struct Inner {
    hub: Arc<Hub>,
    address: Option<SocketAddr>,
    life: Life,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.hub.stop(None);
    }
}

impl Agent {
    /// Starts to describe the worker of this name. Names match `[A-Za-z0-9_:-]{1,127}`.
    pub fn builder(name: &str) -> AgentBuilder {
        AgentBuilder::new(name)
    }

    #[inline]
    fn origin(&self) -> Origin<'_> {
        let (hub, parent) = (&self.0.hub, None);
        Origin { hub, parent }
    }

    #[inline]
    pub(crate) fn hub(&self) -> &Arc<Hub> {
        &self.0.hub
    }

    /// This worker.
    pub fn info(&self) -> &WorkerInfo {
        self.0.hub.info()
    }

    /// By id: every worker of a fixed group, or those that are in an elastic one now.
    pub fn workers(&self) -> Vec<WorkerInfo> {
        let members = self.0.hub.members().into_iter();
        members.map(|(_, info)| info).collect()
    }

    /// Who joins, leaves and dies from now on, after a `Joined` for each worker that is there.
    pub fn events(&self) -> WorkerEvents {
        self.0.hub.events()
    }

    /// The worker with this name or id.
    pub fn worker(&self, which: impl ToWorker) -> Option<WorkerInfo> {
        self.0.hub.worker(which.to_worker()).cloned()
    }

    /// Where this worker listens for TCP links, if it does.
    pub fn address(&self) -> Option<SocketAddr> {
        self.0.address
    }

    /// The link that is open to a worker. Links open on first use.
    pub fn link(&self, to: impl ToWorker) -> Option<LinkStatus> {
        self.0.hub.link_status(to.to_worker())
    }

    /// The map by which this worker's calls reach a worker's devices, if there is such a worker.
    pub fn device_map(&self, to: impl ToWorker) -> Option<DeviceMap> {
        Some(self.0.hub.assignment(to.to_worker())?.to.clone())
    }

    /// The devices that a worker uses, without the CPU, if there is such a worker.
    pub fn devices(&self, of: impl ToWorker) -> Option<Vec<Device>> {
        let devices = &self.0.hub.assignment(of.to_worker())?.devices;
        Some(devices.iter().copied().collect())
    }

    /// Sends a call at once, and returns its future result. Dropping that cancels the call.
    ///
    /// If too many bytes of calls to that worker are unanswered, the call is queued. If that queue is
    /// full as well, it fails as [`Overloaded`](CallErrorKind::Overloaded); see [`Agent::ready`].
    #[inline]
    pub fn call<T>(&self, to: impl ToWorker, call: Call<T>) -> Reply<T> {
        self.origin().call(to.to_worker(), call)
    }

    /// Sends a call and blocks this thread until its result is there. It waits however full the queue is.
    pub fn call_blocking<T: DeserializeOwned>(
        &self,
        to: impl ToWorker,
        call: Call<T>,
    ) -> Result<T, CallError> {
        self.origin().call_patiently(to.to_worker(), call).wait()
    }

    /// Waits until there is a link to a worker, and a call to it would not be queued. Cancel-safe.
    ///
    /// In an elastic group it first waits, up to the join timeout, until such a worker is there.
    pub async fn ready(&self, to: impl ToWorker) -> Result<(), CallError> {
        self.0.hub.ready(to.to_worker(), None).await
    }

    /// A tensor of zeros in the memory that is shared with a worker. Cancel-safe.
    ///
    /// If it is moved into a call to that worker as its only handle, it travels with no copy. Over
    /// other links it is an ordinary tensor.
    pub async fn shared_zeros(
        &self,
        to: impl ToWorker,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Tensor, CallError> {
        let (hub, to) = (&self.0.hub, to.to_worker());
        let fail = |error: crate::TensorError| {
            hub.error(to, "", CallErrorKind::OutOfMemory(error.to_string()))
        };
        let buffer = hub
            .allocate_for(to, Tensor::size_for(dtype, shape).map_err(fail)?)
            .await?;
        Tensor::filling(Storage::host(buffer), dtype, shape).map_err(fail)
    }

    crate::rref::worker_methods!();

    /// Goes on serving until every worker has called this and no call is left anywhere, and then stops.
    ///
    /// In an elastic group it waits for no other worker: it stops new calls from coming, and ends once
    /// its own calls have.
    ///
    /// It has no time limit, but does not wait for dead workers: it reports them. If the future is
    /// dropped after its first poll, the shutdown goes on.
    pub async fn shutdown(&self) -> Result<(), ShutdownError> {
        if self.0.hub.is_inherited() {
            return Err(ShutdownError::Stopped);
        }
        self.0.hub.has_arrived.store(true, Relaxed);
        self.0.life.arrive();
        self.0.life.end().await
    }

    /// [`Agent::shutdown`], blocking this thread.
    pub fn shutdown_blocking(&self) -> Result<(), ShutdownError> {
        block_on(self.shutdown())
    }

    /// Stops without waiting for the group: calls to and from this worker fail, and its async handlers
    /// are cancelled. The other workers' graceful shutdown reports it as lost.
    pub async fn shutdown_now(&self) {
        if !self.0.hub.is_inherited() {
            self.0.hub.stop(None);
            // That says how the group ended, which is no concern of this call.
            let _ = self.0.life.end().await;
        }
    }

    /// [`Agent::shutdown_now`], blocking this thread.
    pub fn shutdown_now_blocking(&self) {
        block_on(self.shutdown_now());
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Agent").field(self.info()).finish()
    }
}
