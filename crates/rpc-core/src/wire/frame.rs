//! The frame: a fixed header, a function's name and metadata if it is a request, and a body.

use std::collections::BTreeMap;
use std::mem::offset_of;
use std::sync::Arc;
use std::thread::LocalKey;

use bytemuck::{CheckedBitPattern, NoUninit};

use super::body::{self, Attachment, Body};
use super::recycled::{Recycle, Recycled, Spares};
use super::{Malformed, Message, take};
use crate::device::Storage;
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub(crate) struct Header {
    pub(crate) kind: Kind,
    /// Whether the call is to run on even if its link ends.
    pub(crate) detached: bool,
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
    #[inline]
    pub(crate) fn new(kind: Kind, call: u64) -> Self {
        Self {
            kind,
            detached: false,
            depth: 0,
            name_len: 0,
            metadata_len: 0,
            call,
            remaining: 0,
        }
    }
}

/// Small pairs of strings that travel with a call, and with the calls nested in it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Metadata(Option<Arc<BTreeMap<String, String>>>);

impl Metadata {
    pub(crate) fn get(&self, key: &str) -> Option<&str> {
        self.0.as_ref()?.get(key).map(String::as_str)
    }

    pub(crate) fn insert(&mut self, key: String, value: String) {
        Arc::make_mut(self.0.get_or_insert_default()).insert(key, value);
    }

    /// Adds the pairs of `parent` whose keys this one lacks.
    pub(crate) fn inherit(&mut self, parent: &Self) {
        let own = std::mem::replace(self, parent.clone());
        for (key, value) in own.0.map(Arc::unwrap_or_clone).unwrap_or_default() {
            self.insert(key, value);
        }
    }
}

/// A frame on its way out.
pub(crate) type Frame = Recycled<Parts>;

#[derive(Debug, Default)]
pub(crate) struct Parts {
    pub(crate) bytes: Vec<u8>,
    pub(crate) attachments: Vec<Attachment>,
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
        let message = Message::encode(value).expect("the protocol's values can be encoded");
        Self::pack(
            Header::new(kind, call),
            "",
            &Metadata::default(),
            message,
            usize::MAX,
        )
        .unwrap_or_else(|error| Self::control(Kind::Failure, call, &error.ran(true)))
    }

    /// A frame for a message of at most `limit` bytes.
    #[inline]
    pub(crate) fn pack(
        mut header: Header,
        name: &str,
        metadata: &Metadata,
        mut message: Message,
        limit: usize,
    ) -> Result<Self, CallErrorKind> {
        let metadata = metadata.0.as_ref().map_or_else(Vec::new, |pairs| {
            rmp_serde::to_vec(&**pairs).expect("strings can be encoded")
        });
        header.name_len = short_length("the function's name", name.len(), MAX_NAME)?;
        header.metadata_len = short_length("the metadata", metadata.len(), MAX_METADATA)?;
        let mut body = Body::new(&mut message.0);
        body.plan()?;
        let size = body.len + body.attached;
        if size > limit {
            return Err(CallErrorKind::TooLarge { size, limit });
        }
        let inline = if body.len <= MAX_INLINE_BODY {
            body.len
        } else {
            0
        };
        let mut frame = Self::default();
        let Parts { bytes, attachments } = &mut *frame;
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

    #[inline]
    pub(crate) fn attached(&self) -> usize {
        self.attachments.iter().map(Attachment::len).sum()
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
        let metadata = match take(&mut bytes, header.metadata_len.into())? {
            [] => None,
            pairs => Some(rmp_serde::from_slice(pairs).map_err(|_| Malformed("bad metadata"))?),
        };
        Ok(Self {
            header,
            name,
            metadata: Metadata(metadata),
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
    ) -> Result<Result<Self, OutOfMemory>, Malformed> {
        if !body.is_empty() {
            return body::read(body, attachments);
        }
        let beside = attachments.pop().ok_or(Malformed("it has no body"))?;
        body::read(beside.as_bytes().unwrap_or_default(), attachments)
    }
}
