//! Describing a worker before it joins.

use std::any::TypeId;
use std::fmt;
use std::sync::Arc;

use rpc_store::{Secret, Store};
use tokio::runtime::Handle;

use super::Agent;
use crate::call::{States, block_on};
use crate::device::Device;
use crate::error::JoinError;
use crate::link::Carrier;
use crate::settings::{Overrides, with_settings};

/// A worker that has not joined yet. Each setting's method wins over its environment variable.
#[must_use = "a builder does nothing until it joins"]
pub struct AgentBuilder {
    pub(super) name: String,
    pub(super) overrides: Overrides,
    pub(super) store: Option<Arc<dyn Store>>,
    pub(super) secret: Option<Secret>,
    pub(super) states: States,
    pub(super) carriers: Vec<Arc<dyn Carrier>>,
    pub(crate) introduction: Introduction,
}

/// What a binding tells the group as its worker joins.
#[derive(Clone, Debug, Default)]
pub struct Introduction {
    /// The worker's language, for [`workers_in`](crate::binding::workers_in).
    pub language: String,
    /// A key in the store, and its value. Joining fails with [`JoinError::Disagreement`] if another
    /// worker has given another value.
    pub agreement: Option<(String, String)>,
}

macro_rules! methods {
    ($($(#[$doc:meta])* $name:ident($argument:ty): $type:ty = $default:expr,
       $variable:literal, $parser:expr, $check:expr;)*) => {
        impl AgentBuilder {$(
            $(#[$doc])*
            #[doc = concat!("\n\nVariable: `", $variable, "`.")]
            pub fn $name(mut self, $name: $argument) -> Self {
                self.overrides.$name = Some($name.into());
                self
            }
        )*}
    };
}
with_settings!(methods);

impl AgentBuilder {
    pub(super) fn new(name: &str) -> Self {
        let (overrides, store, secret, states) = Default::default();
        Self {
            name: name.trim().to_owned(),
            overrides,
            store,
            secret,
            states,
            carriers: Vec::new(),
            introduction: Introduction::default(),
        }
    }

    /// Lets this worker's tensors on each source travel to the worker `to`, where they arrive on the
    /// target. Results come back the opposite way. Calls to oneself need a map too.
    ///
    /// Repeated calls add up. The maps of the whole group are checked as it joins.
    ///
    /// ```
    /// # use rpc_core::{Agent, Device};
    /// let cuda = |index| Device::new("cuda", index);
    /// let builder = Agent::builder("trainer").device_map("server", [(cuda(0), cuda(1))]);
    /// ```
    pub fn device_map(
        mut self,
        to: &str,
        pairs: impl IntoIterator<Item = (Device, Device)>,
    ) -> Self {
        let entry = |(source, target)| (source, to.trim().to_owned(), target);
        let maps = self.overrides.device_maps.get_or_insert_default();
        maps.0.extend(pairs.into_iter().map(entry));
        self
    }

    /// Meets the other workers on this store, in place of the one that a URL names.
    pub fn store(mut self, store: Arc<dyn Store>) -> Self {
        self.store = Some(store);
        self
    }

    /// The secret that all members share. Default: `TENSOR_RPC_SECRET`, or else the user's secret
    /// file, which is made on first use.
    pub fn secret(mut self, secret: Secret) -> Self {
        self.secret = Some(secret);
        self
    }

    /// Adds a kind of link of your own. It is tried after shared memory and before TCP, with each peer
    /// that has a carrier of the same name.
    pub fn carrier(mut self, carrier: impl Carrier) -> Self {
        self.carriers.push(Arc::new(carrier));
        self
    }

    /// Gives handlers a value, which they find by its type with
    /// [`CallContext::state`](crate::CallContext::state). A later value of the same type replaces it.
    pub fn state<T: Send + Sync + 'static>(mut self, state: T) -> Self {
        self.states.insert(TypeId::of::<T>(), Box::new(state));
        self
    }

    /// Waits until the whole group is there, and starts serving. Dropping the future gives up.
    ///
    /// Async handlers that have to wait go on as tasks of the tokio runtime that this is awaited in.
    /// Outside one, the agent starts a runtime for them.
    pub async fn join(self) -> Result<Agent, JoinError> {
        super::join::join(self, Handle::try_current().ok()).await
    }

    /// [`Self::join`], blocking this thread. Async handlers get a runtime of the agent's.
    pub fn join_blocking(self) -> Result<Agent, JoinError> {
        block_on(super::join::join(self, None))
    }
}

impl fmt::Debug for AgentBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AgentBuilder")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}
