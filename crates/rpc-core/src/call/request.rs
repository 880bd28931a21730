//! A call that has been built and not yet sent.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use serde::Serialize;

use super::function::Outcome;
use crate::error::CallErrorKind;
use crate::wire::{Message, Metadata};

/// A function's name and its encoded arguments, ready for [`Agent::call`](crate::Agent::call).
///
/// A `#[function]` builds one when it is called. `T` is the type of its result.
#[must_use = "a call does nothing until it is given to `call`"]
pub struct Call<T> {
    pub(super) function: Cow<'static, str>,
    pub(super) arguments: Outcome,
    pub(crate) options: Options,
    result: PhantomData<fn() -> T>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    pub(crate) timeout: Option<Duration>,
    pub(crate) detached: bool,
    /// Whether it inherits no deadline, as it may outlast the call that it is made in.
    pub(crate) outlasts: bool,
    /// Whether it is a binding's; see [`crate::binding::call`].
    pub(crate) is_bound: bool,
    /// Its depth, if it is made outside any handler.
    pub(crate) depth: u16,
    /// See [`crate::binding::lend`].
    pub(crate) lends: bool,
    /// See [`crate::binding::apart`].
    pub(crate) is_apart: bool,
    /// See [`crate::binding::label`].
    pub(crate) label: Option<Box<str>>,
    pub(crate) metadata: Metadata,
}

/// The methods that set the `options` field of a type.
macro_rules! option_methods {
    () => {
        /// Gives the call this long from when it is sent, in place of the agent's `call_timeout`. A nested
        /// call still ends with the call that it is nested in.
        pub fn timeout(mut self, timeout: std::time::Duration) -> Self {
            self.options.timeout = Some(timeout);
            self
        }

        /// Lets the call take as long as it needs, unless it inherits a deadline.
        pub fn no_timeout(self) -> Self {
            self.timeout(std::time::Duration::MAX)
        }

        /// Makes the call one that nothing cancels: it has no deadline, inherits none, and runs on if its
        /// [`Reply`](crate::Reply) is dropped or its caller dies. The reply can still be awaited.
        pub fn detached(mut self) -> Self {
            self.options.detached = true;
            self
        }

        /// Sends the arguments by this map, and the result by its inverse, in place of the agent's map for
        /// the callee. Both workers must use the devices that it names; see
        /// [`AgentBuilder::devices`](crate::AgentBuilder::devices). Nested calls do not inherit it.
        pub fn device_map(mut self, map: crate::DeviceMap) -> Self {
            self.options.metadata.set_device_map(map);
            self
        }

        /// Adds a pair that the handler, and those of its nested calls, can read from their
        /// [`CallContext`](crate::CallContext). All pairs together may take 16 KiB.
        pub fn metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
            self.options.metadata.insert(key.into(), value.into());
            self
        }
    };
}
pub(crate) use option_methods;

impl<T> Call<T> {
    /// A call to a function that this program does not have. `arguments` is a tuple: `()` for none,
    /// and `(x,)` for one. If the types do not fit, the call fails and says so.
    ///
    /// ```
    /// # use rpc_core::{Call, Tensor};
    /// let call = Call::<Tensor>::by_name("scale", (Tensor::scalar(1.0f32), 2.0f32));
    /// ```
    pub fn by_name(function: &str, arguments: impl Serialize) -> Self {
        let mut call = Self::new(function.to_owned().into(), arguments);
        if call
            .arguments
            .as_ref()
            .is_ok_and(|arguments| !arguments.is_tuple())
        {
            let cause = "they must be a tuple, such as `(x,)` for one".to_owned();
            call.arguments = Err(CallErrorKind::BadArguments(cause).not_run());
        }
        call
    }

    /// Takes the arguments, so that the call holds the only handles to tensors that were moved in.
    #[doc(hidden)]
    #[inline]
    pub fn new(function: Cow<'static, str>, arguments: impl Serialize) -> Self {
        Self::encoded(function, Message::encode(&arguments))
    }

    #[inline]
    pub(crate) fn encoded(function: Cow<'static, str>, arguments: Outcome) -> Self {
        Self {
            function,
            arguments,
            options: Options::default(),
            result: PhantomData,
        }
    }

    /// The same call, for a result that is encoded alike.
    pub fn returning<R>(self) -> Call<R> {
        let (function, arguments, options) = (self.function, self.arguments, self.options);
        Call {
            function,
            arguments,
            options,
            result: PhantomData,
        }
    }

    option_methods!();
}

impl<T> fmt::Debug for Call<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call")
            .field("function", &self.function)
            .finish_non_exhaustive()
    }
}
