//! The simulated device's streams: the current ones, the pool, and how work is ordered on them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use rpc_core::device::Streams;
use rpc_core::{Device, Storage};
use rpc_sim_streams::{Mark, Work};

use super::memory::Memory;
use super::{DEVICES, ENGINE, Gate, progress};

static DEFAULTS: LazyLock<Vec<Stream>> =
    LazyLock::new(|| (0..DEVICES).map(|_| Stream::new()).collect());
static SPARE: Mutex<Vec<rpc_sim_streams::Stream>> = Mutex::new(Vec::new());

thread_local! {
    static CURRENT: RefCell<BTreeMap<Device, Stream>> = const { RefCell::new(BTreeMap::new()) };
}

/// A queue of work. It serves any of the devices, and is current for one at a time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stream(Arc<Lease>);

#[derive(Debug, PartialEq, Eq)]
struct Lease(rpc_sim_streams::Stream);

impl Drop for Lease {
    fn drop(&mut self) {
        SPARE.lock().push(self.0);
    }
}

impl Default for Stream {
    fn default() -> Self {
        Self::new()
    }
}

impl Stream {
    /// A stream that nothing else uses, and that has no unfinished work.
    pub fn new() -> Self {
        // Not under the lock: the work that this runs may drop streams.
        let mut spare = std::mem::take(&mut *SPARE.lock());
        let is_idle = |&stream: &_| progress::has_finished(&ENGINE.record(stream));
        let idle = spare.iter().position(is_idle).map(|at| spare.remove(at));
        SPARE.lock().splice(..0, spare);
        Self(Arc::new(Lease(idle.unwrap_or_else(|| ENGINE.stream()))))
    }

    /// This thread's stream for `device`: the one entered last, or else the device's default one.
    pub fn current(device: Device) -> Self {
        let entered = CURRENT.with_borrow(|current| current.get(&device).cloned());
        entered.unwrap_or_else(|| DEFAULTS[device.index() as usize].clone())
    }

    /// Runs `work` with this as the thread's stream for `device`.
    pub fn enter<T>(&self, device: Device, work: impl FnOnce() -> T) -> T {
        entering([(device, self.clone())], work)
    }

    /// Holds later work until the gate is opened or dropped.
    pub fn gate(&self) -> Gate {
        ENGINE.gate(self.0.0)
    }

    /// Makes later work follow what `other` has been given so far.
    pub fn wait_for(&self, other: &Self) {
        self.wait(&other.record());
    }

    pub(super) fn wait(&self, mark: &Mark) {
        ENGINE.wait(self.0.0, mark);
    }

    pub(super) fn record(&self) -> Mark {
        ENGINE.record(self.0.0)
    }

    /// Queues `work` after `inputs` are ready, records its use of them, and gives its end.
    pub(super) fn submit<'a>(
        &self,
        inputs: impl IntoIterator<Item = &'a Storage>,
        work: Work,
    ) -> Mark {
        let inputs: Vec<_> = inputs.into_iter().map(Memory::of).collect();
        inputs.iter().for_each(|input| self.wait(&input.ready));
        ENGINE.submit(self.0.0, work);
        let end = self.record();
        inputs.iter().for_each(|input| input.uses.lock().join(&end));
        end
    }
}

fn entering<T>(streams: impl IntoIterator<Item = (Device, Stream)>, work: impl FnOnce() -> T) -> T {
    struct Restore(BTreeMap<Device, Stream>);
    impl Drop for Restore {
        fn drop(&mut self) {
            CURRENT.set(std::mem::take(&mut self.0));
        }
    }
    let _earlier = Restore(CURRENT.with_borrow(Clone::clone));
    CURRENT.with_borrow_mut(|current| current.extend(streams));
    work()
}

/// One handler's stream for each device.
pub(super) struct HandlerStreams(pub(super) Vec<(Device, Stream)>);

impl Streams for HandlerStreams {
    fn enter(&self, work: &mut dyn FnMut()) {
        entering(self.0.iter().cloned(), work);
    }
}
