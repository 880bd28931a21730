//! The frame: a fixed header, a function's name and metadata if it is a request, and a body.

use std::mem::offset_of;
use std::thread::LocalKey;

use bytemuck::{CheckedBitPattern, NoUninit};

use super::body::{self, Attachment, Body};
use super::recycled::{Recycle, Recycled, Spares};
use super::{Bound, Malformed, Message, Metadata, Parcel, take};
use crate::device::{DeviceError, DeviceMap, Storage};
use crate::error::CallErrorKind;
use crate::memory::{Buffer, OutOfMemory};

/// A longer body travels as the frame's last attachment.
const MAX_INLINE_BODY: usize = 32 << 10;
const MAX_NAME: usize = 1 << 10;
const MAX_METADATA: usize = 16 << 10;
/// No frame is longer, attachments aside.
pub(crate) const MAX_FRAME: usize = HEADER + MAX_NAME + MAX_METADATA + MAX_INLINE_BODY;
const HEADER: usize = size_of::<Header>();

#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(u8)]
pub(crate) enum Kind {
    /// The body is the arguments.
    Request,
    /// The body is the result.
    Reply,
    /// The body is why there is no result. Every request gets exactly one `Reply` or `Failure`.
    Failure,
    /// The caller no longer waits.
    Cancel,
    /// The caller gives up the result, and lets the call run to its end.
    Detach,
    /// A sign of life.
    Heartbeat,
    /// A sign of life that asks for one in return.
    Ping,
    /// The body is a step of graceful shutdown.
    Census,
    /// The sender is leaving; the body says whether its group is done.
    Goodbye,
    /// The body describes one parcel of an earlier frame, and may claim it.
    Parcel,
    /// The body is a piece of a parcel that travels through the host.
    Piece,
    /// A piece has been dealt with. In place of a call, the header has its size.
    Taken,
    /// An earlier frame's parcels will not all come. The body is why.
    Lost,
    /// For the plug-in that has the frame's name as its kind. The body is its bytes, as they are.
    Note,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub(crate) struct Header {
    pub(crate) kind: Kind,
    flags: u8,
    /// How many calls this one is nested in.
    pub(crate) depth: u16,
    name_len: u16,
    metadata_len: u16,
    /// The caller's number for the call.
    pub(crate) call: u64,
    /// Nanoseconds until the deadline, so that no two clocks need agree. All ones means never.
    pub(crate) remaining: u64,
}

impl Header {
    /// The call is to run on even if its link ends.
    pub(crate) const DETACHED: u8 = 1;
    /// The message has parcels, which follow in frames of their own.
    pub(crate) const PARCELS: u8 = 2;

    /// Which way its message goes, if it is a call's.
    #[inline]
    pub(crate) fn bound(&self) -> Bound {
        match self.kind {
            Kind::Request => Bound::Out,
            _ => Bound::Back,
        }
    }

    #[inline]
    pub(crate) fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    #[inline]
    pub(crate) fn set(&mut self, flag: u8, on: bool) {
        self.flags |= if on { flag } else { 0 };
    }

    #[inline]
    pub(crate) fn new(kind: Kind, call: u64) -> Self {
        Self {
            kind,
            flags: 0,
            depth: 0,
            name_len: 0,
            metadata_len: 0,
            call,
            remaining: 0,
        }
    }
}

/// What holds for all messages in one direction of a call.
#[derive(Clone, Copy)]
pub(crate) struct Terms<'a> {
    /// The largest message, in bytes.
    pub(crate) limit: usize,
    pub(crate) map: &'a DeviceMap,
}

/// A frame on its way out.
pub(crate) type Frame = Recycled<Parts>;

#[derive(Debug, Default)]
pub(crate) struct Parts {
    pub(crate) bytes: Vec<u8>,
    pub(crate) attachments: Vec<Attachment>,
    /// They are taken out before a link sees the frame.
    pub(crate) parcels: Vec<Parcel>,
}

thread_local! {
    static SPARES: Spares<Parts> = const { Spares::new(Vec::new()) };
}

impl Recycle for Parts {
    const SPARES: &LocalKey<Spares<Self>> = &SPARES;
    const MOST: usize = 2;

    #[inline]
    fn clear(&mut self) -> bool {
        self.bytes.clear();
        self.attachments.clear();
        self.parcels.clear();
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
        let terms = Terms { limit, map };
        let mut frame = Self::pack(header, "", &Metadata::default(), message, terms)?;
        (frame.attachments.iter_mut()).for_each(|attachment| attachment.lent = true);
        Ok(frame)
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
        name: &str,
        metadata: &Metadata,
        mut message: Message,
        Terms { limit, map }: Terms<'_>,
    ) -> Result<Self, CallErrorKind> {
        let metadata = metadata.to_bytes();
        header.name_len = short_length("the function's name", name.len(), MAX_NAME)?;
        header.metadata_len = short_length("the metadata", metadata.len(), MAX_METADATA)?;
        let mut frame = Self::default();
        let Parts {
            bytes,
            attachments,
            parcels,
        } = &mut *frame;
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
        bytes.reserve_exact(HEADER + name.len() + metadata.len() + inline);
        bytes.extend_from_slice(bytemuck::bytes_of(&header));
        bytes.extend_from_slice(name.as_bytes());
        bytes.extend_from_slice(&metadata);
        if inline > 0 {
            body.write(bytes, attachments);
        } else {
            let mut beside = Buffer::scratch(body.len)?;
            body.write(&mut beside.as_mut_slice(), attachments);
            attachments.push(Attachment::whole(beside));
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
        self.attachments.is_empty() && self.parcels.is_empty()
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
    pub(crate) name: &'a [u8],
    pub(crate) metadata: Metadata,
    pub(crate) body: &'a [u8],
}

impl<'a> Parsed<'a> {
    #[inline(always)]
    pub(crate) fn new(mut bytes: &'a [u8]) -> Result<Self, Malformed> {
        let header: Header = bytemuck::checked::try_pod_read_unaligned(take(&mut bytes, HEADER)?)
            .map_err(|_| Malformed("its header is of no known kind"))?;
        let name = take(&mut bytes, header.name_len.into())?;
        let metadata = Metadata::from_bytes(take(&mut bytes, header.metadata_len.into())?)?;
        Ok(Self {
            header,
            name,
            metadata,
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
