//! A message whose payload a binding writes and reads by itself.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::aside::Aside;
use super::{Message, Reference, Sealed};
use crate::tensor::Tensor;

/// The arguments or the result of a call: a payload, and the tensors and references that it names.
///
/// A Rust function reads and writes the payload as MessagePack. There a tensor is the extension
/// [`Raw::TENSOR`], which holds its index as 4 little-endian bytes, and no index may come twice.
#[derive(Debug, Default)]
pub struct Raw(pub(crate) Message);

impl Raw {
    /// The type of the MessagePack extension that stands for a tensor.
    pub const TENSOR: i8 = Tensor::EXTENSION;
    /// That for a reference.
    pub const REFERENCE: i8 = Reference::EXTENSION;

    /// The payload.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        &self.0.0.payload
    }

    /// The payload, for writing.
    #[inline]
    pub fn payload_mut(&mut self) -> &mut Vec<u8> {
        &mut self.0.0.payload
    }

    /// The tensors, by index.
    #[inline]
    pub fn tensors(&mut self) -> &mut Vec<Tensor> {
        &mut self.0.0.tables.get_mut().tensors
    }

    pub(crate) fn references(&mut self) -> &mut Vec<Reference> {
        &mut self.0.0.tables.get_mut().references
    }
}

/// It can travel inside another message, as in an all-gather.
impl Serialize for Raw {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Sealed::copy_of(&self.0).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Sealed::deserialize(deserializer).map(|sealed| Self(sealed.into_message()))
    }
}
