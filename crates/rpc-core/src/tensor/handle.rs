//! A tensor's pointer to its view. The last one to a tiny tensor leaves it for the thread to use again.
//!
//! In a stream of small calls, tensors are made and dropped in batches that overflow the allocator's
//! own per-thread cache. Allocating them would be a seventh of each call's cost.

use std::ops::Deref;

use triomphe::Arc;

use super::{DType, Layout, View};
use crate::device::Storage;
use crate::memory::{OutOfMemory, Spares};

thread_local! {
    /// Enough for a few batches of frames.
    static SPARES: Spares<Arc<View>> = const { Spares::at_most(512) };
}

#[derive(Clone)]
pub(crate) struct Handle(Option<Arc<View>>);

const PRESENT: &str = "taken only to be dropped";

impl Handle {
    #[inline]
    pub(super) fn new(storage: Storage, dtype: DType, layout: Layout) -> Self {
        Self(Some(Arc::new(View {
            storage,
            dtype,
            layout,
        })))
    }

    /// The only handle to a copy of `bytes`, with a layout that is yet to be set.
    #[inline]
    pub(crate) fn copy_of(bytes: &[u8], dtype: DType) -> Result<Self, OutOfMemory> {
        let Some(Some(spare)) = Storage::is_tiny(bytes).then(|| Spares::take(&SPARES)) else {
            return Ok(Self::over(Storage::copy_of(bytes)?, dtype));
        };
        let mut handle = Self(Some(spare));
        let view = handle.make_mut();
        view.storage.refill(bytes);
        view.dtype = dtype;
        Ok(handle)
    }

    /// The only handle to a view of `storage`, with a layout that is yet to be set.
    #[inline]
    pub(crate) fn over(storage: Storage, dtype: DType) -> Self {
        Self::new(storage, dtype, Layout::default())
    }

    /// Moves the view out. This handle must not be used afterwards, but for this method and dropping.
    #[inline]
    pub(crate) fn take(&mut self) -> Option<Self> {
        self.0.take().map(|view| Self(Some(view)))
    }

    #[inline]
    pub(crate) fn get_mut(&mut self) -> Option<&mut View> {
        Arc::get_mut(self.0.as_mut()?)
    }

    #[inline]
    pub(crate) fn make_mut(&mut self) -> &mut View {
        Arc::make_mut(self.0.as_mut().expect(PRESENT))
    }
}

impl Deref for Handle {
    type Target = View;

    #[inline]
    fn deref(&self) -> &View {
        self.0.as_ref().expect(PRESENT)
    }
}

impl Drop for Handle {
    #[inline]
    fn drop(&mut self) {
        if self.get_mut().is_some_and(|view| view.storage.can_refill()) {
            Spares::offer(&SPARES, &mut self.0);
        }
    }
}
