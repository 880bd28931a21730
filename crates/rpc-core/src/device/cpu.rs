//! The converter for host memory.

use std::future::ready;
use std::ops::Range;

use bytes::BufMut;

use super::{Converter, Device, DeviceError, Extent, Landing, Pending, Step, Storage};
use crate::memory::Buffer;

struct Cpu;

crate::register_converter!(Cpu);

fn bytes(storage: &Storage) -> &[u8] {
    storage.as_bytes().expect("it is on the CPU")
}

fn concatenate(extents: &[Extent]) -> Result<Storage, DeviceError> {
    let mut buffer = Buffer::scratch(extents.iter().map(Extent::len).sum())?;
    let mut rest = buffer.as_mut_slice();
    for Extent { storage, range } in extents {
        rest.put_slice(&bytes(storage)[range.clone()]);
    }
    Ok(Storage::host(buffer))
}

impl Converter for Cpu {
    fn kind(&self) -> &'static str {
        "cpu"
    }

    fn device_count(&self) -> Result<u32, DeviceError> {
        Ok(1)
    }

    fn gather(&self, source: &Storage, steps: &[Step], len: usize) -> Result<Storage, DeviceError> {
        let mut buffer = match steps {
            [step] if step.fills(len) => Buffer::scratch(len)?,
            _ => Buffer::zeros(len)?,
        };
        for step in steps {
            step.apply(bytes(source), buffer.as_mut_slice());
        }
        Ok(Storage::host(buffer))
    }

    fn read(&self, extents: &[Extent]) -> Pending<Storage> {
        Box::pin(ready(concatenate(extents)))
    }

    fn land(&self, _: Device, lens: &[usize]) -> Result<Box<dyn Landing>, DeviceError> {
        let buffers: Result<Vec<_>, _> = lens.iter().map(|&len| Buffer::scratch(len)).collect();
        Ok(Box::new(buffers?))
    }
}

impl Landing for Vec<Buffer> {
    fn write(&mut self, mut bytes: &[u8], places: &[(usize, Range<usize>)]) -> Pending<()> {
        for (index, range) in places {
            let part;
            (part, bytes) = bytes.split_at(range.len());
            self[*index].as_mut_slice()[range.clone()].copy_from_slice(part);
        }
        Box::pin(ready(Ok(())))
    }

    fn finish(self: Box<Self>) -> Result<Vec<Storage>, DeviceError> {
        Ok(self.into_iter().map(Storage::host).collect())
    }
}
