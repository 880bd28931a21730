//! The record: what a ring or a TCP connection carries. It wraps a frame, or steers a transfer.

use bytemuck::{CheckedBitPattern, NoUninit};

use crate::wire::{MAX_ATTACHMENTS, MAX_FRAME, Malformed, take};

pub(super) const MAX_RECORD: usize =
    size_of::<Head>() + MAX_ATTACHMENTS * size_of::<Span>() + MAX_FRAME;

#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(u32)]
#[cfg_attr(
    not(memfd),
    expect(dead_code, reason = "only shared memory has blocks")
)]
pub(super) enum Kind {
    /// A frame whose attachments are ready: in the blocks that the spans name, or next on the socket.
    Frame,
    /// A frame whose attachments, of the spans' lengths, follow on the bulk lanes.
    Laned,
    /// A frame whose attachments are being copied into blocks.
    Filling,
    /// That copy is done, and the spans name the blocks. With none, it has failed for lack of memory.
    Filled,
    /// A transfer's attachments will not come.
    Withdrawn,
    /// The receiver may use the blocks that the spans name again.
    Returned,
}

#[derive(Clone, Copy, Debug, NoUninit, CheckedBitPattern)]
#[repr(C)]
struct Head {
    kind: Kind,
    spans: u32,
    transfer: u64,
}

/// A start in the shared segment, where there is one, and a length.
pub(super) type Span = [[u8; 8]; 2];

pub(super) fn span(start: usize, len: usize) -> Span {
    [start.to_le_bytes(), len.to_le_bytes()]
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Record<'a> {
    head: Head,
    spans: &'a [Span],
    pub(super) frame: &'a [u8],
}

impl<'a> Record<'a> {
    #[inline]
    pub(super) fn new(kind: Kind, transfer: u64, spans: &'a [Span], frame: &'a [u8]) -> Self {
        Self {
            head: Head {
                kind,
                spans: spans.len() as u32,
                transfer,
            },
            spans,
            frame,
        }
    }

    #[inline(always)]
    pub(super) fn parse(mut bytes: &'a [u8]) -> Result<Self, Malformed> {
        let head: Head =
            bytemuck::checked::try_pod_read_unaligned(take(&mut bytes, size_of::<Head>())?)
                .map_err(|_| Malformed("its record is of no known kind"))?;
        if head.spans as usize > MAX_ATTACHMENTS {
            return Err(Malformed("it has too many attachments"));
        }
        let spans =
            bytemuck::cast_slice(take(&mut bytes, head.spans as usize * size_of::<Span>())?);
        Ok(Self {
            head,
            spans,
            frame: bytes,
        })
    }

    /// The record's bytes, in three parts.
    #[inline]
    pub(super) fn parts(&self) -> [&[u8]; 3] {
        [
            bytemuck::bytes_of(&self.head),
            bytemuck::cast_slice(self.spans),
            self.frame,
        ]
    }

    pub(super) fn kind(&self) -> Kind {
        self.head.kind
    }

    pub(super) fn transfer(&self) -> u64 {
        self.head.transfer
    }

    /// Each span's start and length.
    pub(super) fn spans(&self) -> impl ExactSizeIterator<Item = (usize, usize)> + 'a {
        self.spans
            .iter()
            .map(|span| span.map(usize::from_le_bytes).into())
    }

    /// The spans' lengths, if together they are within `limit`.
    pub(super) fn lengths(&self, limit: usize) -> Result<Vec<usize>, Malformed> {
        let lengths: Vec<_> = self.spans().map(|(_, len)| len).collect();
        match lengths
            .iter()
            .fold(0usize, |sum, &len| sum.saturating_add(len))
            <= limit
        {
            true => Ok(lengths),
            false => Err(Malformed("its attachments are over the size limit")),
        }
    }
}
