//! Work on one stream, which keeps every block that it touches from being reused too early.
#![allow(unsafe_code, reason = "it enqueues work on raw addresses")]

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use rpc_core::device::Extent;
use smallvec::SmallVec;

use crate::driver::{Marks, Queue};
use crate::gpu::Gpu;
use crate::memory::{Block, Memory};
use crate::{Result, Stream};

/// The blocks that it writes must be new ones, which no other stream uses.
pub(crate) struct Work<'a> {
    pub(super) queue: &'a Queue,
    touched: SmallVec<Arc<Block>, 4>,
}

impl Work<'_> {
    /// Runs `enqueue` for `stream`, and marks the end of what it put there.
    pub(crate) fn on(
        stream: &Stream,
        enqueue: impl FnOnce(&mut Work) -> Result<()>,
    ) -> Result<Marks> {
        let (queue, touched) = (&*stream.queue, SmallVec::new());
        queue.ensure_not_capturing()?;
        let mut work = Work { queue, touched };
        let enqueued = enqueue(&mut work);
        // Even after an error, since a part of the work may be on the stream.
        let end = queue.mark_use()?;
        work.touched.iter().for_each(|block| block.used_until(&end));
        enqueued.map(|()| end)
    }

    /// As [`Self::on`], for work that reads `extents`, on a stream that follows them. If any is foreign,
    /// that is the current stream, so that its owner's later writes come after the work.
    pub(crate) fn reading(
        gpu: &Gpu,
        extents: &[Extent],
        enqueue: impl FnOnce(&mut Work) -> Result<()>,
    ) -> Result<Marks> {
        let storages = || extents.iter().map(|extent| &extent.storage);
        let stream = match storages().any(|storage| storage.is_foreign()) {
            true => Stream::current(gpu.device())?,
            false => gpu.streams.take()?,
        };
        let ready = Memory::readiness(storages())?;
        Self::on(&stream, |work| {
            work.queue.follow(&ready)?;
            enqueue(work)
        })
    }

    /// The address of `range`, which stays valid until the work has run.
    pub(super) fn touch(&mut self, block: &Arc<Block>, range: Range<usize>) -> CUdeviceptr {
        self.touched.push(block.clone());
        block.address_of(range)
    }

    /// Copies `range` of `from` into `to`, from byte `at` on.
    pub(crate) fn copy(
        &mut self,
        to: &Arc<Block>,
        at: usize,
        from: &Arc<Block>,
        range: Range<usize>,
    ) -> Result<()> {
        let len = range.len();
        if len == 0 {
            return Ok(());
        }
        let (target, source) = (self.touch(to, at..at + len), self.touch(from, range));
        // SAFETY: both ranges have been touched.
        unsafe { self.queue.copy(to.context, target, source, len) }
    }

    pub(super) fn copy_extent(&mut self, to: &Arc<Block>, at: usize, from: &Extent) -> Result<()> {
        let block = &Memory::of(&from.storage)?.block;
        self.copy(to, at, block, from.range.clone())
    }

    pub(crate) fn zero(&mut self, block: &Arc<Block>) -> Result<()> {
        if block.len == 0 {
            return Ok(());
        }
        let address = self.touch(block, 0..block.len);
        // SAFETY: the block has been touched.
        unsafe { self.queue.zero(address, block.len) }
    }
}
