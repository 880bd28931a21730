//! What the code that the macros generate is given, and how it ends: with a result or a kept value.

use std::any::{Any, TypeId, type_name};
use std::error::Error;
use std::marker::PhantomData;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::context;
use super::function::Outcome;
use super::refs::{Access, Encoder, Value};
use crate::error::{CallErrorKind, Failure};
use crate::tensor::Tensor;
use crate::wire::{Given, Message};

/// One run of a handler.
#[doc(hidden)]
pub struct Invocation {
    pub(super) arguments: Message,
    pub(super) scope: Scope,
}

/// An invocation whose arguments have been taken.
#[doc(hidden)]
pub struct Scope {
    /// The value that a method runs on.
    pub(super) access: Option<Access>,
    /// Whether the result stays here, behind a reference.
    pub(super) keeps: bool,
}

/// How a handler ended.
#[doc(hidden)]
pub enum Returned {
    Encoded(Message),
    Kept(Box<Value>),
}

#[doc(hidden)]
pub type Finished = Result<Returned, Failure>;

impl Invocation {
    #[inline]
    pub fn open<T: DeserializeOwned>(self) -> Result<(T, Scope), Failure> {
        let bad = |cause| CallErrorKind::BadArguments(cause).not_run();
        Ok((self.arguments.decode().map_err(bad)?, self.scope))
    }
}

impl Scope {
    #[inline]
    pub(crate) fn access(&self) -> &Access {
        self.access.as_ref().expect("a method has its turn")
    }

    #[inline]
    pub fn shared<T: Any>(&self) -> Result<&T, Failure> {
        self.access().get()
    }

    #[inline]
    pub fn exclusive<T: Any>(&mut self) -> Result<&mut T, Failure> {
        self.access
            .as_mut()
            .expect("a method has its turn")
            .get_mut()
    }

    /// Takes the value, so that the reply holds the only handles to its tensors and can move them.
    #[inline(always)]
    pub fn finish<T: Send + Sync + 'static>(self, value: T, encoder: Encoder) -> Finished {
        match self.keeps {
            true => Ok(keep(value, encoder)),
            false if TypeId::of::<T>() == TypeId::of::<Tensor>() => {
                let mut value = Some(value);
                let tensor = (&mut value as &mut dyn Any).downcast_mut::<Option<Tensor>>();
                encode::<Given<Tensor>>(&Given::new(
                    tensor.and_then(Option::take).expect("it is one"),
                ))
                .map(Returned::Encoded)
            }
            false => encoder(&value).map(Returned::Encoded),
        }
    }
}

#[inline(never)]
fn keep<T: Send + Sync + 'static>(value: T, encoder: Encoder) -> Returned {
    context::with_current(|served| {
        let served = served.expect("a handler is running");
        let value = Value::new(&served.session.hub, value, encoder, served.placement());
        Returned::Kept(Box::new(value))
    })
}

/// A handler's own error, with its causes.
#[doc(hidden)]
#[cold]
pub fn failed(error: impl Into<Box<dyn Error + Send + Sync>>) -> Failure {
    let error: Box<dyn Error> = error.into();
    let chain = std::iter::successors(Some(&*error), |&error| error.source());
    let texts: Vec<_> = chain.map(ToString::to_string).collect();
    CallErrorKind::Failed(texts.join(": ")).ran(true)
}

/// Finds the [`Encoder`] of a type that may lack `Serialize`: `(&Probe::<T>::NEW).encoder()` is
/// [`Encodable`]'s method if that applies, since it needs one borrow fewer than [`Opaque`]'s.
#[doc(hidden)]
pub struct Probe<T>(PhantomData<T>);

impl<T> Probe<T> {
    pub const NEW: Self = Self(PhantomData);
}

#[doc(hidden)]
pub trait Encodable {
    fn encoder(&self) -> Encoder;
}

#[doc(hidden)]
pub trait Opaque {
    fn encoder(&self) -> Encoder;
}

impl<T: Serialize + 'static> Encodable for Probe<T> {
    #[inline(always)]
    fn encoder(&self) -> Encoder {
        encode::<T>
    }
}

impl<T> Opaque for &Probe<T> {
    #[inline(always)]
    fn encoder(&self) -> Encoder {
        refuse::<T>
    }
}

#[inline]
pub(crate) fn encode<T: Serialize + 'static>(value: &dyn Any) -> Outcome {
    let value: &T = value
        .downcast_ref()
        .expect("an encoder is kept with its value");
    Message::encode(value).map_err(|failure| failure.0.kind.ran(true))
}

pub(crate) fn refuse<T>(_: &dyn Any) -> Outcome {
    let name = type_name::<T>();
    let cause =
        format!("{name} lacks Serialize, or was wrapped as opaque: use it through its reference");
    Err(CallErrorKind::Encode(cause).ran(true))
}
