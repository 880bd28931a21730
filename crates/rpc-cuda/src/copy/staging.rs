//! Copies to and from the host, by way of pinned memory, so that no thread waits for them.
#![allow(unsafe_code, reason = "it views pinned memory as bytes")]

use std::future::ready;
use std::ops::Range;
use std::sync::Arc;
use std::{ptr, slice};

use futures_util::future::{FutureExt, Shared};
use rpc_core::Storage;
use rpc_core::device::{DeviceError, Extent, Landing, Pending};

use super::{Work, with_room};
use crate::driver::Marks;
use crate::gpu::Gpu;
use crate::lane::SUPPLY;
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
    /// It may block.
    pub(crate) fn copy_of(gpu: &'static Gpu, bytes: &[u8]) -> Result<Self> {
        Ok(Self::filled(gpu.pinned.allocate(bytes.len())?, bytes))
    }

    /// As [`Self::copy_of`], for threads that must not block.
    fn copy_soon(gpu: &'static Gpu, bytes: &[u8]) -> Pending<Self> {
        if let Some(block) = gpu.pinned.cached(bytes.len()) {
            return Box::pin(ready(Ok(Self::filled(block, bytes))));
        }
        let ((sender, outcome), bytes) = (progress::promise(), bytes.to_vec());
        SUPPLY.run(move || _ = sender.send(Self::copy_of(gpu, &bytes)));
        outcome
    }

    /// `block` must be new from the pinned heap, and as long as `bytes`.
    fn filled(block: Arc<Block>, bytes: &[u8]) -> Self {
        // SAFETY: the block is host memory of that size, and nothing else uses a new one.
        unsafe { host_address(&block).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Self(block)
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
    let start = move |block: Arc<Block>, extents: Vec<Extent>| {
        let copied = Work::reading(gpu, &extents, |work| {
            let mut at = 0;
            for extent in &extents {
                work.copy_extent(&block, at, extent)?;
                at += extent.len();
            }
            Ok(())
        })?;
        Ok((block, copied))
    };
    let len = extents.iter().map(Extent::len).sum();
    with_room(
        &gpu.pinned,
        &[len],
        extents.to_vec(),
        move |room, extents| match room.and_then(|mut blocks| start(blocks.remove(0), extents)) {
            Ok((block, copied)) => progress::after(copied, |end| then(end.map(|()| Pinned(block)))),
            Err(error) => then(Err(error)),
        },
    );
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
        let pinned = Pinned::copy_soon(gpu, bytes);
        Box::pin(async move {
            let (blocks, pinned) = (blocks.await?, pinned.await?);
            let places = places
                .into_iter()
                .map(|(index, part)| (&blocks[index], part));
            let copied = pinned.upload(gpu, places)?;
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

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::time::Duration;

    use cudarc::driver::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY;
    use rpc_cuda_sim::{Fault, Setup, probe, with_stand_in};

    use super::*;
    use crate::cuda;
    use crate::lane::DISPOSAL;

    /// Pinning keeps failing until `start` has returned, so one that waited for it would end in an error.
    fn while_pinning_stalls<T>(gpu: &Gpu, start: impl FnOnce() -> Pending<T>) -> T {
        gpu.pinned.empty_cache();
        // An allocation keeps trying while anything is yet to be freed.
        DISPOSAL.run_after(Duration::from_secs(600), || ());
        probe::inject(Fault::always(
            "cuMemHostAlloc",
            CUDA_ERROR_OUT_OF_MEMORY as u32,
        ));
        let pending = start();
        probe::clear_faults();
        let runtime = tokio::runtime::Builder::new_current_thread().build();
        runtime.unwrap().block_on(pending).unwrap()
    }

    #[test]
    fn the_thread_that_stages_a_piece_does_not_wait_for_pinned_memory() {
        with_stand_in(Setup::default(), || {
            let gpu = Gpu::get(cuda(0)).unwrap();
            let mut landing = Box::new(Filling::new(gpu, &[3]));
            while_pinning_stalls(gpu, || landing.write(&[1, 2, 3], &[(0, 0..3)]));
            let extent = Extent::whole(landing.finish().unwrap().remove(0));
            let read = while_pinning_stalls(gpu, || {
                let (sender, outcome) = progress::promise();
                download(gpu, &[extent], |bytes| _ = sender.send(bytes));
                outcome
            });
            assert_eq!(read.as_ref(), [1, 2, 3]);
        });
    }
}
