//! A stretch of memory that streams use, and that is let go only after they have.

use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::CUdeviceptr;
use parking_lot::Mutex;
use rpc_core::device::DeviceError;

use super::Gauge;
use crate::driver::{Context, Marks, Queue, is_forked};
use crate::lane::{OWNERS, SUPPLY};
use crate::{Result, progress};

/// How soon a stream that is capturing a graph is looked at again.
const CAPTURE_PAUSE: Duration = Duration::from_millis(50);
/// More streams than a program keeps. Past it, only the work that the earlier ones have so far counts,
/// or a block that is lent for ever to passing streams would keep them all alive.
const MOST_BORROWERS: usize = 256;

/// The blocks that have been dropped and wait for their uses.
static LEAVING: Gauge = Gauge::new();

/// Keeps a block's memory valid. Dropping it gives the memory back, and must not block.
type Home = Box<dyn Send + Sync>;

/// Memory on a device, pinned on the host, or in another process.
pub(crate) struct Block {
    /// The context that has the address.
    pub(crate) context: &'static Context,
    address: CUdeviceptr,
    pub(crate) len: usize,
    uses: Mutex<Uses>,
    home: Home,
}

#[derive(Default)]
struct Uses {
    marks: Marks,
    /// Streams on which any work may use the block, whenever it is enqueued.
    borrowers: Vec<Arc<Queue>>,
}

impl Block {
    pub(crate) fn new(
        context: &'static Context,
        address: CUdeviceptr,
        len: usize,
        home: impl Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            context,
            address,
            len,
            uses: Mutex::default(),
            home: Box::new(home),
        })
    }

    pub(crate) fn empty(context: &'static Context) -> Arc<Self> {
        Self::new(context, 0, 0, ())
    }

    /// Memory that lives as long as `owner`, whose drop may block or run any code.
    pub(crate) fn lent(
        context: &'static Context,
        address: CUdeviceptr,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Arc<Self> {
        Self::new(context, address, len, Lender(context, Box::new(owner)))
    }

    /// Whether some memory will come back once a stream has moved on.
    pub(super) fn any_is_leaving() -> bool {
        LEAVING.read() > 0
    }

    /// Where `range` starts.
    ///
    /// # Panics
    /// Unless it lies within the block.
    pub(crate) fn address_of(&self, range: Range<usize>) -> CUdeviceptr {
        assert!(range.start <= range.end && range.end <= self.len);
        self.address + range.start as CUdeviceptr
    }

    pub(crate) fn used_until(&self, marks: &Marks) {
        self.uses.lock().marks.add(marks);
    }

    /// Counts all work on `queue` as a use, until the block is written or dropped.
    pub(crate) fn lend_to(&self, queue: &Arc<Queue>) {
        let mut uses = self.uses.lock();
        if uses.borrowers.iter().any(|it| it.raw() == queue.raw()) {
            return;
        } else if uses.borrowers.len() >= MOST_BORROWERS {
            // After an error they stay, which is safe.
            _ = uses.recall();
        }
        uses.borrowers.push(queue.clone());
    }

    /// The end of all uses so far.
    pub(crate) fn uses(&mut self) -> Result<&Marks> {
        let uses = self.uses.get_mut();
        uses.recall()?;
        Ok(&uses.marks)
    }
}

impl Uses {
    /// Turns the borrowers into marks.
    fn recall(&mut self) -> Result<()> {
        while let Some(queue) = self.borrowers.last() {
            self.marks.add(&queue.unfinished()?);
            self.borrowers.pop();
        }
        Ok(())
    }

    fn then_drop(mut self, home: Home) {
        // A device that has failed runs nothing more, so only a capture is a reason to ask again.
        if self.recall().is_err() && self.borrowers.last().is_some_and(is_alive) {
            return SUPPLY.run_after(CAPTURE_PAUSE, || self.then_drop(home));
        }
        // Most uses have long passed, and then no thread needs waking.
        if !self.marks.iter().all(|mark| mark.poll() == Ok(true)) {
            let leaving = LEAVING.count(1);
            progress::after(self.marks, |_| drop((home, leaving)));
        }
    }
}

fn is_alive(queue: &Arc<Queue>) -> bool {
    queue.is_capturing() == Ok(true) || queue.is_idle().is_ok()
}

impl Drop for Block {
    fn drop(&mut self) {
        let uses = mem::take(self.uses.get_mut());
        let home = mem::replace(&mut self.home, Box::new(()));
        match is_forked() {
            true => mem::forget((uses, home)),
            false => uses.then_drop(home),
        }
    }
}

struct Lender(&'static Context, Box<dyn Send + Sync>);

impl Drop for Lender {
    fn drop(&mut self) {
        let (context, owner) = (self.0, mem::replace(&mut self.1, Box::new(())));
        OWNERS.run(move || {
            // An owner that frees the memory may count on its context being current. At the end of
            // the process it must not call the driver either.
            match context.enter() {
                Err(DeviceError::Unavailable(_)) => mem::forget(owner),
                _entered => drop(owner),
            }
        });
    }
}
