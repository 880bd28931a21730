//! Bytes in host memory with one owner, wherever they were allocated.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::checked::try_cast_slice;
use bytemuck::{CheckedBitPattern, NoUninit};

use super::pool::{self, Pages};

/// Buffers from this size up come from the pool.
const POOLED: usize = 64 << 10;
/// Buffers from this size up start on a cache line. Smaller ones suit any element type.
const LINE_ALIGNED: usize = 1 << 10;
const LINE: usize = 64;
/// What allocators give for free. Asking them for more takes a slow path.
const HEAP_ALIGNMENT: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot allocate {0} bytes")]
pub(crate) struct OutOfMemory(pub(crate) usize);

pub(crate) struct Buffer {
    bytes: NonNull<[u8]>,
    owner: Owner,
}

enum Owner {
    Heap(Heap),
    Pool(Pages),
    #[cfg(memfd)]
    Block(super::Block),
    /// Read-only memory of someone else's.
    Foreign(#[expect(dead_code, reason = "held for its drop")] Arc<dyn Send + Sync>),
}

struct Heap(NonNull<u8>, Layout);

impl Drop for Heap {
    fn drop(&mut self) {
        if self.1.size() > 0 {
            // SAFETY: the global allocator gave this pointer for this layout.
            unsafe { alloc::dealloc(self.0.as_ptr(), self.1) }
        }
    }
}

// SAFETY: a buffer owns its bytes as a `Vec` does, and every owner is `Send`.
unsafe impl Send for Buffer {}
// SAFETY: a shared buffer only reads its bytes, and every owner is `Sync`.
unsafe impl Sync for Buffer {}

impl Buffer {
    fn new(start: NonNull<u8>, len: usize, owner: Owner) -> Self {
        let bytes = NonNull::slice_from_raw_parts(start, len);
        Self { bytes, owner }
    }

    /// Its bytes must be written before they are read, unless they are the pool's.
    #[inline]
    fn allocate(len: usize) -> Result<Self, OutOfMemory> {
        if len >= POOLED {
            let (start, pages) = pool::allocate(len).map_err(|_| OutOfMemory(len))?;
            return Ok(Self::new(start, len, Owner::Pool(pages)));
        }
        let alignment = if len >= LINE_ALIGNED {
            LINE
        } else {
            HEAP_ALIGNMENT
        };
        let size = len.max(HEAP_ALIGNMENT) + alignment - HEAP_ALIGNMENT;
        let layout = Layout::from_size_align(size, HEAP_ALIGNMENT).expect("a small size");
        // SAFETY: the size is not zero.
        let base = NonNull::new(unsafe { alloc::alloc(layout) }).ok_or(OutOfMemory(len))?;
        // SAFETY: the size leaves room for this padding.
        let start = unsafe { base.add(base.addr().get().wrapping_neg() % alignment) };
        Ok(Self::new(start, len, Owner::Heap(Heap(base, layout))))
    }

    /// A buffer for the caller to overwrite in full. Until then it may show earlier contents.
    pub(crate) fn scratch(len: usize) -> Result<Self, OutOfMemory> {
        if len >= POOLED {
            Self::allocate(len)
        } else {
            Self::zeros(len)
        }
    }

    pub(crate) fn zeros(len: usize) -> Result<Self, OutOfMemory> {
        let buffer = Self::allocate(len)?;
        if !matches!(&buffer.owner, Owner::Pool(pages) if pages.zeroed) {
            // SAFETY: the buffer is new and `len` bytes long.
            unsafe { buffer.start().write_bytes(0, len) };
        }
        Ok(buffer)
    }

    #[inline]
    pub(crate) fn copy_of(bytes: &[u8]) -> Result<Self, OutOfMemory> {
        let buffer = Self::allocate(bytes.len())?;
        // SAFETY: the buffer is new and as long as `bytes`.
        unsafe {
            buffer
                .start()
                .as_ptr()
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
        Ok(buffer)
    }

    /// Takes over the vector's allocation.
    pub(crate) fn from_vec<T: NoUninit>(values: Vec<T>) -> Self {
        let mut values = ManuallyDrop::new(values);
        let layout = Layout::array::<T>(values.capacity()).expect("the vector's own layout");
        let start = NonNull::new(values.as_mut_ptr().cast()).expect("a vector is never null");
        Self::new(
            start,
            size_of_val(&values[..]),
            Owner::Heap(Heap(start, layout)),
        )
    }

    /// The reverse of [`Self::from_vec`], if a vector of `T` could have made this allocation and the
    /// bytes are values of `T`. It leaves the buffer empty.
    pub(crate) fn take_vec<T: CheckedBitPattern>(&mut self) -> Option<Vec<T>> {
        let Owner::Heap(Heap(base, layout)) = self.owner else {
            return None;
        };
        let len = try_cast_slice::<u8, T>(self.as_slice()).ok()?.len();
        let capacity = layout.size().checked_div(size_of::<T>())?;
        if base != self.start() || Layout::array::<T>(capacity) != Ok(layout) {
            return None;
        }
        std::mem::forget(std::mem::replace(self, Self::from_vec(Vec::<u8>::new())));
        // SAFETY: the allocation has the layout of `capacity` elements, of which the first `len` are
        // valid, and its owner has just been forgotten.
        Some(unsafe { Vec::from_raw_parts(base.cast().as_ptr(), len, capacity) })
    }

    pub(crate) fn from_owner(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        let owner = Arc::new(owner);
        // The owner never moves or is borrowed mutably again, so this borrow holds until it drops.
        let bytes = NonNull::from((*owner).as_ref());
        Self {
            bytes,
            owner: Owner::Foreign(owner),
        }
    }

    /// # Safety
    /// As for [`crate::Storage::from_raw_parts`].
    pub(crate) unsafe fn from_raw_parts(
        start: NonNull<u8>,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        Self::new(start, len, Owner::Foreign(Arc::new(owner)))
    }

    pub(super) fn start(&self) -> NonNull<u8> {
        self.bytes.cast()
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub(crate) fn as_slice(&self) -> &[u8] {
        // SAFETY: the owner keeps the bytes alive, and every constructor leaves them initialised. A
        // block's peer still maps it, and is trusted to leave it alone until it is handed back.
        unsafe { self.bytes.as_ref() }
    }

    pub(crate) fn is_writable(&self) -> bool {
        !matches!(self.owner, Owner::Foreign(_))
    }

    /// # Panics
    /// If the memory is foreign.
    #[inline]
    pub(crate) fn as_mut_slice(&mut self) -> &mut [u8] {
        assert!(self.is_writable());
        // SAFETY: as in `as_slice`, and nobody else owns these bytes.
        unsafe { self.bytes.as_mut() }
    }
}

#[cfg(memfd)]
impl Buffer {
    pub(crate) fn from_block(block: super::Block, len: usize) -> Self {
        let memory = block.memory();
        assert!(len <= memory.len());
        Self::new(memory.cast(), len, Owner::Block(block))
    }

    pub(crate) fn block(&self) -> Option<&super::Block> {
        match &self.owner {
            Owner::Block(block) => Some(block),
            _ => None,
        }
    }

    /// Whether this is a block that can move within `segment`. If so, it is readied for that.
    pub(crate) fn ready_to_move(&mut self, segment: &Arc<super::Segment>) -> bool {
        match &mut self.owner {
            Owner::Block(block) => block.hide_from_users(segment),
            _ => false,
        }
    }

    pub(crate) fn into_block(self) -> Option<super::Block> {
        match self.owner {
            Owner::Block(block) => Some(block),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_buffers_start_on_a_cache_line() {
        for len in [LINE_ALIGNED, 5000, POOLED - 1, POOLED, 3 << 20] {
            let held: Vec<_> = (0..8).map(|_| Buffer::scratch(len).unwrap()).collect();
            assert!(
                held.iter()
                    .all(|buffer| buffer.start().addr().get() % LINE == 0)
            );
        }
    }

    #[test]
    fn zeros_are_zero_in_reused_pages() {
        let _keeper = pool::Keeper::new();
        for len in [100, POOLED, 3 << 20, 5 << 20] {
            let mut buffer = Buffer::zeros(len).unwrap();
            assert!(buffer.as_slice() == vec![0; len]);
            buffer.as_mut_slice().fill(7);
        }
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        for len in [1 << 60, usize::MAX] {
            assert_eq!(Buffer::zeros(len).err(), Some(OutOfMemory(len)));
        }
    }
}
