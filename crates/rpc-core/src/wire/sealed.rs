//! Messages that travel inside other messages.

use rmp::Marker;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::message::{Contents, Message, Tables};
use crate::error::Failure;
use crate::tensor::Tensor;

/// A message inside another, which a worker can pass on without knowing its type.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Sealed(ByteBuf, Tables);

impl Sealed {
    pub(crate) fn new(value: &impl Serialize) -> Result<Self, Failure> {
        Message::encode(value).map(Self::from)
    }

    pub(super) fn copy_of(message: &Message) -> Self {
        let Contents { payload, tables } = &*message.0;
        Self(payload.clone().into(), tables.borrow().clone())
    }

    pub(crate) fn open<T: DeserializeOwned>(self) -> Result<T, String> {
        self.into_message().decode()
    }

    pub(super) fn into_message(self) -> Message {
        let mut message = Message::default();
        (message.0.payload, message.0.tables) = (self.0.into_vec(), self.1.into());
        message
    }
}

impl From<Message> for Sealed {
    fn from(mut message: Message) -> Self {
        let Contents { payload, tables } = std::mem::take(&mut *message.0);
        Self(payload.into(), tables.into_inner())
    }
}

/// A sequence that is encoded as it grows, so that its size is known at each step.
pub(crate) struct Batch {
    message: Message,
    count: u32,
    tensor_bytes: usize,
}

impl Batch {
    pub(crate) fn new() -> Self {
        let mut message = Message::default();
        message
            .0
            .payload
            .extend([Marker::Array32.to_u8(), 0, 0, 0, 0]);
        Self {
            message,
            count: 0,
            tensor_bytes: 0,
        }
    }

    /// After an error the batch is as it was.
    pub(crate) fn push(&mut self, item: &impl Serialize) -> Result<(), Failure> {
        let Contents { payload, tables } = &mut *self.message.0;
        let tables = tables.get_mut();
        let before = (payload.len(), tables.tensors.len(), tables.references.len());
        let appended = self.message.append(item);
        let Contents { payload, tables } = &mut *self.message.0;
        let tables = tables.get_mut();
        if appended.is_err() {
            payload.truncate(before.0);
            tables.tensors.truncate(before.1);
            tables.references.truncate(before.2);
        }
        appended?;
        self.count += 1;
        payload[1..5].copy_from_slice(&self.count.to_be_bytes());
        let size = |tensor: &Tensor| tensor.numel() * tensor.dtype().size();
        self.tensor_bytes += tables.tensors[before.1..].iter().map(size).sum::<usize>();
        Ok(())
    }

    pub(crate) fn len(&self) -> usize {
        self.count as usize
    }

    /// About how many bytes it takes to send.
    pub(crate) fn bytes(&self) -> usize {
        self.message.0.payload.len() + self.tensor_bytes
    }

    /// Whether one more item of its average size would take it past `limit` bytes.
    pub(crate) fn is_full(&self, limit: usize) -> bool {
        let len = self.len();
        len > 0 && self.bytes().saturating_mul(len + 1) > limit.saturating_mul(len)
    }

    pub(crate) fn seal(self) -> Sealed {
        self.message.into()
    }
}
