//! Serde for tensors and references, which are set aside in the tables of the message at hand.
//!
//! In the payload a tensor is extension type 1 and a reference type 2. Each holds an index in its table,
//! and no index comes twice.

use std::any::Any;
use std::cell::RefCell;
use std::mem::{self, ManuallyDrop};

use rmp::Marker;
use serde::de::Error as _;
use serde::ser::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_bytes::ByteArray;

use super::Reference;
use super::message::Tables;
use crate::tensor::Tensor;

scoped_tls::scoped_thread_local!(pub(super) static OUTGOING: RefCell<Tables>);
scoped_tls::scoped_thread_local!(pub(super) static INCOMING: RefCell<Tables>);

/// rmp-serde turns a struct of this name into a MessagePack extension.
#[derive(Serialize, Deserialize)]
#[serde(rename = "_ExtStruct")]
struct Extension((i8, ByteArray<4>));

/// What is set aside in a table.
pub(super) trait Aside: Clone {
    const EXTENSION: i8;
    /// Its name in errors.
    const WHAT: &str;

    fn table(tables: &mut Tables) -> &mut Vec<Self>;

    /// For the last reader of an entry.
    #[inline]
    fn take(&mut self) -> Option<Self> {
        Some(self.clone())
    }

    #[inline]
    fn write<S: Serializer>(self, serializer: S) -> Result<S::Ok, S::Error> {
        if !OUTGOING.is_set() {
            return Err(S::Error::custom(outside_a_call(Self::WHAT)));
        }
        let index = OUTGOING.with(|tables| {
            let tables = &mut tables.borrow_mut();
            Self::table(tables).push(self);
            u32::try_from(Self::table(tables).len() - 1).map_err(S::Error::custom)
        })?;
        Extension((Self::EXTENSION, index.to_le_bytes().into())).serialize(serializer)
    }

    #[inline]
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !INCOMING.is_set() {
            return Err(D::Error::custom(outside_a_call(Self::WHAT)));
        }
        let other = || {
            D::Error::custom(format_args!(
                "found another value in place of {}",
                Self::WHAT
            ))
        };
        let Extension((kind, index)) = Extension::deserialize(deserializer).map_err(|_| other())?;
        let found = INCOMING.with(|tables| {
            let tables = &mut tables.borrow_mut();
            let entry = Self::table(tables).get_mut(u32::from_le_bytes(*index) as usize)?;
            match typeid::of::<D>() == typeid::of::<&mut Payload<'_>>() {
                true => entry.take(),
                // An untagged enum may read the same one again, from a buffer of its own.
                false => entry.take().inspect(|taken| *entry = taken.clone()),
            }
        });
        found.filter(|_| kind == Self::EXTENSION).ok_or_else(other)
    }
}

/// Reads a payload once, from start to end.
pub(super) type Payload<'a> = rmp_serde::Deserializer<rmp_serde::decode::ReadRefReader<'a, [u8]>>;

impl Aside for Tensor {
    const EXTENSION: i8 = 1;
    const WHAT: &str = "a tensor";

    #[inline]
    fn table(tables: &mut Tables) -> &mut Vec<Self> {
        &mut tables.tensors
    }

    /// Cloning a tensor and dropping it again would be a twentieth of a small call's cost.
    #[inline]
    fn take(&mut self) -> Option<Self> {
        self.view.take().map(|view| Self { view })
    }
}

/// A message that is one tensor, if `T` is that too. Most results are, and serde is a part of their cost.
#[inline(always)]
#[allow(unsafe_code)]
pub(super) fn lone_tensor<T>(payload: &[u8], tables: &mut Tables) -> Option<T> {
    const FIRST: [u8; 6] = [Marker::FixExt4.to_u8(), Tensor::EXTENSION as u8, 0, 0, 0, 0];
    if typeid::of::<T>() != typeid::of::<Tensor>() || payload != FIRST {
        return None;
    }
    let tensor = ManuallyDrop::new(tables.tensors.first_mut()?.take()?);
    // SAFETY: `T` is `Tensor`, which has no lifetime that the comparison could have missed.
    Some(unsafe { mem::transmute_copy(&tensor) })
}

impl Aside for Reference {
    const EXTENSION: i8 = 2;
    const WHAT: &str = "a reference";

    fn table(tables: &mut Tables) -> &mut Vec<Self> {
        &mut tables.references
    }
}

macro_rules! serde_aside {
    ($($type:ty),*) => {$(
        impl Serialize for $type {
            #[inline]
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                self.clone().write(serializer)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            #[inline]
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Self::read(deserializer)
            }
        }
    )*};
}
serde_aside!(Tensor, Reference);

/// An argument or a result that is given up. If it is a tensor, it moves into its message.
#[doc(hidden)]
pub struct Given<T>(RefCell<Option<T>>);

impl<T> Given<T> {
    #[inline]
    pub fn new(value: T) -> Self {
        Self(RefCell::new(Some(value)))
    }
}

impl<T: Serialize + 'static> Serialize for Given<T> {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let value = &mut *self.0.borrow_mut();
        match (value as &mut dyn Any).downcast_mut::<Option<Tensor>>() {
            Some(tensor) => tensor.take().expect("it is encoded once").write(serializer),
            None => value
                .as_ref()
                .expect("only a tensor is taken")
                .serialize(serializer),
        }
    }
}

#[cold]
fn outside_a_call(what: &str) -> String {
    format!("{what} can be serialized only as part of a call or its result")
}
