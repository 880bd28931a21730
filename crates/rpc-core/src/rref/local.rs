//! Borrowing a value on its owner.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use super::RRef;
use crate::call::{Access, Mode, block_on};
use crate::error::CallError;

const CHECKED: &str = "its type was checked";

/// A value borrowed on its owner. Its `&mut self` methods wait until this is dropped.
pub struct Local<T>(Access, PhantomData<fn() -> T>);

/// A value borrowed for writing on its owner. All other uses of it wait until this is dropped.
pub struct LocalMut<T>(Local<T>);

impl<T: 'static> RRef<T> {
    /// Borrows the value, on its owner alone. It takes a turn as a `&self` method does, and waits for
    /// it as long as a call may take. Cancel-safe.
    pub async fn local(&self) -> Result<Local<T>, CallError> {
        self.take_turn(Mode::Shared, "RRef.local").await
    }

    /// As [`Self::local`], with the turn of a `&mut self` method.
    pub async fn local_mut(&self) -> Result<LocalMut<T>, CallError> {
        (self.take_turn(Mode::Exclusive, "RRef.local_mut").await).map(LocalMut)
    }

    /// [`Self::local`], blocking this thread.
    pub fn local_blocking(&self) -> Result<Local<T>, CallError> {
        block_on(self.local())
    }

    /// [`Self::local_mut`], blocking this thread.
    pub fn local_mut_blocking(&self) -> Result<LocalMut<T>, CallError> {
        block_on(self.local_mut())
    }

    async fn take_turn(&self, mode: Mode, function: &str) -> Result<Local<T>, CallError> {
        if self.is_owner() && self.hold.hub.is_calling_itself() {
            // A call goes the way of any earlier ones on this value, which must not be overtaken.
            self.made().await?;
        }
        let local = self.hold.borrow(mode).await.and_then(|access| {
            access.get::<T>()?;
            Ok(Local(access, PhantomData))
        });
        local.map_err(|failure| failure.of_call(self.owner().name(), function))
    }
}

impl<T: 'static> Deref for Local<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.get().expect(CHECKED)
    }
}

impl<T: 'static> Deref for LocalMut<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: 'static> DerefMut for LocalMut<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.0.get_mut().expect(CHECKED)
    }
}

impl<T: fmt::Debug + 'static> fmt::Debug for Local<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}

impl<T: fmt::Debug + 'static> fmt::Debug for LocalMut<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}
