//! The process's unified address space.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::{io, ptr};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use super::Region;

const RESERVED: u64 = 1 << 40;
const LARGE: u64 = 2 << 20;
/// What CUDA promises. Small allocations get no more, so that nobody comes to rely on more.
const ALIGNMENT: u64 = 256;

/// The allocations at one moment. Cloning is cheap, and a kernel keeps those of its launch.
#[derive(Clone, Default)]
pub(crate) struct Regions(Arc<BTreeMap<u64, Arc<Region>>>);

impl Regions {
    pub(crate) fn find(&self, address: u64) -> Option<&Arc<Region>> {
        self.overlapping(address..address.saturating_add(1))
    }

    pub(crate) fn overlapping(&self, range: Range<u64>) -> Option<&Arc<Region>> {
        let (_, last) = self.0.range(..range.end).next_back()?;
        (last.base + last.len > range.start).then_some(last)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Arc<Region>> {
        self.0.values()
    }
}

pub(crate) struct Space {
    /// Device addresses. They are never mapped, so the host crashes on them as on real ones.
    device: Range<u64>,
    regions: Regions,
}

impl Space {
    pub(crate) fn new() -> io::Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe {
            mmap_anonymous(
                ptr::null_mut(),
                RESERVED as usize,
                ProtFlags::empty(),
                flags,
            )
        }?;
        let start = start.addr() as u64;
        // Addresses differ between processes even where the kernel does not randomize them.
        let skipped = fastrand::u64(1..1 << 16) * LARGE;
        Ok(Self {
            device: start.next_multiple_of(LARGE) + skipped..start + RESERVED,
            regions: Regions::default(),
        })
    }

    pub(crate) fn regions(&self) -> &Regions {
        &self.regions
    }

    pub(crate) fn is_device_address(&self, address: u64) -> bool {
        self.device.contains(&address)
    }

    /// The lowest address with room, so that a freed one is soon used again. A gap follows each
    /// allocation, so that an overrun does not land in the next.
    pub(crate) fn free_address(&self, len: u64) -> Option<u64> {
        let alignment = if len >= LARGE { LARGE } else { ALIGNMENT };
        let end = |start: u64| start.saturating_add(len).saturating_add(ALIGNMENT);
        let mut start = self.device.start;
        for (&base, region) in self.regions.0.range(self.device.clone()) {
            if end(start) <= base {
                break;
            }
            start = (base + region.len + ALIGNMENT).next_multiple_of(alignment);
        }
        (end(start) <= self.device.end).then_some(start)
    }

    pub(crate) fn insert(&mut self, region: Region) {
        Arc::make_mut(&mut self.regions.0).insert(region.base, Arc::new(region));
    }

    pub(crate) fn remove(&mut self, region: &Region) {
        Arc::make_mut(&mut self.regions.0).remove(&region.base);
    }
}
