//! What users build on values behind references: objects, streams, names, and group operations.

mod directory;
mod gathering;
mod group;
mod handle;
mod local;
mod proxy;
mod source;
mod stream;

use std::any::TypeId;
use std::time::{Duration, Instant};

pub(crate) use directory::{Directory, lookup};
pub use group::{Gathering, Group, Replies};
pub use handle::RRef;
pub use local::{Local, LocalMut};
pub use proxy::{Keeping, Proxy, Receiver};
pub use source::{serve_fallible_stream, serve_stream};
pub use stream::RemoteStream;

use self::gathering::Rounds;
use crate::call::{CallContext, Hub, States};

/// Adds what every agent keeps for this folder.
pub(crate) fn add_states(states: &mut States) {
    states.insert(TypeId::of::<Directory>(), Box::<Directory>::default());
    states.insert(TypeId::of::<Rounds>(), Box::<Rounds>::default());
}

fn state<T: 'static>(hub: &Hub) -> &T {
    hub.state().expect("every agent has it")
}

/// For an agent that has stopped. These hold references, and those hold the agent's inside.
pub(crate) fn clear_states(hub: &Hub) {
    state::<Directory>(hub).clear();
    state::<Rounds>(hub).clear();
}

/// Ends in time for a handler to answer with a better error than that its call timed out.
async fn shortly_before_deadline(cx: &CallContext) {
    let Some(deadline) = cx.deadline() else {
        return std::future::pending().await;
    };
    let left = deadline.saturating_duration_since(Instant::now());
    let margin = (left / 5).min(Duration::from_millis(500));
    cx.origin().hub.sleep(left - margin).await;
}

/// The methods that an agent and a call's context both have, given an `origin` method.
macro_rules! worker_methods {
    () => {
        /// Sends a call whose result stays on the worker `to`, and returns a reference to it at once.
        ///
        /// Dropping the reference does not cancel the call. If the call fails or times out, every use of
        /// the reference fails with [`NotMade`](crate::CallErrorKind::NotMade).
        ///
        /// A name such as `"worker/cuda:1"` also places the value on a device. The CPU tensors among the
        /// arguments of this call and of the value's methods then move there. Their results come back by
        /// the caller's device map, or on the CPU if it has none for that worker.
        pub fn remote<T>(&self, to: impl crate::ToWorker, call: crate::Call<T>) -> crate::RRef<T> {
            crate::RRef::new(self.origin().remote(to.to_worker(), call))
        }

        /// A reference to a value that this worker owns from now on.
        pub fn rref<T: serde::Serialize + Send + Sync + 'static>(
            &self,
            value: T,
        ) -> crate::RRef<T> {
            crate::RRef::new(self.origin().wrap(value, crate::call::encode::<T>))
        }

        /// As [`Self::rref`], for a value that need not be serializable and so cannot be fetched.
        pub fn opaque_rref<T: Send + Sync + 'static>(&self, value: T) -> crate::RRef<T> {
            crate::RRef::new(self.origin().wrap(value, crate::call::refuse::<T>))
        }

        /// How many values this worker keeps for references, here or on other workers.
        pub fn owned_values(&self) -> usize {
            self.origin().hub.owned_values()
        }

        /// Lets any worker find a value by asking this one for `name`, with [`Self::lookup`]. That
        /// keeps the value alive, wherever it lives, until the name is unpublished or published anew.
        pub fn publish<T>(&self, name: &str, rref: &crate::RRef<T>) {
            crate::rref::Directory::set(self.origin().hub, name, Some(rref.cast()));
        }

        /// Takes back a name that this worker has published. False if it had not.
        pub fn unpublish(&self, name: &str) -> bool {
            crate::rref::Directory::set(self.origin().hub, name, None)
        }

        /// The value that the worker `on` has published as `name`. It waits for that as long as a
        /// call may take. If the value is not a `T`, its uses fail and say so.
        pub fn lookup<T>(
            &self,
            on: impl crate::ToWorker,
            name: &str,
        ) -> crate::Reply<crate::RRef<T>> {
            crate::rref::lookup(self.origin(), on.to_worker(), name)
        }

        /// All workers, for barriers, gathering and calling them at once.
        pub fn everyone(&self) -> crate::Group {
            crate::Group::of_all(self.origin())
        }

        /// Some workers, for barriers, gathering and calling them at once. Their order and any
        /// repeats make no difference.
        pub fn group(
            &self,
            workers: impl IntoIterator<Item: crate::ToWorker>,
        ) -> Result<crate::Group, crate::GroupError> {
            crate::Group::of(self.origin(), workers)
        }
    };
}
pub(crate) use worker_methods;

impl CallContext {
    worker_methods!();
}
