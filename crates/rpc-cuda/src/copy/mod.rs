//! Moving bytes on a GPU, between GPUs, and to and from the host.

mod gather;
mod staging;
mod work;

use std::sync::Arc;

use rpc_core::Storage;
use rpc_core::device::Extent;

pub(crate) use self::gather::{gather, gather_kernel};
pub(crate) use self::staging::{Filling, Pinned, download};
pub(crate) use self::work::Work;
use crate::Result;
use crate::driver::Marks;
use crate::gpu::Gpu;
use crate::memory::{Block, Memory};
use crate::stream::current_work;

/// Makes `extents` ready only once the current stream has come this far too.
pub(crate) fn capture(gpu: &Gpu, extents: &mut [Extent]) -> Result<()> {
    let work = current_work(gpu)?;
    for extent in extents {
        let memory = Memory::of(&extent.storage)?;
        if !work.have_passed() {
            let mut alias = memory.clone();
            alias.ready.add(&work);
            extent.storage = Storage::from_device(alias);
        }
    }
    Ok(())
}

/// Copies each of `extents`, which are on `gpu`, to a block of its size.
pub(crate) fn fill(gpu: &Gpu, blocks: &[Arc<Block>], extents: &[Extent]) -> Result<Marks> {
    Work::reading(gpu, extents, |work| {
        let mut pairs = blocks.iter().zip(extents);
        pairs.try_for_each(|(block, extent)| work.copy_extent(block, 0, extent))
    })
}

/// As [`fill`], and makes storages of the blocks.
pub(crate) fn duplicate(
    gpu: &Gpu,
    blocks: Vec<Arc<Block>>,
    extents: &[Extent],
) -> Result<Vec<Storage>> {
    let ready = fill(gpu, &blocks, extents)?;
    let storage = |block| Memory::storage(block, ready.clone());
    Ok(blocks.into_iter().map(storage).collect())
}
