//! Serde for whole values: the MessagePack payload, with its tensors and references set aside.

use std::cell::{Cell, RefCell};
use std::thread::LocalKey;

use rmp::Marker;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::aside::{INCOMING, OUTGOING, Payload, lone_tensor};
use super::recycled::{Recycle, Recycled};
use super::strict::Strict;
use super::{Reference, depth};
use crate::device::Storage;
use crate::error::{CallErrorKind, Failure};
use crate::memory::Spares;
use crate::tensor::Tensor;

/// An encoded value.
#[doc(hidden)]
#[derive(Debug, Default)]
pub struct Message(pub(super) Recycled<Contents>);

#[derive(Debug, Default)]
pub(super) struct Contents {
    pub(super) payload: Vec<u8>,
    pub(super) tables: RefCell<Tables>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Tables {
    pub(super) tensors: Vec<Tensor>,
    pub(super) references: Vec<Reference>,
}

thread_local! {
    /// Enough for a few batches of frames.
    static SPARES: Spares<Box<Contents>> = const { Spares::at_most(512) };
}

impl Recycle for Contents {
    const SPARES: &LocalKey<Spares<Box<Self>>> = &SPARES;

    #[inline]
    fn clear(&mut self) -> bool {
        self.payload.clear();
        let Tables {
            tensors,
            references,
        } = self.tables.get_mut();
        tensors.clear();
        references.clear();
        self.payload.capacity() <= 512 && tensors.capacity() + references.capacity() <= 32
    }
}

impl Message {
    /// The storages of its tensors that are not in host memory. One may come more than once.
    #[inline]
    pub(crate) fn on_devices(&mut self) -> impl Iterator<Item = &Storage> {
        let storages = self.tensors_mut().iter().map(Tensor::storage);
        storages.filter(|storage| storage.as_bytes().is_none())
    }

    pub(crate) fn tensors_mut(&mut self) -> &mut [Tensor] {
        &mut self.0.tables.get_mut().tensors
    }

    pub(crate) fn references_mut(&mut self) -> &mut [Reference] {
        &mut self.0.tables.get_mut().references
    }

    /// Whether the value is a tuple or `()`, as a function's arguments are.
    pub(crate) fn is_tuple(&self) -> bool {
        let marker = self.0.payload.first().map(|&byte| Marker::from_u8(byte));
        matches!(
            marker,
            Some(Marker::Null | Marker::FixArray(_) | Marker::Array16)
        )
    }

    #[inline]
    pub(crate) fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Self, Failure> {
        let mut message = Self::default();
        message.append(value).map(|()| message)
    }

    #[inline]
    pub(super) fn append<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Failure> {
        let Contents { payload, tables } = &mut *self.0;
        OUTGOING.set(tables, || {
            rmp_serde::encode::write_named(payload, value).map_err(unsendable)
        })
    }

    /// Consumes the message, so that the value holds the only handles to its tensors.
    #[inline]
    pub(crate) fn decode<T: DeserializeOwned>(mut self) -> Result<T, String> {
        let Contents { payload, tables } = &mut *self.0;
        if let Some(tensor) = lone_tensor(payload, tables.get_mut()) {
            return Ok(tensor);
        }
        depth::check(payload)?;
        let mut reader = Payload::from_read_ref(&payload[..]);
        // Watching for unknown fields has a cost, and only a map can have any.
        let plain = payload.len() <= 32
            && !payload
                .iter()
                .any(|byte| matches!(byte, 0x80..=0x8f | 0xde | 0xdf));
        let value = INCOMING.set(tables, || match plain {
            true => T::deserialize(&mut reader),
            false => T::deserialize(Strict(&mut reader, &Cell::default())),
        });
        value.map_err(|error| describe::<T>(&error))
    }
}

#[cold]
fn unsendable(error: rmp_serde::encode::Error) -> Failure {
    CallErrorKind::Encode(error.to_string()).not_run()
}

#[cold]
fn describe<T>(error: &rmp_serde::decode::Error) -> String {
    use rmp_serde::decode::Error::{LengthMismatch, TypeMismatch};
    let expected = std::any::type_name::<T>();
    match error {
        LengthMismatch(_) => format!("expected {expected}, but found more values"),
        TypeMismatch(found) => format!("expected {expected}, but found {}", in_words(*found)),
        _ => format!("expected {expected}: {error}"),
    }
}

fn in_words(marker: Marker) -> &'static str {
    match marker {
        Marker::FixStr(_) | Marker::Str8 | Marker::Str16 | Marker::Str32 => "a string",
        Marker::FixArray(_) | Marker::Array16 | Marker::Array32 => "a sequence",
        Marker::FixMap(_) | Marker::Map16 | Marker::Map32 => "a map or struct",
        Marker::Bin8 | Marker::Bin16 | Marker::Bin32 => "bytes",
        Marker::FixExt4 => "a tensor or a reference",
        _ => "a value of another type",
    }
}
