//! A message as bytes: its payload, its storages and the views of them.
//!
//! Small storages lie in the body. Large ones are attachments, which travel beside the frame and
//! become the received tensors' storage with no further copy.

use std::ops::Range;

use bytes::{Buf, BufMut};
use smallvec::SmallVec;

use super::message::{Message, Tensors};
use super::{Malformed, spans, take};
use crate::device::Storage;
use crate::error::CallErrorKind;
use crate::memory::{Buffer, OutOfMemory};
use crate::tensor::{DType, Layout, Tensor, TensorError};

/// Storages from this size up are attachments.
const ATTACHED: usize = 16 << 10;
/// The most attachments of one frame. Further storages lie in the body, whatever their size.
pub(crate) const MAX_ATTACHMENTS: usize = 4096;
/// In place of a storage's length: it is the next attachment.
const NEXT_ATTACHMENT: u64 = u64::MAX;

/// Host bytes that travel beside a frame.
#[derive(Clone, Debug)]
pub(crate) struct Attachment {
    pub(crate) storage: Storage,
    range: Range<usize>,
}

impl Attachment {
    #[inline]
    pub(crate) fn new(storage: Storage, range: Range<usize>) -> Self {
        Self { storage, range }
    }

    pub(crate) fn whole(buffer: Buffer) -> Self {
        let len = buffer.len();
        Self::new(Storage::host(buffer), 0..len)
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.range.len()
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        &self
            .storage
            .as_bytes()
            .expect("attachments are on the host")[self.range.clone()]
    }

    /// Whether these are all of the storage's bytes, so that it can be handed over as it is.
    pub(crate) fn is_whole(&self) -> bool {
        self.len() == self.storage.len()
    }

    /// Whether the bytes may change once the call has been made.
    pub(crate) fn is_volatile(&self) -> bool {
        self.storage.buffer().is_some_and(Buffer::is_volatile)
    }

    /// Replaces the bytes by a private copy of them.
    pub(crate) fn snapshot(&mut self) -> Result<(), OutOfMemory> {
        *self = Self::whole(Buffer::copy_of(self.bytes())?);
        Ok(())
    }
}

/// A message whose storages have been chosen, so that its size is known.
pub(super) struct Body {
    message: Message,
    /// For each tensor, which of `storages` it is a view of.
    homes: SmallVec<[u32; 4]>,
    /// With each, whether it is an attachment.
    storages: SmallVec<[(Attachment, bool); 1]>,
    /// The size of the body itself.
    pub(super) len: usize,
    /// The size of its attachments.
    pub(super) attached: usize,
}

impl Body {
    #[inline]
    pub(super) fn plan(mut message: Message) -> Result<Self, CallErrorKind> {
        let tensors = &mut message.tensors;
        let views: usize = tensors
            .iter()
            .map(|tensor| 14 + 8 * tensor.layout.dims().len())
            .sum();
        let (mut len, mut attached) = (16 + message.payload.len() + views, 0);
        let mut homes = SmallVec::from_elem(0, tensors.len());
        let mut storages = SmallVec::new();
        // One place is kept for the body itself.
        let mut places = MAX_ATTACHMENTS - 1;

        let mut sorted: SmallVec<[_; 4]> = tensors.iter_mut().zip(&mut homes).collect();
        sorted.sort_unstable_by_key(|(tensor, _)| tensor.storage.identity());
        for group in sorted.chunk_by_mut(|a, b| a.0.shares_storage(b.0)) {
            group
                .iter_mut()
                .for_each(|(_, home)| **home = storages.len() as u32);
            let mut views: SmallVec<[_; 4]> = group.iter_mut().map(|view| &mut *view.0).collect();
            let bytes = spans::select(&mut views).map_err(unsendable)?;
            let attach = bytes.len() >= ATTACHED && places > 0;
            places -= usize::from(attach);
            *(if attach { &mut attached } else { &mut len }) += bytes.len();
            len += 8;
            storages.push((bytes, attach));
        }
        drop(sorted);
        Ok(Self {
            message,
            homes,
            storages,
            len,
            attached,
        })
    }

    /// Writes exactly `self.len` bytes, and returns the attachments.
    #[inline]
    pub(super) fn write(self, out: &mut impl BufMut) -> Vec<Attachment> {
        out.put_u64_le(self.message.payload.len() as u64);
        out.put_u32_le(self.storages.len() as u32);
        out.put_u32_le(self.homes.len() as u32);
        out.put_slice(&self.message.payload);
        let mut attachments = Vec::new();
        for (storage, attach) in self.storages {
            if attach {
                out.put_u64_le(NEXT_ATTACHMENT);
                attachments.push(storage);
            } else {
                out.put_u64_le(storage.len() as u64);
                out.put_slice(storage.bytes());
            }
        }
        for (tensor, &home) in self.message.tensors.iter().zip(&self.homes) {
            out.put_u32_le(home);
            out.put_slice(&[tensor.dtype as u8, tensor.shape().len() as u8]);
            out.put_u64_le(tensor.offset() as u64);
            tensor
                .layout
                .dims()
                .iter()
                .for_each(|&dim| out.put_u64_le(dim as u64));
        }
        attachments
    }
}

#[cold]
fn unsendable(error: TensorError) -> CallErrorKind {
    match error {
        TensorError::OutOfMemory(_) => CallErrorKind::OutOfMemory(error.to_string()),
        TensorError::NotOnHost(device) => CallErrorKind::Encode(format!(
            "a {device} tensor cannot travel: call to_device(Device::CPU) first"
        )),
        _ => CallErrorKind::Encode(error.to_string()),
    }
}

/// Reads a body. The outer error costs the link; the inner one only the call.
#[inline]
pub(super) fn read(
    mut body: &[u8],
    attachments: Vec<Storage>,
) -> Result<Result<Message, OutOfMemory>, Malformed> {
    let payload_len = body.try_get_u64_le()? as usize;
    let (storage_count, tensor_count) = (body.try_get_u32_le()?, body.try_get_u32_le()?);
    let payload = SmallVec::from_slice(take(&mut body, payload_len)?);

    // The tables grow with what is really there, and never by the counts alone.
    let mut attachments = attachments.into_iter();
    let mut storages = SmallVec::<[Storage; 2]>::new();
    for _ in 0..storage_count {
        storages.push(match body.try_get_u64_le()? {
            NEXT_ATTACHMENT => attachments
                .next()
                .ok_or(Malformed("an attachment is missing"))?,
            len => match Buffer::copy_of(take(&mut body, len as usize)?) {
                Ok(buffer) => Storage::host(buffer),
                Err(error) => return Ok(Err(error)),
            },
        });
    }
    let mut tensors = Tensors::new();
    for _ in 0..tensor_count {
        let storage = storages.get(body.try_get_u32_le()? as usize);
        let storage = storage.ok_or(Malformed("a tensor has no storage"))?.clone();
        let dtype = DType::ALL.get(usize::from(body.try_get_u8()?));
        let dtype = *dtype.ok_or(Malformed("a dtype is unknown"))?;
        let (ndim, offset) = (
            usize::from(body.try_get_u8()?),
            body.try_get_u64_le()? as usize,
        );
        let dims = take(&mut body, 16 * ndim)?.as_chunks().0.iter();
        let tensor =
            Layout::from_dims(dims.map(|&dim| usize::from_le_bytes(dim)).collect(), offset)
                .and_then(|layout| Tensor::new(storage, dtype, layout));
        tensors.push(tensor.map_err(|_| Malformed("a tensor does not fit its storage"))?);
    }
    if !body.is_empty() || attachments.next().is_some() {
        return Err(Malformed("it has bytes left over"));
    }
    Ok(Ok(Message { payload, tensors }))
}
