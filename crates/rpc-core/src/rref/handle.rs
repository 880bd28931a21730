//! The remote reference.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::sync::Arc;

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Keeping, Proxy};
use crate::call::{Call, Function, Hold, Mode, Reply, Returned};
use crate::id::{Seat, ValueKey, WorkerInfo};
use crate::wire::{Message, Reference};

const FETCH: &str = "RRef.fetch";
const MADE: &str = "RRef.made";

inventory::submit!(Function::plain(
    FETCH,
    module_path!(),
    Some(Mode::Shared),
    |_, invocation| {
        let ((), scope) = invocation.open()?;
        scope.access().encode().map(Returned::Encoded)
    }
));

inventory::submit!(Function::asynchronous(
    MADE,
    module_path!(),
    Some(Mode::Shared),
    |_, _| { Box::pin(async { Message::encode(&()).map(Returned::Encoded) }) }
));

/// A reference to a value of type `T` that lives on one worker, its owner.
///
/// It can be cloned, and passed inside any argument or result, even before the value exists. The value
/// is dropped soon after the last reference to it has been dropped, or has died with its worker.
/// [`#[object]`](crate::object) makes the methods of `T` callable through it.
///
/// ```
/// # use rpc_core::{Agent, RRef, function};
/// #[function]
/// fn squares(n: u64) -> Vec<u64> {
///     (0..n).map(|i| i * i).collect()
/// }
///
/// #[function]
/// async fn add_up(numbers: RRef<Vec<u64>>) -> anyhow::Result<u64> {
///     Ok(numbers.local().await?.iter().sum())
/// }
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// # let store = std::sync::Arc::new(rpc_core::store::MemoryStore::new());
/// # let secret = rpc_core::store::Secret::new("example")?;
/// # let agent = Agent::builder("server").world_size(1).store(store).secret(secret).join().await?;
/// let numbers = agent.remote("server", squares(4));
/// assert_eq!(agent.call(numbers.owner(), add_up(numbers.clone())).await?, 14);
/// assert_eq!(numbers.fetch().await?, [0, 1, 4, 9]);
/// # Ok(()) }
/// ```
pub struct RRef<T> {
    pub(super) hold: Arc<Hold>,
    value: PhantomData<fn() -> T>,
}

impl<T> RRef<T> {
    pub(crate) fn new(hold: Arc<Hold>) -> Self {
        let value = PhantomData;
        Self { hold, value }
    }

    pub(crate) fn hold(&self) -> &Arc<Hold> {
        &self.hold
    }

    pub(crate) fn cast<U>(&self) -> RRef<U> {
        RRef::new(self.hold.clone())
    }

    /// The worker that the value lives on.
    pub fn owner(&self) -> &WorkerInfo {
        self.hold.owner()
    }

    /// Whether that is this worker.
    pub fn is_owner(&self) -> bool {
        self.hold.owner == self.hold.hub.own_seat()
    }

    /// A copy of the value, once it has been made and this worker's earlier calls on it have run.
    pub fn fetch(&self) -> Reply<T>
    where
        T: DeserializeOwned,
    {
        self.with().fetch()
    }

    /// Ends once the value has been made, or with why it was not.
    pub fn made(&self) -> Reply<()> {
        self.with().made()
    }

    /// Calls a method by name, as in `call(Call::by_name("Counter.add", (1,)))`.
    pub fn call<R>(&self, call: Call<R>) -> Reply<R> {
        self.hold.call(call)
    }

    /// For calls with options, as in `counter.with().timeout(limit).add(1)`.
    pub fn with(&self) -> Proxy<'_, T> {
        Proxy::new(self)
    }

    /// For calls whose results stay with the owner: `counter.remote().add(1)` is another `RRef`.
    pub fn remote(&self) -> Keeping<'_, T> {
        self.with().remote()
    }

    fn identity(&self) -> (u64, Seat, ValueKey) {
        (self.hold.group(), self.hold.owner, self.hold.key)
    }
}

impl<T> Proxy<'_, T> {
    /// [`RRef::fetch`], with these options.
    pub fn fetch(&self) -> Reply<T>
    where
        T: DeserializeOwned,
    {
        self.call(Call::new(FETCH.into(), ()))
    }

    /// [`RRef::made`], with these options.
    pub fn made(&self) -> Reply<()> {
        self.call(Call::new(MADE.into(), ()))
    }
}

impl<T> Clone for RRef<T> {
    fn clone(&self) -> Self {
        self.cast()
    }
}

/// References are equal if they are to the same value, however they came here.
impl<T> PartialEq for RRef<T> {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl<T> Eq for RRef<T> {}

impl<T> Hash for RRef<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl<T> fmt::Debug for RRef<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (owner, key) = (self.owner().name(), self.hold.key);
        write!(f, "RRef({}.{} on {owner:?})", key.creator(), key.number())
    }
}

impl<T> Serialize for RRef<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.hold.to_reference().serialize(serializer)
    }
}

impl<'de, T> Deserialize<'de> for RRef<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let hold = Hold::from_reference(Reference::deserialize(deserializer)?);
        (hold.map(Self::new)).ok_or_else(|| D::Error::custom("a reference was not handed over"))
    }
}
