//! A value of any type behind a reference, and the thread on which such values are dropped.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::runtime::Handle;

use crate::call::Hub;
use crate::call::function::Outcome;
use crate::device::Device;

/// The reaper's thread ends after this long without work.
const LINGER: Duration = Duration::from_secs(1);

pub(super) type Shared = Arc<dyn Any + Send + Sync>;

/// Encodes a value of one type.
#[doc(hidden)]
pub type Encoder = fn(&dyn Any) -> Outcome;

#[doc(hidden)]
pub struct Value {
    /// `None` while a turn has it alone.
    pub(super) shared: Option<Shared>,
    pub(super) encoder: Encoder,
    /// The device that it has been placed on.
    pub(super) device: Option<Box<Device>>,
    reaper: Arc<Reaper>,
}

impl Value {
    pub(crate) fn new<T: Send + Sync + 'static>(
        hub: &Hub,
        value: T,
        encoder: Encoder,
        device: Option<Device>,
    ) -> Self {
        Self {
            shared: Some(Arc::new(value)),
            encoder,
            device: device.map(Box::new),
            reaper: hub.refs.reaper.clone(),
        }
    }
}

/// A destructor is user code. It may take the user's locks or make calls, so it runs under none of
/// ours, and never on a thread that reads a link.
impl Drop for Value {
    fn drop(&mut self) {
        if let Some(shared) = self.shared.take() {
            self.reaper.take(shared);
        }
    }
}

pub(super) struct Reaper {
    state: Mutex<State>,
    changed: Condvar,
    user_runtime: Handle,
}

#[derive(Default)]
struct State {
    pile: Vec<Shared>,
    has_thread: bool,
    is_busy: bool,
    is_closed: bool,
}

impl Reaper {
    pub(super) fn new(user_runtime: Handle) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::default(),
            changed: Condvar::new(),
            user_runtime,
        })
    }

    fn take(self: &Arc<Self>, value: Shared) {
        #[cfg(test)]
        if crate::simulation::is_on() {
            return drop(self.user_runtime.spawn(async { drop(value) }));
        }
        let mut state = self.state.lock();
        state.pile.push(value);
        if !state.has_thread {
            let (reaper, thread) = (self.clone(), std::thread::Builder::new());
            // If there is no thread to be had, the pile waits for the next value's attempt.
            let spawned = thread
                .name("rpc-reaper".to_owned())
                .spawn(move || reaper.work());
            state.has_thread = spawned.is_ok();
        } else if state.pile.len() == 1 {
            self.changed.notify_all();
        }
    }

    fn work(&self) {
        let (_entered, mut state) = (self.user_runtime.enter(), self.state.lock());
        while !state.pile.is_empty() {
            let pile = std::mem::take(&mut state.pile);
            state.is_busy = true;
            MutexGuard::unlocked(&mut state, || {
                // The panic hook has reported it, and the other values must still go.
                let reap = |value| drop(catch_unwind(AssertUnwindSafe(|| drop(value))));
                pile.into_iter().for_each(reap);
            });
            state.is_busy = false;
            self.changed.notify_all();
            let is_idle = |state: &mut State| state.pile.is_empty() && !state.is_closed;
            self.changed.wait_while_for(&mut state, is_idle, LINGER);
        }
        state.has_thread = false;
    }

    /// Waits, for at most `limit`, until all values that have been let go are dropped. True if some are left.
    pub(super) fn close(&self, limit: Duration) -> bool {
        let mut state = self.state.lock();
        state.is_closed = true;
        self.changed.notify_all();
        let has_work = |state: &mut State| state.is_busy || !state.pile.is_empty();
        self.changed.wait_while_for(&mut state, has_work, limit);
        has_work(&mut state)
    }
}
