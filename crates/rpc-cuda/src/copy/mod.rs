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
use crate::memory::{Block, Heap, Memory};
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

/// Gives `then` blocks of these sizes to copy `extents` to. It blocks only if any of those is foreign, since
/// that copy belongs on this thread's current stream. The threads that read links bring none such.
pub(crate) fn with_room(
    heap: &'static Heap,
    lens: &[usize],
    extents: Vec<Extent>,
    then: impl FnOnce(Result<Vec<Arc<Block>>>, Vec<Extent>) + Send + 'static,
) {
    match extents.iter().any(|extent| extent.storage.is_foreign()) {
        true => then(
            lens.iter().map(|&len| heap.allocate(len)).collect(),
            extents,
        ),
        false => heap.allocate_then(lens, |blocks| then(blocks, extents)),
    }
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
