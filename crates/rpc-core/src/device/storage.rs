//! The bytes behind a tensor: shared by its clones and views, and never written while shared.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;

use triomphe::Arc;

use super::{Device, DeviceError, Step, converter_of};
use crate::memory::{Buffer, OutOfMemory};

/// A copy of up to this many bytes lies in the storage itself, which saves an allocation.
const TINY: usize = 48;

/// Memory on a device other than the CPU, as its plug-in represents it.
pub trait DeviceMemory: Any + Send + Sync {
    /// The device that holds it.
    fn device(&self) -> Device;

    /// Its size in bytes.
    fn size(&self) -> usize;

    /// Whether something else owns it, and may write to it once a call has returned.
    fn is_foreign(&self) -> bool {
        false
    }
}

/// Bytes on some device. Cloning shares them.
#[derive(Clone)]
pub struct Storage(Arc<Memory>);

enum Memory {
    Tiny { len: usize, words: [u64; TINY / 8] },
    Host(Buffer),
    Device(Box<dyn DeviceMemory>),
}

impl Storage {
    /// Wraps host memory that something else owns, such as a mapped file, with no copy.
    ///
    /// Writing to a tensor over it makes a copy first. A call copies the bytes before it returns, so
    /// `owner` is never dropped by the agent's I/O threads.
    pub fn from_owner(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self::host(Buffer::from_owner(owner))
    }

    /// Wraps host memory that its owner may go on changing, such as another library's tensor.
    ///
    /// A call sends the bytes as they are when it is made, and keeps no handle to them afterwards.
    ///
    /// # Safety
    /// `start` must point to `len` initialised bytes for as long as `owner` lives. They must not change
    /// while a slice of them is borrowed, or while a method of this crate is reading them.
    #[allow(unsafe_code)]
    pub unsafe fn from_raw_parts(
        start: NonNull<u8>,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        // SAFETY: the caller's promise is the same.
        Self::host(unsafe { Buffer::from_raw_parts(start, len, owner) })
    }

    /// Wraps a plug-in's memory.
    pub fn from_device(memory: impl DeviceMemory) -> Self {
        Self(Arc::new(Memory::Device(Box::new(memory))))
    }

    /// The plug-in's memory, if it is of type `M`.
    pub fn device_memory<M: DeviceMemory>(&self) -> Option<&M> {
        match &*self.0 {
            Memory::Tiny { .. } | Memory::Host(_) => None,
            Memory::Device(memory) => (&**memory as &dyn Any).downcast_ref(),
        }
    }

    /// The plug-in's memory, if it is of type `M` and this is the only handle to it.
    pub fn device_memory_mut<M: DeviceMemory>(&mut self) -> Option<&mut M> {
        match Arc::get_mut(&mut self.0)? {
            Memory::Tiny { .. } | Memory::Host(_) => None,
            Memory::Device(memory) => (&mut **memory as &mut dyn Any).downcast_mut(),
        }
    }

    /// Whether something else owns the bytes. A call must have done with such bytes when it returns:
    /// they may change afterwards, and dropping their owner runs user code.
    pub fn is_foreign(&self) -> bool {
        match &*self.0 {
            Memory::Tiny { .. } => false,
            Memory::Host(buffer) => !buffer.is_writable(),
            Memory::Device(memory) => memory.is_foreign(),
        }
    }

    /// See [`Converter::gather`](super::Converter::gather).
    pub(crate) fn gather(&self, steps: &[Step], len: usize) -> Result<Self, DeviceError> {
        converter_of(self.device())?.gather(self, steps, len)
    }

    /// The device that holds the bytes.
    #[inline]
    pub fn device(&self) -> Device {
        match &*self.0 {
            Memory::Tiny { .. } | Memory::Host(_) => Device::CPU,
            Memory::Device(memory) => memory.device(),
        }
    }

    /// The size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        match &*self.0 {
            Memory::Tiny { len, .. } => *len,
            Memory::Host(buffer) => buffer.len(),
            Memory::Device(memory) => memory.size(),
        }
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes, if they are in host memory.
    #[inline]
    pub fn as_bytes(&self) -> Option<&[u8]> {
        match &*self.0 {
            Memory::Tiny { len, words } => Some(&bytemuck::bytes_of(words)[..*len]),
            Memory::Host(buffer) => Some(buffer.as_slice()),
            Memory::Device(_) => None,
        }
    }

    #[inline]
    pub(crate) fn copy_of(bytes: &[u8]) -> Result<Self, OutOfMemory> {
        if !Self::is_tiny(bytes) {
            return Buffer::copy_of(bytes).map(Self::host);
        }
        let mut tiny = Self(Arc::new(Memory::Tiny {
            len: 0,
            words: Default::default(),
        }));
        tiny.refill(bytes);
        Ok(tiny)
    }

    #[inline]
    pub(crate) fn is_tiny(bytes: &[u8]) -> bool {
        bytes.len() <= TINY
    }

    /// Whether this is the only handle to a storage that can take any tiny bytes.
    #[inline]
    pub(crate) fn can_refill(&self) -> bool {
        matches!(*self.0, Memory::Tiny { .. }) && self.0.is_unique()
    }

    #[inline]
    pub(crate) fn refill(&mut self, bytes: &[u8]) {
        let Some(Memory::Tiny { len, words }) = Arc::get_mut(&mut self.0) else {
            unreachable!("the caller has checked `can_refill`");
        };
        bytemuck::bytes_of_mut(words)[..bytes.len()].copy_from_slice(bytes);
        *len = bytes.len();
    }

    /// The bytes, if this is the only handle to host memory that is ours to write.
    #[inline]
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        match Arc::get_mut(&mut self.0)? {
            Memory::Tiny { len, words } => Some(&mut bytemuck::bytes_of_mut(words)[..*len]),
            Memory::Host(buffer) if buffer.is_writable() => Some(buffer.as_mut_slice()),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn host(buffer: Buffer) -> Self {
        Self(Arc::new(Memory::Host(buffer)))
    }

    /// The buffer, if this is the only handle to it.
    pub(crate) fn buffer_mut(&mut self) -> Option<&mut Buffer> {
        match Arc::get_mut(&mut self.0)? {
            Memory::Host(buffer) => Some(buffer),
            _ => None,
        }
    }

    /// The buffer, if this is the only handle to it.
    #[cfg(memfd)]
    pub(crate) fn into_buffer(self) -> Option<Buffer> {
        match Arc::try_unwrap(self.0).ok()? {
            Memory::Host(buffer) => Some(buffer),
            _ => None,
        }
    }

    /// The same for all handles to one storage, and different from that of any other live one.
    pub fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

impl fmt::Debug for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Storage({} bytes, {})", self.len(), self.device())
    }
}

/// Some bytes of a storage.
#[derive(Clone, Debug)]
pub struct Extent {
    /// The storage.
    pub storage: Storage,
    /// Which of its bytes.
    pub range: Range<usize>,
}

impl Extent {
    /// All of `storage`.
    pub fn whole(storage: Storage) -> Self {
        let range = 0..storage.len();
        Self { storage, range }
    }

    /// The size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// If the storage is foreign, replaces it by a copy of these bytes that follows the current stream.
    pub fn snapshot_if_foreign(&mut self) -> Result<(), DeviceError> {
        if self.storage.is_foreign() {
            let step = Step::of_range(self.range.clone());
            *self = Self::whole(self.storage.gather(&[step], self.len())?);
        }
        Ok(())
    }
}
