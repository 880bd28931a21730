//! A ring's place in its segment. The loom model has a stand-in for this file, and runs the rest as it is.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;
pub(super) use std::sync::atomic::{AtomicU32, AtomicUsize};

use super::ring::{Control, LINE, WORD};
pub(super) use crate::link::record::MAX_RECORD;
use crate::memory::Segment;

pub(super) const CAPACITY: usize = 256 << 10;
/// Room for both rings' [`Control`]: one page of the largest size.
const CONTROLS: usize = 64 << 10;
/// How much of a segment the rings take.
pub(super) const HEAD: usize = CONTROLS + 2 * CAPACITY;

#[derive(Clone)]
pub(super) struct Ring {
    control: NonNull<Control>,
    data: NonNull<u8>,
    _segment: Arc<Segment>,
}

// SAFETY: the pointers lead into the segment, which the ring keeps mapped.
unsafe impl Send for Ring {}
// SAFETY: a shared ring gives out only atomics.
unsafe impl Sync for Ring {}

impl Ring {
    pub(super) fn new(segment: &Arc<Segment>, index: usize) -> Self {
        let part =
            |start: usize, len: usize| segment.head(start + index * len..start + (index + 1) * len);
        let (control, data) = (
            part(0, size_of::<Control>()).cast(),
            part(CONTROLS, CAPACITY),
        );
        Self {
            control,
            data,
            _segment: segment.clone(),
        }
    }

    #[inline]
    pub(super) fn control(&self) -> &Control {
        // SAFETY: it is mapped and aligned, and any bytes are valid atomics.
        unsafe { self.control.as_ref() }
    }

    /// `position` counts bytes since the start, and is a multiple of [`LINE`].
    #[inline]
    pub(super) fn word(&self, position: usize) -> &AtomicUsize {
        // SAFETY: a line lies within the ring, and is aligned.
        unsafe { self.data.add(position % CAPACITY).cast().as_ref() }
    }

    /// Starts to fetch lines from the other core, which can take longer than a whole call.
    #[inline]
    pub(super) fn prefetch(&self, position: usize, len: usize, to_write: bool) {
        for line in (position..position + len).step_by(LINE) {
            let address = self.contents(line);
            cfg_select! {
                // SAFETY: a prefetch has no effect that a program can see.
                target_arch = "x86_64" => unsafe {
                    match to_write {
                        true => std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags)),
                        false => std::arch::asm!("prefetcht0 [{}]", in(reg) address, options(nostack, readonly, preserves_flags)),
                    }
                },
                _ => { let _ = (address, to_write); }
            }
        }
    }

    /// Fills the record at `position`.
    ///
    /// # Safety
    /// The record must end within the ring, and nobody else may be using it.
    #[inline]
    pub(super) unsafe fn write(&self, position: usize, parts: &[&[u8]]) {
        let mut target = self.contents(position);
        for part in parts {
            // SAFETY: the caller's promise.
            unsafe { target.copy_from_nonoverlapping(part.as_ptr(), part.len()) };
            target = target.wrapping_add(part.len());
        }
    }

    /// # Safety
    /// The record must end within the ring, and nobody may write it during the borrow.
    #[inline]
    pub(super) unsafe fn read(&self, position: usize, len: usize) -> &[u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.contents(position), len) }
    }

    #[inline]
    fn contents(&self, position: usize) -> *mut u8 {
        self.data.as_ptr().wrapping_add(position % CAPACITY + WORD)
    }
}
