//! The ways to call the methods of a value behind a reference.

use std::fmt;

use super::RRef;
use crate::call::{Call, Options, Reply, option_methods};

/// What the traits that `#[object]` generates are implemented for.
#[doc(hidden)]
pub trait Receiver<T> {
    type Output<R>;

    fn receive<R>(&self, call: Call<R>) -> Self::Output<R>;
}

/// Calls a value's methods with options. See [`RRef::with`].
#[must_use = "it does nothing until a method is called"]
pub struct Proxy<'a, T> {
    rref: &'a RRef<T>,
    options: Options,
}

/// Calls a value's methods, and leaves their results with its owner. See [`RRef::remote`].
#[must_use = "it does nothing until a method is called"]
pub struct Keeping<'a, T>(Proxy<'a, T>);

impl<'a, T> Proxy<'a, T> {
    pub(super) fn new(rref: &'a RRef<T>) -> Self {
        let options = Options::default();
        Self { rref, options }
    }

    option_methods!();

    /// [`RRef::remote`], with these options.
    pub fn remote(self) -> Keeping<'a, T> {
        Keeping(self)
    }

    pub(super) fn call<R>(&self, call: Call<R>) -> Reply<R> {
        self.rref.call(self.dress(call))
    }

    fn dress<R>(&self, mut call: Call<R>) -> Call<R> {
        call.options = Options {
            is_bound: call.options.is_bound,
            depth: call.options.depth,
            ..self.options.clone()
        };
        call
    }
}

impl<T> Keeping<'_, T> {
    /// [`RRef::call`], with a result that stays with the owner. Its options are this proxy's.
    pub fn call<R>(&self, call: Call<R>) -> RRef<R> {
        RRef::new(self.0.rref.hold.remote(self.0.dress(call)))
    }
}

impl<T> Receiver<T> for RRef<T> {
    type Output<R> = Reply<R>;

    #[inline]
    fn receive<R>(&self, call: Call<R>) -> Reply<R> {
        self.hold.call(call)
    }
}

impl<T> Receiver<T> for Proxy<'_, T> {
    type Output<R> = Reply<R>;

    fn receive<R>(&self, call: Call<R>) -> Reply<R> {
        self.call(call)
    }
}

impl<T> Receiver<T> for Keeping<'_, T> {
    type Output<R> = RRef<R>;

    fn receive<R>(&self, call: Call<R>) -> RRef<R> {
        self.call(call)
    }
}

impl<T> fmt::Debug for Proxy<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Proxy").field(self.rref).finish()
    }
}

impl<T> fmt::Debug for Keeping<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Keeping").field(self.0.rref).finish()
    }
}
