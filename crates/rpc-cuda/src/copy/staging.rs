//! Copies to and from the host, by way of pinned memory, so that no thread waits for them.
#![allow(unsafe_code, reason = "it views pinned memory as bytes")]

use std::ops::Range;
use std::sync::Arc;
use std::{ptr, slice};

use futures_util::future::{FutureExt, Shared};
use rpc_core::Storage;
use rpc_core::device::{DeviceError, Extent, Landing, Pending};

use super::Work;
use crate::driver::Marks;
use crate::gpu::Gpu;
use crate::memory::{Block, Memory};
use crate::{Result, progress};

/// Pinned memory whose bytes have all been written, and that no stream writes any more.
pub(crate) struct Pinned(Arc<Block>);

fn host_address(block: &Block) -> *mut u8 {
    match block.len {
        0 => ptr::dangling_mut(),
        len => ptr::with_exposed_provenance_mut(block.address_of(0..len) as usize),
    }
}

impl Pinned {
    pub(crate) fn copy_of(gpu: &'static Gpu, bytes: &[u8]) -> Result<Self> {
        let block = gpu.pinned.allocate(bytes.len())?;
        // SAFETY: the block is host memory of that size, and nothing else uses a new one.
        unsafe { host_address(&block).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(Self(block))
    }

    /// Starts to copy the bytes to `places`, which are on `gpu`, one after another.
    pub(crate) fn upload<'a>(
        &self,
        gpu: &Gpu,
        places: impl IntoIterator<Item = (&'a Arc<Block>, Range<usize>)>,
    ) -> Result<Marks> {
        Work::on(&gpu.streams.take()?, |work| {
            let mut at = 0;
            for (block, range) in places {
                work.copy(block, range.start, &self.0, at..at + range.len())?;
                at += range.len();
            }
            Ok(())
        })
    }
}

impl AsRef<[u8]> for Pinned {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the type's own promise.
        unsafe { slice::from_raw_parts(host_address(&self.0), self.0.len) }
    }
}

/// Starts to copy `extents` to the host, one after another, and gives `then` the bytes.
pub(crate) fn download(
    gpu: &'static Gpu,
    extents: &[Extent],
    then: impl FnOnce(Result<Pinned>) + Send + 'static,
) {
    let start = || {
        let block = gpu.pinned.allocate(extents.iter().map(Extent::len).sum())?;
        let copied = Work::reading(gpu, extents, |work| {
            let mut at = 0;
            for extent in extents {
                work.copy_extent(&block, at, extent)?;
                at += extent.len();
            }
            Ok(())
        })?;
        Ok((block, copied))
    };
    match start() {
        Ok((block, copied)) => progress::after(copied, |end| then(end.map(|()| Pinned(block)))),
        Err(error) => then(Err(error)),
    }
}

/// Storages that are being filled from the host.
pub(crate) struct Filling {
    gpu: &'static Gpu,
    blocks: Shared<Pending<Arc<[Arc<Block>]>>>,
}

impl Filling {
    pub(crate) fn new(gpu: &'static Gpu, lens: &[usize]) -> Self {
        let blocks = gpu.memory.allocate_soon(lens);
        let blocks = async { Ok(blocks.await?.into()) }.boxed().shared();
        Self { gpu, blocks }
    }
}

impl Landing for Filling {
    fn write(&mut self, bytes: &[u8], places: &[(usize, Range<usize>)]) -> Pending<()> {
        let (gpu, blocks, places) = (self.gpu, self.blocks.clone(), places.to_vec());
        let pinned = Pinned::copy_of(gpu, bytes);
        Box::pin(async move {
            let blocks = blocks.await?;
            let places = places
                .into_iter()
                .map(|(index, part)| (&blocks[index], part));
            let copied = pinned?.upload(gpu, places)?;
            progress::passed(copied).await
        })
    }

    fn finish(self: Box<Self>) -> Result<Vec<Storage>> {
        let early =
            || DeviceError::Failed("storages were finished before they were written".into());
        let blocks = self.blocks.now_or_never().ok_or_else(early)??;
        let storage = |block: &Arc<Block>| Memory::storage(block.clone(), Marks::default());
        Ok(blocks.iter().map(storage).collect())
    }
}
