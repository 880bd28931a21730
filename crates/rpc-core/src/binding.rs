//! What a binding to another language needs beyond the Rust API. Rust programs need none of it.
//!
//! A binding encodes its own values as [`Raw`] messages, and names its functions at run time with
//! [`serve`]. Its blocking waits take a check, so that a signal can end them.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

pub use crate::agent::Introduction;
pub use crate::call::{Duty, block_on_while, leave_pool};
pub use crate::peer::ReferenceCounts;
pub use crate::wire::Raw;

use crate::call::{self, Handler, Hold, Hub, Mode};
use crate::id::Seat;
use crate::wire::MAX_LABEL;
use crate::{Agent, AgentBuilder, Call, DeviceMap, RRef, ToWorker, WorkerInfo};

/// Serves calls to `name` in every agent of this process. False if a function has that name already.
///
/// The handler runs as a plain function does. Once its call has come it has no deadline, and it runs
/// even if the caller has given up.
pub fn serve(name: &str, handler: fn(Duty, Raw)) -> bool {
    call::add_function(name, None, Handler::Bound(handler))
}

/// As [`serve`], for a method that shares the value behind a reference with others.
pub fn serve_method(name: &str, handler: fn(Duty, Raw)) -> bool {
    call::add_function(name, Some(Mode::Shared), Handler::Bound(handler))
}

/// As [`serve`], for the binding's own traffic, which must not wait for a place among the `handler_threads`.
pub fn serve_unpooled(name: &str, handler: fn(Duty, Raw)) -> bool {
    call::add_function(name, None, Handler::Unpooled(handler))
}

/// A call that waits for no batch, as its caller may not be back soon. If it makes a value and times out
/// once it has been sent, the value is made all the same; see [`is_late`].
///
/// `depth` counts outside a handler. For a callback it is that of the call which the callback follows.
#[inline]
pub fn call(function: impl Into<Cow<'static, str>>, arguments: Raw, depth: u16) -> Call<Raw> {
    let mut call = Call::encoded(function.into(), Ok(arguments.0));
    (call.options.is_bound, call.options.depth) = (true, depth);
    call
}

/// A [`call`] that was let into a full queue, where one from Rust would have failed as `Overloaded`.
#[derive(Debug)]
pub struct Overflow(Seat, u64);

/// This thread's last call, if that overflowed. Unless its caller waits for the reply, it should wait for room.
#[inline]
pub fn overflow() -> Option<Overflow> {
    Hub::take_overflow().map(|(peer, id)| Overflow(peer, id))
}

impl Overflow {
    /// Waits until the queue has room again, or the call has left it.
    pub async fn room(self, agent: &Agent) {
        agent.hub().room_behind(self.0, self.1).await;
    }
}

/// Says what the binding's user has called, for logs, metrics, traces and the group's status.
#[inline]
pub fn label(mut call: Call<Raw>, label: &str) -> Call<Raw> {
    call.options.label = Some(label[..label.floor_char_boundary(MAX_LABEL)].into());
    call
}

/// Has the call spend credit apart from others, so that it holds none up however long its answer takes.
/// Its handler must make no calls.
pub fn apart(mut call: Call<Raw>) -> Call<Raw> {
    call.options.is_apart = true;
    call
}

/// Shows the worker as shutting down, for a binding that waits for the group before the agent does.
pub fn note_shutdown(agent: &Agent) {
    agent.hub().has_arrived.store(true, SeqCst);
}

/// Lets a socket read the call's foreign tensors in place, after the call has been made. The caller must
/// leave them alone until the call has ended, and their owners may be dropped on any thread.
pub fn lend(mut call: Call<Raw>) -> Call<Raw> {
    call.options.lends = true;
    call
}

/// The map by which the results of a worker's calls go back to it.
pub fn map_back(agent: &Agent, to: &WorkerInfo) -> Option<DeviceMap> {
    Some(agent.hub().assignment(to.to_worker())?.from.inverse())
}

impl Raw {
    /// Adds a reference, and gives its index.
    pub fn push_reference<T>(&mut self, rref: &RRef<T>) -> usize {
        self.references().push(rref.hold().to_reference());
        self.references().len() - 1
    }

    /// Takes the references, by index.
    pub fn take_references<T>(&mut self) -> impl Iterator<Item = RRef<T>> {
        let holds = self.references().drain(..).filter_map(Hold::from_reference);
        holds.map(RRef::new)
    }
}

/// The number of the worker that asked for a value, and of that value among those that it asked the same
/// owner for.
pub fn name_of<T>(rref: &RRef<T>) -> (u32, u64) {
    let key = rref.hold().key;
    (key.creator().0, key.number())
}

/// Whether this reference's own call to make its value has timed out.
pub fn is_late<T>(rref: &RRef<T>) -> bool {
    rref.hold().is_late.load(SeqCst)
}

/// Gives the builder an introduction.
pub fn introduce(mut builder: AgentBuilder, introduction: Introduction) -> AgentBuilder {
    builder.introduction = introduction;
    builder
}

/// By id, the workers that were introduced with this language.
pub fn workers_in(agent: &Agent, language: &str) -> Vec<WorkerInfo> {
    let members = agent.hub().members().into_iter();
    let speakers = members.filter(|&(seat, _)| agent.hub().language_of(seat) == language);
    speakers.map(|(_, info)| info).collect()
}

/// Whether the agent belongs to the parent of this process.
pub fn is_inherited(agent: &Agent) -> bool {
    agent.hub().is_inherited()
}

/// Whether the agent has shut down.
pub fn is_stopped(agent: &Agent) -> bool {
    agent.hub().is_stopped()
}

/// The state of the agent's references.
pub fn reference_counts(agent: &Agent) -> ReferenceCounts {
    agent.hub().reference_counts()
}

/// Work that may yet make calls, such as a reply's callback. Graceful shutdown waits until it is dropped.
pub struct Chore(Arc<Hub>);

impl Chore {
    /// Take it before the call whose reply starts the work.
    #[inline]
    pub fn new(agent: &Agent) -> Self {
        agent.hub().chores.fetch_add(1, SeqCst);
        Self(agent.hub().clone())
    }

    /// How many the agent has.
    pub fn count(agent: &Agent) -> usize {
        agent.hub().chores.load(SeqCst)
    }
}

impl Drop for Chore {
    #[inline]
    fn drop(&mut self) {
        self.0.chores.fetch_sub(1, SeqCst);
    }
}

impl fmt::Debug for Chore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Chore")
    }
}
