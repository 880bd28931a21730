//! A box that goes back to its thread when dropped, with the capacity of its vectors.
//!
//! Messages and frames are moved many times in each call. As one pointer they move in a register, and
//! once recycled they need no allocation. That saves a quarter of a small call's cost.

use std::ops::{Deref, DerefMut};
use std::thread::LocalKey;

use crate::memory::Spares;

pub(crate) trait Recycle: Default + 'static {
    const SPARES: &'static LocalKey<Spares<Box<Self>>>;

    /// Makes it as good as new. False if it has grown too large to keep.
    fn clear(&mut self) -> bool;
}

#[derive(Debug)]
pub(crate) struct Recycled<T: Recycle>(Option<Box<T>>);

impl<T: Recycle> Default for Recycled<T> {
    #[inline]
    fn default() -> Self {
        Self(Some(Spares::take(T::SPARES).unwrap_or_default()))
    }
}

impl<T: Recycle> Drop for Recycled<T> {
    #[inline]
    fn drop(&mut self) {
        // Cleared before the spares are borrowed, since dropping a tensor can run user code.
        if self.0.as_mut().is_some_and(|value| value.clear()) {
            Spares::offer(T::SPARES, &mut self.0);
        }
    }
}

impl<T: Recycle> Deref for Recycled<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_ref().expect("taken only when dropped")
    }
}

impl<T: Recycle> DerefMut for Recycled<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("taken only when dropped")
    }
}
