//! The plug-in, as rpc-core sees it.

use std::future::ready;
use std::slice;
use std::sync::Arc;

use rpc_core::device::{Channel, Converter, Extent, Landing, Pending, Route, Step, Streams};
use rpc_core::{Device, Storage};

use crate::copy::{self, Filling};
use crate::gpu::Gpu;
use crate::memory::{Class, Memory};
use crate::route::{self, CudaRoute};
use crate::settings::Settings;
use crate::stream::CallStreams;
use crate::{KIND, Result, Stream, progress};

struct Cuda;

rpc_core::register_converter!(Cuda);

fn gpu_of(extents: &[Extent]) -> Option<Result<&'static Gpu>> {
    Some(Gpu::get(extents.first()?.storage.device()))
}

impl Converter for Cuda {
    fn kind(&self) -> &'static str {
        KIND
    }

    fn device_count(&self) -> Result<u32> {
        crate::device_count()
    }

    fn open(&self, device: Device) -> Result<()> {
        Settings::get()?;
        let gpu = Gpu::get(device)?;
        // These are slow, and may wait for running kernels. A failure is left to whoever needs them.
        gpu.readied.get_or_init(|| {
            route::boot_id();
            _ = copy::gather_kernel(gpu);
            _ = Class::ALL.map(|class| gpu.pinned.allocate(class.least_block()));
        });
        Ok(())
    }

    fn gather(&self, source: &Storage, steps: &[Step], len: usize) -> Result<Storage> {
        copy::gather(source, steps, len)
    }

    fn copy(&self, source: &Extent, device: Device) -> Option<Result<Storage>> {
        let copy = || {
            let (from, to) = (Gpu::get(source.storage.device())?, Gpu::get(device)?);
            if !from.reaches(to) {
                return Ok(None);
            }
            let blocks = vec![to.memory.allocate(source.len())?];
            Ok(copy::duplicate(from, blocks, slice::from_ref(source))?.pop())
        };
        copy().transpose()
    }

    fn read(&self, extents: &[Extent]) -> Pending<Storage> {
        let (sender, outcome) = progress::promise();
        match gpu_of(extents) {
            None => _ = sender.send(Ok(Storage::from_owner([]))),
            Some(Err(error)) => _ = sender.send(Err(error)),
            Some(Ok(gpu)) => copy::download(gpu, extents, |bytes| {
                _ = sender.send(bytes.map(Storage::from_owner));
            }),
        }
        outcome
    }

    fn land(&self, device: Device, lens: &[usize]) -> Result<Box<dyn Landing>> {
        Ok(Box::new(Filling::new(Gpu::get(device)?, lens)))
    }

    fn capture(&self, extents: &mut [Extent]) -> Result<()> {
        gpu_of(extents).map_or(Ok(()), |gpu| copy::capture(gpu?, extents))
    }

    fn ready(&self, extents: &[Extent]) -> Pending<()> {
        match Memory::readiness(extents.iter().map(|extent| &extent.storage)) {
            Ok(marks) => progress::passed(marks),
            Err(error) => Box::pin(ready(Err(error))),
        }
    }

    fn acquire(&self, storages: &[Storage]) -> Result<()> {
        for alike in storages.chunk_by(|a, b| a.device() == b.device()) {
            let queue = Stream::current(alike[0].device())?.queue;
            queue.ensure_not_capturing()?;
            queue.follow(&Memory::readiness(alike)?)?;
            for storage in alike {
                Memory::of(storage)?.block.lend_to(&queue);
            }
        }
        Ok(())
    }

    fn streams(&self, devices: &Arc<[Device]>, inputs: Vec<Storage>) -> Option<Box<dyn Streams>> {
        let inputs = Memory::readiness(&inputs).expect("what arrives is made by this plug-in");
        Some(Box::new(CallStreams::new(devices.clone(), inputs)))
    }

    fn route(&self, channel: Channel) -> Option<Arc<dyn Route>> {
        Some(CudaRoute::new(channel, Settings::get().ok()?))
    }
}
