//! The frame: a fixed header, a function's name and metadata if it is a request, and a body.

use std::mem::offset_of;
use std::thread::LocalKey;

use super::body::{self, Attachment, Body};
use super::recycled::{Recycle, Recycled};
use super::{Header, Kind, Malformed, Message, Metadata, Parcel, Pin, Reference, take};
use crate::device::{DeviceError, DeviceMap, Storage};
use crate::error::CallErrorKind;
use crate::id::ValueKey;
use crate::memory::{Buffer, OutOfMemory, Spares};

/// A longer body travels as the frame's last attachment.
const MAX_INLINE_BODY: usize = 32 << 10;
const MAX_NAME: usize = 1 << 10;
pub(crate) const MAX_LABEL: usize = u8::MAX as usize;
const MAX_METADATA: usize = 16 << 10;
/// No frame is longer, attachments aside.
pub(crate) const MAX_FRAME: usize =
    HEADER + 2 * size_of::<ValueKey>() + MAX_NAME + 1 + MAX_LABEL + MAX_METADATA + MAX_INLINE_BODY;
const HEADER: usize = size_of::<Header>();

/// What holds for all messages in one direction of a call.
#[derive(Clone, Copy)]
pub(crate) struct Terms<'a> {
    /// The largest message, in bytes.
    pub(crate) limit: usize,
    pub(crate) map: &'a DeviceMap,
    /// The group whose references may be sent.
    pub(crate) group: u64,
}

/// What a request has between its header and its body. Other frames have none of it.
#[derive(Default)]
pub(crate) struct Heading<'a> {
    pub(crate) target: Option<ValueKey>,
    pub(crate) makes: Option<ValueKey>,
    pub(crate) name: &'a [u8],
    /// What a binding's user has called, where the name does not say.
    pub(crate) label: Option<&'a str>,
    pub(crate) metadata: Metadata,
}

/// A frame on its way out.
pub(crate) type Frame = Recycled<Parts>;

#[derive(Debug, Default)]
pub(crate) struct Parts {
    pub(crate) bytes: Vec<u8>,
    pub(crate) attachments: Vec<Attachment>,
    /// These two are taken out before a link sees the frame.
    pub(crate) parcels: Vec<Parcel>,
    pub(crate) references: Vec<Reference>,
    /// Keeps the call's target alive until the link has the frame, ahead of any news of its release.
    pub(crate) target: Option<Pin>,
}

thread_local! {
    static SPARES: Spares<Box<Parts>> = const { Spares::at_most(2) };
}

impl Recycle for Parts {
    const SPARES: &LocalKey<Spares<Box<Self>>> = &SPARES;

    #[inline]
    fn clear(&mut self) -> bool {
        self.bytes.clear();
        self.attachments.clear();
        self.parcels.clear();
        self.references.clear();
        self.target = None;
        self.attachments.capacity() <= 16
    }
}

impl Frame {
    /// A frame with no body.
    pub(crate) fn signal(kind: Kind, call: u64) -> Self {
        let mut frame = Self::default();
        frame
            .bytes
            .extend_from_slice(bytemuck::bytes_of(&Header::new(kind, call)));
        frame
    }

    /// A frame of the protocol's own, which no limit of the user's applies to.
    pub(crate) fn control(kind: Kind, call: u64, value: &impl serde::Serialize) -> Self {
        Self::try_control(Header::new(kind, call), value)
            .unwrap_or_else(|error| Self::control(Kind::Failure, call, &error.ran(true)))
    }

    /// As [`Self::control`]. Any tensors in `value` are the protocol's too, and are never copied for safety.
    pub(crate) fn try_control(
        header: Header,
        value: &impl serde::Serialize,
    ) -> Result<Self, CallErrorKind> {
        let message = Message::encode(value).expect("the protocol's values can be encoded");
        let (limit, map) = (usize::MAX, &DeviceMap::default());
        let terms = Terms {
            limit,
            map,
            group: 0,
        };
        let mut frame = Self::pack(header, &Heading::default(), message, terms)?;
        frame.lend();
        Ok(frame)
    }

    /// Lets the link keep the attachments as they are, foreign or not.
    pub(crate) fn lend(&mut self) {
        (self.attachments.iter_mut()).for_each(|attachment| attachment.lent = true);
    }

    /// A note of the plug-in for one kind of device.
    pub(crate) fn note(kind: &str, note: &[u8]) -> Self {
        let mut header = Header::new(Kind::Note, 0);
        header.name_len = kind.len() as u16;
        let mut frame = Self::default();
        for part in [bytemuck::bytes_of(&header), kind.as_bytes(), note] {
            frame.bytes.extend_from_slice(part);
        }
        frame
    }

    /// A frame for a message. Its tensors on devices are taken as the current streams will leave them.
    #[inline]
    pub(crate) fn pack(
        mut header: Header,
        heading: &Heading<'_>,
        mut message: Message,
        Terms { limit, map, group }: Terms<'_>,
    ) -> Result<Self, CallErrorKind> {
        let (name, metadata) = (heading.name, heading.metadata.to_bytes());
        header.name_len = short_length("the function's name", name.len(), MAX_NAME)?;
        header.metadata_len = short_length("the metadata", metadata.len(), MAX_METADATA)?;
        let mut frame = Self::default();
        let Parts {
            bytes,
            attachments,
            parcels,
            references,
            ..
        } = &mut *frame;
        let carried = &message.0.tables.get_mut().references;
        if carried.iter().any(|reference| reference.group != group) {
            let cause = "a reference belongs to another group, or to an earlier run of this one";
            return Err(CallErrorKind::Encode(cause.to_owned()));
        }
        header.set(Header::REFERENCES, !carried.is_empty());
        header.set(Header::TARGET, heading.target.is_some());
        header.set(Header::MAKES, heading.makes.is_some());
        header.set(Header::LABEL, heading.label.is_some());
        let mut body = Body::new(&mut message.0);
        body.plan(map, header.bound(), parcels)?;
        let size = body.len + body.attached;
        if size > limit {
            return Err(CallErrorKind::TooLarge { size, limit });
        }
        let inline = if body.len <= MAX_INLINE_BODY {
            body.len
        } else {
            0
        };
        header.set(Header::PARCELS, !parcels.is_empty());
        parcels.iter_mut().try_for_each(Parcel::capture)?;
        bytes.reserve_exact(
            HEADER + 2 * size_of::<ValueKey>() + name.len() + metadata.len() + inline,
        );
        bytes.extend_from_slice(bytemuck::bytes_of(&header));
        if let Some(key) = heading.target {
            bytes.extend_from_slice(&key.0.to_le_bytes());
        }
        if let Some(key) = heading.makes {
            bytes.extend_from_slice(&key.0.to_le_bytes());
        }
        bytes.extend_from_slice(name);
        if let Some(label) = heading.label {
            bytes.push(short_length("the label", label.len(), MAX_LABEL)? as u8);
            bytes.extend_from_slice(label.as_bytes());
        }
        bytes.extend_from_slice(&metadata);
        if inline > 0 {
            body.write(bytes, attachments);
        } else {
            let mut beside = Buffer::scratch(body.len)?;
            body.write(&mut beside.as_mut_slice(), attachments);
            attachments.push(Attachment::whole(beside));
        }
        if header.has(Header::REFERENCES) {
            drop(body);
            std::mem::swap(references, &mut message.0.tables.get_mut().references);
        }
        Ok(frame)
    }

    /// Sets what is known only when a request leaves.
    #[inline]
    pub(crate) fn stamp(&mut self, call: u64, remaining: u64) {
        let mut set =
            |at: usize, value: u64| self.bytes[at..][..8].copy_from_slice(&value.to_le_bytes());
        set(offset_of!(Header, call), call);
        set(offset_of!(Header, remaining), remaining);
    }

    pub(crate) fn header(&self) -> Header {
        bytemuck::checked::pod_read_unaligned(&self.bytes[..HEADER])
    }

    /// Whether the frame is all that there is of its message.
    #[inline]
    pub(crate) fn is_alone(&self) -> bool {
        self.attachments.is_empty() && !self.has_cargo()
    }

    /// Whether it has parcels or references.
    #[inline]
    pub(crate) fn has_cargo(&self) -> bool {
        self.bytes[offset_of!(Header, flags)] & Header::CARGO != 0
    }

    /// The bytes that travel beside the frame.
    #[inline]
    pub(crate) fn attached(&self) -> usize {
        let attachments = self.attachments.iter().map(Attachment::len);
        attachments
            .chain(self.parcels.iter().map(Parcel::len))
            .sum()
    }

    /// Copies the foreign attachments, for a frame that is kept beyond its call.
    pub(crate) fn snapshot_foreign(&mut self) -> Result<(), OutOfMemory> {
        self.attachments
            .iter_mut()
            .filter(|bytes| bytes.is_foreign())
            .try_for_each(Attachment::snapshot)
    }
}

#[inline]
fn short_length(what: &str, len: usize, limit: usize) -> Result<u16, CallErrorKind> {
    match len <= limit {
        true => Ok(len as u16),
        false => Err(CallErrorKind::Encode(format!(
            "{what} has {len} bytes; the limit is {limit}"
        ))),
    }
}

impl From<OutOfMemory> for CallErrorKind {
    fn from(error: OutOfMemory) -> Self {
        Self::OutOfMemory(error.to_string())
    }
}

impl From<DeviceError> for CallErrorKind {
    fn from(error: DeviceError) -> Self {
        match error {
            DeviceError::OutOfMemory { .. } => Self::OutOfMemory(error.to_string()),
            _ => Self::Device(error.to_string()),
        }
    }
}

/// A frame that has come in, checked up to its body.
pub(crate) struct Parsed<'a> {
    pub(crate) header: Header,
    pub(crate) heading: Heading<'a>,
    pub(crate) body: &'a [u8],
}

impl<'a> Parsed<'a> {
    #[inline(always)]
    pub(crate) fn new(mut bytes: &'a [u8]) -> Result<Self, Malformed> {
        let header: Header = bytemuck::checked::try_pod_read_unaligned(take(&mut bytes, HEADER)?)
            .map_err(|_| Malformed("its header is of no known kind"))?;
        let mut key = |flag| match header.has(flag) {
            true => {
                take(&mut bytes, 8).map(|key| Some(ValueKey(bytemuck::pod_read_unaligned(key))))
            }
            false => Ok(None),
        };
        let (target, makes) = (key(Header::TARGET)?, key(Header::MAKES)?);
        let name = take(&mut bytes, header.name_len.into())?;
        let mut label = None;
        if header.has(Header::LABEL) {
            let len = take(&mut bytes, 1)?[0];
            let text = str::from_utf8(take(&mut bytes, len.into())?);
            label = Some(text.map_err(|_| Malformed("its label is not text"))?);
        }
        let metadata = Metadata::from_bytes(take(&mut bytes, header.metadata_len.into())?)?;
        Ok(Self {
            header,
            heading: Heading {
                target,
                makes,
                name,
                label,
                metadata,
            },
            body: bytes,
        })
    }
}

impl Message {
    /// Reads a frame's body. The outer error costs the link; the inner one only the call.
    #[inline]
    pub(crate) fn unpack(
        body: &[u8],
        mut attachments: Vec<Storage>,
        parcels: &mut [std::vec::IntoIter<Storage>],
    ) -> Result<Result<Self, OutOfMemory>, Malformed> {
        if !body.is_empty() {
            return body::read(body, attachments, parcels);
        }
        let beside = attachments.pop().ok_or(Malformed("it has no body"))?;
        body::read(beside.as_bytes().unwrap_or_default(), attachments, parcels)
    }
}
