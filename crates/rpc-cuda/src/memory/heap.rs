//! The caching allocator: blocks cut from segments that outlive them.

use std::sync::{Arc, Once};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rpc_core::Device;
use rpc_core::device::{DeviceError, Pending};

use super::{AGING, Block, Class, Need, Space, fresh_start};
use crate::driver::{Allocation, Context, Side};
use crate::lane::{DISPOSAL, SUPPLY};
use crate::{Result, progress, route};

/// How long a full device is given to yield the memory that is on its way back.
const PATIENCE: Duration = Duration::from_secs(5);
/// How long peers are given to say that they will yield some.
const PEERS_PATIENCE: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_millis(5);

pub(crate) struct Heap {
    context: &'static Context,
    side: Side,
    space: Mutex<Space<Allocation>>,
    aging: Once,
}

/// Gives a block's place back when dropped.
struct Lease(&'static Heap, usize);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.space.lock().give(self.1);
    }
}

impl Heap {
    pub(crate) fn new(context: &'static Context, side: Side) -> Self {
        Self {
            context,
            side,
            space: Mutex::default(),
            aging: Once::new(),
        }
    }

    /// The bytes that are in blocks, and those that are free.
    pub(crate) fn usage(&self) -> (usize, usize) {
        let space = self.space.lock();
        (space.taken(), space.capacity() - space.taken())
    }

    /// A block that no stream uses. It calls the driver, and may block, only if the cache has none.
    pub(crate) fn allocate(&'static self, len: usize) -> Result<Arc<Block>> {
        if let Some(block) = self.cached(len) {
            return Ok(block);
        }
        let class = Class::of(len);
        let need = Need { class, len };
        let mut space = self.space.lock();
        let (outgrown, roomy) = (space.remove_outgrown(need), space.roomy(need));
        drop(space);
        dispose(outgrown);
        let segment = self.segment(need, roomy)?;
        self.aging.call_once(|| SUPPLY.repeat(AGING, || self.age()));
        let mut space = self.space.lock();
        space.add(fresh_start(segment.len), segment.len, class, segment);
        Ok(self.cut(&mut space, len).expect("the new segment has room"))
    }

    /// Blocks of these sizes, for threads that must not block.
    pub(crate) fn allocate_soon(&'static self, lens: &[usize]) -> Pending<Vec<Arc<Block>>> {
        let (sender, outcome) = progress::promise();
        self.allocate_then(lens, |blocks| _ = sender.send(blocks));
        outcome
    }

    /// Gives `then` blocks of these sizes: here if the cache has them, and else on a thread that may block.
    pub(crate) fn allocate_then(
        &'static self,
        lens: &[usize],
        then: impl FnOnce(Result<Vec<Arc<Block>>>) + Send + 'static,
    ) {
        let mut blocks: Vec<_> = lens.iter().map_while(|&len| self.cached(len)).collect();
        let missing = lens[blocks.len()..].to_vec();
        if missing.is_empty() {
            return then(Ok(blocks));
        }
        SUPPLY.run(move || {
            let add = |len| self.allocate(len).map(|block| blocks.push(block));
            then(missing.into_iter().try_for_each(add).map(|()| blocks));
        });
    }

    /// A block that no stream uses, if the cache has one.
    pub(crate) fn cached(&'static self, len: usize) -> Option<Arc<Block>> {
        match len {
            0 => Some(Block::empty(self.context)),
            _ => self.cut(&mut self.space.lock(), len),
        }
    }

    fn cut(&'static self, space: &mut Space<Allocation>, len: usize) -> Option<Arc<Block>> {
        let start = space.take(len, Class::of(len))?;
        let (segment, offset) = space.locate(start);
        let address = segment.address + offset;
        Some(Block::new(self.context, address, len, Lease(self, start)))
    }

    /// New memory from the driver: `roomy` bytes if it has them, and else just enough. It blocks.
    pub(crate) fn segment(&self, need: Need, roomy: usize) -> Result<Allocation> {
        let allocate = |len| Allocation::new(self.context, self.side, len);
        if let Some(segment) = allocate(roomy)? {
            return Ok(segment);
        }
        let peers_may_yield = self.side == Side::Device && route::shrink(self.context.device);
        let began = Instant::now();
        loop {
            // Read first, so that what comes back during the attempt earns another.
            let hopeful = Block::any_is_leaving()
                || !DISPOSAL.is_idle()
                || peers_may_yield && began.elapsed() < PEERS_PATIENCE;
            self.empty_cache();
            if let Some(segment) = allocate(need.least())? {
                return Ok(segment);
            } else if !hopeful || began.elapsed() > PATIENCE {
                let device = match self.side {
                    Side::Device => self.context.device,
                    Side::Host => Device::CPU,
                };
                let bytes = need.len;
                return Err(DeviceError::OutOfMemory { device, bytes });
            }
            thread::sleep(RETRY);
        }
    }

    /// Frees the segments that have no blocks. It may wait for the device.
    pub(crate) fn empty_cache(&self) {
        let unused = self.space.lock().remove_unused();
        drop(unused);
    }

    fn age(&self) -> bool {
        // Pinning is slow enough that the first segments are worth keeping.
        let kept = match self.side {
            Side::Device => 0,
            Side::Host => Class::ALL.map(Class::first_segment).iter().sum(),
        };
        let mut space = self.space.lock();
        // A free that waits for the device may hold up other threads' driver calls.
        if space.capacity() > kept && progress::is_idle() {
            dispose(space.age());
        }
        true
    }
}

fn dispose(segments: Vec<(usize, Allocation)>) {
    if !segments.is_empty() {
        DISPOSAL.run(|| drop(segments));
    }
}
