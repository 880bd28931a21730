//! A message as bytes: its payload, its storages and the views of them.
//!
//! Small storages lie in the body. Large ones are attachments, which travel beside the frame and
//! become the received tensors' storage with no further copy. Those that leave from a device, or
//! arrive on one, are in parcels.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use bytes::BufMut;
use smallvec::SmallVec;

use super::message::{Contents, Message, Tables};
use super::parcel::{Bound, Parcel};
use super::{Malformed, Reference, spans, take};
use crate::device::{DeviceMap, Extent, Storage};
use crate::error::CallErrorKind;
use crate::id::{Seat, ValueKey};
use crate::memory::{Buffer, OutOfMemory};
use crate::tensor::{DType, Handle, Tensor, TensorError, View};

/// Storages from this size up are attachments.
const ATTACHED: usize = 16 << 10;
/// The most attachments of one frame. Further storages lie in the body, whatever their size.
pub(crate) const MAX_ATTACHMENTS: usize = 4096;
/// The most tensors of one message, and the most references. However empty, each takes memory at the receiver.
pub(super) const MAX_ENTRIES: usize = 1 << 22;

/// Host bytes that travel beside a frame.
#[derive(Clone, Debug)]
pub(crate) struct Attachment {
    pub(crate) storage: Storage,
    range: Range<usize>,
    /// Whether the storage may be kept, and dropped anywhere, though it is foreign.
    pub(super) lent: bool,
}

impl Attachment {
    #[inline]
    pub(crate) fn new(storage: Storage, range: Range<usize>) -> Self {
        let lent = false;
        Self {
            storage,
            range,
            lent,
        }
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

    /// Whether the bytes must be copied before the call returns.
    pub(crate) fn is_foreign(&self) -> bool {
        !self.lent && self.storage.is_foreign()
    }

    /// Replaces the bytes by a private copy of them.
    pub(crate) fn snapshot(&mut self) -> Result<(), OutOfMemory> {
        *self = Self::whole(Buffer::copy_of(self.bytes())?);
        Ok(())
    }
}

/// How one tensor is described in a body. Its shape and strides follow, and then its storage's bytes
/// unless they are elsewhere.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Descriptor {
    /// The index of the first tensor with the same storage, which brings it along.
    first: u32,
    dtype: u8,
    ndim: u8,
    /// [`INLINE`], [`BESIDE`], or [`FIRST_PARCEL`] plus the index of a parcel that it is the next of.
    carrier: u16,
    offset: u64,
    /// How many bytes of storage follow.
    len: u64,
}

/// The storage's bytes follow its descriptor.
const INLINE: u16 = 0;
/// The storage is the frame's next attachment.
const BESIDE: u16 = 1;
const FIRST_PARCEL: u16 = 2;

/// What a body starts with.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Counts {
    payload: u64,
    tensors: u32,
    references: u32,
}

/// A reference's owner and key. They follow the payload.
type Address = [u64; 2];

/// What is sent for one tensor.
#[derive(Clone, Default)]
struct Place {
    first: u32,
    carrier: u16,
    offset: usize,
    /// Which bytes of its storage it brings along. Only the first tensor of a storage brings any.
    bytes: Range<usize>,
}

/// A message whose bytes have been chosen, so that its size is known.
pub(super) struct Body<'a> {
    payload: &'a [u8],
    tables: &'a mut Tables,
    /// The place of a lone tensor, which is the common case.
    only: Place,
    /// The places of several.
    places: Vec<Place>,
    /// The size of the body itself.
    pub(super) len: usize,
    /// The size of its attachments and parcels.
    pub(super) attached: usize,
}

impl<'a> Body<'a> {
    #[inline]
    pub(super) fn new(message: &'a mut Contents) -> Self {
        let (payload, tables) = (&message.payload[..], message.tables.get_mut());
        let len =
            size_of::<Counts>() + payload.len() + size_of::<Address>() * tables.references.len();
        Self {
            payload,
            tables,
            only: Place::default(),
            places: Vec::new(),
            len,
            attached: 0,
        }
    }

    #[inline(always)]
    pub(super) fn plan(
        &mut self,
        map: &DeviceMap,
        bound: Bound,
        parcels: &mut Vec<Parcel>,
    ) -> Result<(), CallErrorKind> {
        at_most(self.tables.references.len(), "references")?;
        let places = match &mut self.tables.tensors[..] {
            [] => return Ok(()),
            [tensor] => {
                self.only = alone(tensor, 0).map_err(unsendable)?;
                std::slice::from_mut(&mut self.only)
            }
            tensors => {
                at_most(tensors.len(), "tensors")?;
                self.places = together(tensors).map_err(unsendable)?;
                &mut self.places
            }
        };
        // One is kept for the body itself.
        let mut attachments_left = MAX_ATTACHMENTS - 1;
        for (index, (tensor, place)) in (0..).zip(self.tables.tensors.iter().zip(places)) {
            let (storage, len) = (tensor.storage(), place.bytes.len());
            if (!map.is_empty() || storage.as_bytes().is_none()) && place.first == index {
                let (storage, range) = (storage.clone(), place.bytes.clone());
                let parcel = Parcel::sort(Extent { storage, range }, map, bound, parcels)?;
                place.carrier = parcel.map_or(INLINE, |index| FIRST_PARCEL + index);
            }
            if place.carrier == INLINE && len >= ATTACHED && attachments_left > 0 {
                (place.carrier, attachments_left) = (BESIDE, attachments_left - 1);
            }
            self.len += size_of::<Descriptor>() + size_of_val(tensor.view.layout.dims());
            match place.carrier {
                INLINE => self.len += len,
                _ => self.attached += len,
            }
        }
        Ok(())
    }

    /// Writes exactly `self.len` bytes, and adds the attachments.
    #[inline]
    pub(super) fn write(&self, out: &mut impl BufMut, attachments: &mut Vec<Attachment>) {
        let (
            payload,
            Tables {
                tensors,
                references,
            },
        ) = (self.payload, &*self.tables);
        out.put_slice(bytemuck::bytes_of(&Counts {
            payload: payload.len() as u64,
            tensors: tensors.len() as u32,
            references: references.len() as u32,
        }));
        out.put_slice(payload);
        for Reference { owner, key, .. } in references {
            out.put_slice(bytemuck::bytes_of::<Address>(&[owner.0.into(), key.0]));
        }
        let places = if self.places.is_empty() {
            std::slice::from_ref(&self.only)
        } else {
            &self.places
        };
        for (tensor, place) in tensors.iter().zip(places) {
            let View {
                storage,
                dtype,
                layout,
            } = &*tensor.view;
            let bytes = match place.carrier {
                INLINE => &storage.as_bytes().unwrap_or_default()[place.bytes.clone()],
                BESIDE => {
                    attachments.push(Attachment::new(storage.clone(), place.bytes.clone()));
                    &[]
                }
                _ => &[],
            };
            out.put_slice(bytemuck::bytes_of(&Descriptor {
                first: place.first,
                dtype: *dtype as u8,
                ndim: layout.shape().len() as u8,
                carrier: place.carrier,
                offset: place.offset as u64,
                len: bytes.len() as u64,
            }));
            out.put_slice(bytemuck::cast_slice(layout.dims()));
            out.put_slice(bytes);
        }
    }
}

#[inline(always)]
fn at_most(count: usize, what: &str) -> Result<(), CallErrorKind> {
    match count <= MAX_ENTRIES {
        true => Ok(()),
        false => Err(too_many(count, what)),
    }
}

#[cold]
fn too_many(count: usize, what: &str) -> CallErrorKind {
    CallErrorKind::Encode(format!(
        "the message has {count} {what}; the limit is {MAX_ENTRIES}"
    ))
}

/// The place of a tensor that shares its storage with no other in the message.
#[inline(always)]
fn alone(tensor: &mut Tensor, first: u32) -> Result<Place, TensorError> {
    let (bytes, offset) = match tensor.is_contiguous() {
        true => (tensor.view.byte_span(), 0),
        false => (
            spans::select(&mut [tensor.view.make_mut()])?,
            tensor.offset(),
        ),
    };
    Ok(Place {
        first,
        carrier: INLINE,
        offset,
        bytes,
    })
}

fn together(tensors: &mut [Tensor]) -> Result<Vec<Place>, TensorError> {
    let mut places = vec![Place::default(); tensors.len()];
    let mut sorted: SmallVec<_, 8> = (0u32..).zip(tensors).collect();
    sorted.sort_unstable_by_key(|(index, tensor)| (tensor.storage().identity(), *index));
    for group in sorted.chunk_by_mut(|a, b| a.1.shares_storage(b.1)) {
        let first = group[0].0;
        if let [(_, tensor)] = group {
            places[first as usize] = alone(tensor, first)?;
            continue;
        }
        let mut views: SmallVec<_, 4> = group
            .iter_mut()
            .map(|(_, tensor)| tensor.view.make_mut())
            .collect();
        places[first as usize].bytes = spans::select(&mut views)?;
        drop(views);
        for (index, tensor) in group {
            let place = &mut places[*index as usize];
            (place.first, place.offset) = (first, tensor.offset());
        }
    }
    Ok(places)
}

#[cold]
fn unsendable(error: TensorError) -> CallErrorKind {
    match error {
        TensorError::OutOfMemory(_) => CallErrorKind::OutOfMemory(error.to_string()),
        TensorError::Device(error) => error.into(),
        _ => CallErrorKind::Encode(error.to_string()),
    }
}

/// Reads a body. The outer error costs the link; the inner one only the call.
#[inline]
pub(super) fn read(
    mut body: &[u8],
    attachments: Vec<Storage>,
    parcels: &mut [std::vec::IntoIter<Storage>],
) -> Result<Result<Message, OutOfMemory>, Malformed> {
    let counts: Counts = bytemuck::pod_read_unaligned(take(&mut body, size_of::<Counts>())?);
    if counts.tensors.max(counts.references) as usize > MAX_ENTRIES {
        return Err(Malformed("it has too many tensors or references"));
    }
    let mut message = Message::default();
    let Contents { payload, tables } = &mut *message.0;
    let Tables {
        tensors,
        references,
    } = tables.get_mut();
    let encoded = take(&mut body, counts.payload as usize)?;
    if payload.try_reserve(encoded.len()).is_err() {
        return Ok(Err(OutOfMemory(encoded.len())));
    }
    payload.extend_from_slice(encoded);
    for _ in 0..counts.references {
        let [owner, key]: Address =
            bytemuck::pod_read_unaligned(take(&mut body, size_of::<Address>())?);
        let (owner, key) = (Seat(owner.try_into().unwrap_or(u32::MAX)), ValueKey(key));
        references.push(Reference {
            group: 0,
            owner,
            key,
            pin: None,
        });
    }
    // The tables grow with what is really there, and never by the count alone.
    let mut attachments = attachments.into_iter();
    for index in 0..counts.tensors {
        let descriptor: Descriptor =
            bytemuck::pod_read_unaligned(take(&mut body, size_of::<Descriptor>())?);
        let dims = take(&mut body, 16 * usize::from(descriptor.ndim))?;
        let bytes = take(&mut body, descriptor.len as usize)?;
        let dtype = DType::ALL.get(usize::from(descriptor.dtype));
        let dtype = *dtype.ok_or(Malformed("a dtype is unknown"))?;
        let over = |storage: Option<Storage>| {
            Ok::<_, Malformed>(Handle::over(
                storage.ok_or(Malformed("a tensor has no storage"))?,
                dtype,
            ))
        };
        let handle = match descriptor {
            Descriptor { first, .. } if first != index => over(
                tensors
                    .get(first as usize)
                    .map(|first| first.storage().clone()),
            )?,
            Descriptor {
                carrier: INLINE, ..
            } => match Handle::copy_of(bytes, dtype) {
                Ok(handle) => handle,
                Err(error) => return Ok(Err(error)),
            },
            Descriptor {
                carrier: BESIDE, ..
            } => over(attachments.next())?,
            Descriptor { carrier, .. } => {
                let parcel = parcels.get_mut(usize::from(carrier - FIRST_PARCEL));
                over(parcel.and_then(Iterator::next))?
            }
        };
        let tensor = Tensor::from_wire(handle, dims, descriptor.offset as usize);
        tensors.push(tensor.ok_or(Malformed("a tensor does not fit its storage"))?);
    }
    if !body.is_empty() || attachments.len() > 0 || parcels.iter().any(|rest| rest.len() > 0) {
        return Err(Malformed("it has bytes left over"));
    }
    Ok(Ok(message))
}
