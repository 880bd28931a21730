//! The simulated device's side of the plug-in interface.

use std::future::ready;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use futures::channel::oneshot;
use rpc_core::device::{
    Converter, DeviceError, DeviceMemory, Extent, Landing, Pending, Step, Streams,
};
use rpc_core::{Device, Storage};
use rpc_sim_streams::{Mark, Work};

use super::memory::Memory;
use super::progress::{finished, health};
use super::stream::HandlerStreams;
use super::{DEVICES, KIND, Stream};

/// The host never waits for this stream, so what has landed is still poison to whoever skips a wait.
static UPLOADS: LazyLock<Stream> = LazyLock::new(Stream::new);

struct Sim;

rpc_core::register_converter!(Sim);

impl Converter for Sim {
    fn kind(&self) -> &'static str {
        KIND
    }

    fn device_count(&self) -> Result<u32, DeviceError> {
        Ok(DEVICES)
    }

    fn gather(&self, source: &Storage, steps: &[Step], len: usize) -> Result<Storage, DeviceError> {
        health()?;
        let mut copy = Memory::new(source.device(), len);
        let (from, to) = (Memory::of(source).block.clone(), copy.block.clone());
        let accesses = vec![from.reading(0..source.len()), to.writing(0..len)];
        let steps = steps.to_vec();
        let work = Work::new("gather", accesses, move || {
            let (from, mut bytes) = (from.bytes.lock(), vec![0; len]);
            steps.iter().for_each(|step| step.apply(&from, &mut bytes));
            *to.bytes.lock() = bytes;
        });
        copy.ready = Stream::current(source.device()).submit([source], work);
        Ok(Storage::from_device(copy))
    }

    fn read(&self, extents: &[Extent]) -> Pending<Storage> {
        let part = |it: &Extent| (Memory::of(&it.storage).block.clone(), it.range.clone());
        let parts: Vec<_> = extents.iter().map(part).collect();
        let accesses = parts.iter().map(|(it, range)| it.reading(range.clone()));
        let (deliver, delivered) = oneshot::channel();
        let work = Work::new("read", accesses.collect(), move || {
            let mut host = Vec::new();
            for (block, range) in parts {
                host.extend_from_slice(&block.bytes.lock()[range]);
            }
            // The future may have been dropped.
            let _ = deliver.send(host);
        });
        let read = finished(Stream::new().submit(extents.iter().map(|it| &it.storage), work));
        Box::pin(async {
            read.await?;
            Ok(Storage::from_owner(delivered.await.expect("the work ran")))
        })
    }

    fn land(&self, device: Device, lens: &[usize]) -> Result<Box<dyn Landing>, DeviceError> {
        health()?;
        let memories = lens.iter().map(|&len| Memory::new(device, len));
        Ok(Box::new(Filling(memories.collect())))
    }

    fn capture(&self, extents: &mut [Extent]) -> Result<(), DeviceError> {
        for Extent { storage, .. } in extents {
            let mut later = Memory::of(storage).clone();
            later.ready.join(&Stream::current(later.device()).record());
            *storage = Storage::from_device(later);
        }
        health()
    }

    fn ready(&self, extents: &[Extent]) -> Pending<()> {
        finished(readiness(extents.iter().map(|it| &it.storage)))
    }

    fn acquire(&self, storages: &[Storage]) -> Result<(), DeviceError> {
        for storage in storages {
            Stream::current(storage.device()).wait(&Memory::of(storage).ready);
        }
        health()
    }

    fn streams(&self, devices: &Arc<[Device]>, inputs: Vec<Storage>) -> Option<Box<dyn Streams>> {
        let streams: Vec<_> = devices.iter().map(|&on| (on, Stream::new())).collect();
        let inputs = readiness(&inputs);
        streams.iter().for_each(|(_, stream)| stream.wait(&inputs));
        Some(Box::new(HandlerStreams(streams)))
    }
}

fn readiness<'a>(storages: impl IntoIterator<Item = &'a Storage>) -> Mark {
    let mut all = Mark::default();
    (storages.into_iter()).for_each(|storage| all.join(&Memory::of(storage).ready));
    all
}

struct Filling(Vec<Memory>);

impl Landing for Filling {
    fn write(&mut self, mut bytes: &[u8], places: &[(usize, Range<usize>)]) -> Pending<()> {
        for (index, range) in places.iter().cloned() {
            let part = bytes.split_off(..range.len()).expect("it fills its places");
            let (part, block) = (part.to_vec(), self.0[index].block.clone());
            let work = Work::new("write", vec![block.writing(range.clone())], move || {
                block.bytes.lock()[range].copy_from_slice(&part);
            });
            self.0[index].ready = UPLOADS.submit([], work);
        }
        Box::pin(ready(health()))
    }

    fn finish(self: Box<Self>) -> Result<Vec<Storage>, DeviceError> {
        Ok(self.0.into_iter().map(Storage::from_device).collect())
    }
}
