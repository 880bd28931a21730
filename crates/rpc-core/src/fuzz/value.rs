//! A type with every kind of part that an argument can have.

use std::collections::{BTreeMap, LinkedList};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::id::{Seat, ValueKey};
use crate::tensor::Tensor;
use crate::wire::{Message, Reference, Sealed};

#[derive(Serialize, Deserialize)]
pub(super) enum Value {
    Unit,
    Plain(i64, f64, bool, String, ByteBuf),
    Tensor(Tensor),
    Reference(Reference),
    Sealed(Sealed),
    Boxed(Box<Value>),
    /// Not a `Vec`, for which serde would set aside up to 1 MiB at each level.
    List(LinkedList<Value>),
    Fields {
        name: Option<char>,
        map: BTreeMap<(u8, u8), Value>,
    },
}

impl Value {
    pub(super) fn of_every_kind() -> Self {
        let tensor = || Self::Tensor(Tensor::scalar(1.5f32));
        let parts = [
            Self::Plain(-7, 0.5, true, "é".to_owned(), ByteBuf::from([1, 2])),
            Self::Reference(Reference {
                group: 0,
                owner: Seat(1),
                key: ValueKey::new(Seat(1), 2),
                pin: None,
            }),
            Self::Sealed(Sealed::new(&tensor()).expect("it can be encoded")),
            Self::Fields {
                name: Some('x'),
                map: BTreeMap::from([((1, 2), tensor())]),
            },
            Self::Boxed(Box::new(Self::Unit)),
        ];
        Self::List(parts.into())
    }

    pub(super) fn as_deep_as_allowed() -> Self {
        (0..128).fold(Self::Unit, |inner, _| Self::Boxed(Box::new(inner)))
    }

    /// Whether `message` is such a value. If so it must be within the limit, and survive another trip.
    pub(super) fn check(message: Message) -> bool {
        let Ok(value) = message.decode::<Self>() else {
            return false;
        };
        assert!(value.depth() <= 128, "it nests {} deep", value.depth());
        let encode = |value: &Self| crate::wire::Raw(Message::encode(value).unwrap());
        let first = encode(&value);
        let payload = first.payload().to_vec();
        // A shorter form of the same value may have been within the limit, where ours is not.
        match first.0.decode::<Self>() {
            Ok(again) => assert_eq!(encode(&again).payload(), payload),
            Err(error) => assert!(error.contains("nests more than"), "{error}"),
        }
        if let Self::Sealed(sealed) = value {
            drop(sealed.open::<Self>());
        }
        true
    }

    fn depth(&self) -> usize {
        let deepest = match self {
            Self::Boxed(inner) => Some(inner.depth()),
            Self::List(items) => items.iter().map(Self::depth).max(),
            Self::Fields { map, .. } => map.values().map(Self::depth).max(),
            _ => None,
        };
        deepest.map_or(0, |depth| depth + 1)
    }
}
