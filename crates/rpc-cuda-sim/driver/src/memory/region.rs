//! One allocation, and the bytes behind it.

use std::{ptr, slice};

use memmap2::MmapRaw;
use rpc_cuda_sim_control::POISON;
use rpc_sim_streams::Buffer;

use super::{Import, Name};

/// An allocation. Queued work keeps it alive, so a use after its free is reported, not a crash.
pub(crate) struct Region {
    /// The address that the caller knows.
    pub(crate) base: u64,
    pub(crate) len: u64,
    /// The context that allocated, registered or opened it.
    pub(crate) ordinal: usize,
    /// The host's index of the GPU that it is on. None for host memory.
    pub(crate) gpu: Option<usize>,
    pub(crate) buffer: Buffer,
    pub(crate) kind: Kind,
    /// None for registered memory, which the caller owns.
    pub(crate) mapping: Option<MmapRaw>,
}

pub(crate) enum Kind {
    /// From `cuMemAlloc`: a file, so that it can be exported.
    Device(Name),
    /// From `cuMemAllocAsync`.
    Pool,
    Imported(Import),
    /// From `cuMemHostAlloc`.
    Pinned,
    Registered,
}

impl Region {
    pub(crate) fn contains(&self, address: u64, len: u64) -> bool {
        let offset = address.wrapping_sub(self.base);
        offset < self.len && len <= self.len - offset
    }

    /// The bytes behind an address that it contains.
    pub(crate) fn bytes_at(&self, address: u64) -> Bytes {
        match (&self.mapping, self.gpu) {
            (Some(mapping), Some(_)) => Bytes {
                start: mapping.as_mut_ptr().expose_provenance() + (address - self.base) as usize,
                mask: POISON,
            },
            _ => Bytes::host(address),
        }
    }
}

/// A place in real memory.
///
/// Device memory is stored XORed with the poison. A page that was never touched holds zeros, so
/// it reads as poison and costs nothing.
#[derive(Clone, Copy)]
pub(crate) struct Bytes {
    start: usize,
    mask: u8,
}

impl Bytes {
    pub(crate) fn host(address: u64) -> Self {
        Self {
            start: address as usize,
            mask: 0,
        }
    }

    pub(crate) fn skip(self, len: u64) -> Self {
        let start = self.start + len as usize;
        Self { start, ..self }
    }

    fn pointer<T>(self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.start)
    }

    /// # Safety
    /// Both places must hold `len` bytes.
    pub(crate) unsafe fn copy_from(self, source: Self, len: usize) {
        let (to, from) = (self.pointer::<u8>(), source.pointer::<u8>());
        let mask = self.mask ^ source.mask;
        if mask == 0 {
            // SAFETY: the caller vouches for both ranges.
            return unsafe { ptr::copy(from, to, len) };
        }
        // SAFETY: likewise, and since one is device memory and the other is not, they are disjoint.
        let (to, from) = unsafe {
            (
                slice::from_raw_parts_mut(to, len),
                slice::from_raw_parts(from, len),
            )
        };
        for (to, from) in to.iter_mut().zip(from) {
            *to = from ^ mask;
        }
    }

    /// # Safety
    /// The place must hold `count` copies of `pattern`.
    pub(crate) unsafe fn fill<const N: usize>(self, pattern: [u8; N], count: usize) {
        // SAFETY: the caller vouches for the range, and byte arrays need no alignment.
        let elements = unsafe { slice::from_raw_parts_mut(self.pointer::<[u8; N]>(), count) };
        elements.fill(pattern.map(|byte| byte ^ self.mask));
    }

    /// Reads one value. The bits beyond its size are unspecified.
    ///
    /// # Safety
    /// The place must hold `size` bytes, which is 1, 2, 4 or 8, and be aligned to that.
    pub(crate) unsafe fn load(self, size: u64) -> u64 {
        // SAFETY: the caller vouches for the place. It is volatile since the host may write it.
        let stored = unsafe {
            match size {
                1 => self.pointer::<u8>().read_volatile().into(),
                2 => self.pointer::<u16>().read_volatile().into(),
                4 => self.pointer::<u32>().read_volatile().into(),
                _ => self.pointer::<u64>().read_volatile(),
            }
        };
        stored ^ u64::from_ne_bytes([self.mask; 8])
    }

    /// # Safety
    /// As for [`Self::load`].
    pub(crate) unsafe fn store(self, size: u64, value: u64) {
        let stored = value ^ u64::from_ne_bytes([self.mask; 8]);
        // SAFETY: the caller vouches for the place.
        unsafe {
            match size {
                1 => self.pointer::<u8>().write_volatile(stored as u8),
                2 => self.pointer::<u16>().write_volatile(stored as u16),
                4 => self.pointer::<u32>().write_volatile(stored as u32),
                _ => self.pointer::<u64>().write_volatile(stored),
            }
        }
    }
}
