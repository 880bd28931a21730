//! A mapping of memory, with checked wrappers for the system calls that act on it.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::ptr::{self, NonNull};

use rustix::mm::{self, MapFlags, ProtFlags};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const UNCOMMITTED: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// `len` rounded up to whole pages.
pub(super) fn whole_pages(len: usize) -> Option<usize> {
    len.checked_next_multiple_of(rustix::param::page_size())
}

#[derive(Debug)]
pub(super) struct Mapping {
    base: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping is only an address range. Whoever is handed a part of it orders its accesses.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Address space of this process alone, which takes memory only where it is touched.
    pub(super) fn private(len: usize, huge_pages: bool) -> io::Result<Self> {
        // SAFETY: the system picks an unused address.
        let base = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, UNCOMMITTED) }?;
        let mapping = Self::own(base, len);
        if huge_pages {
            // Only a hint: a kernel without huge pages refuses it.
            #[cfg(target_os = "linux")]
            let _ = mapping.hint(0..len, mm::Advice::LinuxHugepage);
        }
        Ok(mapping)
    }

    fn own(base: *mut c_void, len: usize) -> Self {
        let base = NonNull::new(base.cast()).expect("mmap does not return null");
        Self { base, len }
    }

    /// The address of `range`, which must lie within the mapping.
    pub(super) fn at(&self, range: &Range<usize>) -> NonNull<u8> {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the offset was just checked.
        unsafe { self.base.add(range.start) }
    }

    fn raw(&self, range: &Range<usize>) -> *mut c_void {
        self.at(range).as_ptr().cast()
    }

    /// Passes advice that leaves the contents as they are.
    #[cfg(target_os = "linux")]
    fn hint(&self, range: Range<usize>, advice: mm::Advice) -> rustix::io::Result<()> {
        // SAFETY: the range is ours, and no caller passes advice that changes its bytes.
        unsafe { mm::madvise(self.raw(&range), range.len(), advice) }
    }

    /// Frees the pages of a private range, which then reads as zeros.
    ///
    /// # Safety
    /// Nothing may refer to the range.
    pub(super) unsafe fn discard(&self, range: Range<usize>) {
        let (at, len) = (self.raw(&range), range.len());
        // SAFETY: the range is ours, and unused by the caller's promise.
        unsafe {
            #[cfg(memfd)]
            let freed = mm::madvise(at, len, mm::Advice::LinuxDontNeed);
            #[cfg(not(memfd))]
            let freed = mm::mmap_anonymous(at, len, READ_WRITE, UNCOMMITTED | MapFlags::FIXED);
            // Locked pages cannot be freed, but must read as zeros all the same.
            if freed.is_err() {
                at.write_bytes(0, len);
            }
        }
    }
}

#[cfg(memfd)]
impl Mapping {
    /// The first `len` bytes of a file whose size is sealed.
    pub(super) fn shared(file: impl std::os::fd::AsFd, len: usize) -> io::Result<Self> {
        // SAFETY: the system picks an unused address.
        let base =
            unsafe { mm::mmap(ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED, file, 0) }?;
        let mapping = Self::own(base, len);
        // A core dump would otherwise fill every hole of the file.
        mapping.hint(0..len, mm::Advice::LinuxDontDump)?;
        Ok(mapping)
    }

    /// Gives `range` its pages at once, so that a lack of memory is an error and not a signal.
    pub(super) fn populate(&self, range: Range<usize>) -> rustix::io::Result<()> {
        self.hint(range, mm::Advice::LinuxPopulateWrite)
    }

    /// Maps `range` of the same file anew at the same address, shared or copy-on-write.
    ///
    /// # Safety
    /// `file` must be the mapped one. If anything refers to the range, it must be shared now, so
    /// that its bytes stay the same.
    pub(super) unsafe fn remap(
        &self,
        file: impl std::os::fd::AsFd,
        range: Range<usize>,
        shared: bool,
    ) -> io::Result<()> {
        let flags = MapFlags::FIXED
            | if shared {
                MapFlags::SHARED
            } else {
                UNCOMMITTED
            };
        let (at, offset) = (self.raw(&range), range.start as u64);
        // SAFETY: the range is ours, and by the caller's promise no reference sees a change.
        unsafe { mm::mmap(at, range.len(), READ_WRITE, flags, file, offset) }?;
        Ok(self.hint(range, mm::Advice::LinuxDontDump)?)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every user of a part of the mapping keeps the mapping alive.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.len) };
    }
}
