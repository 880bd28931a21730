//! The fixed header of a frame, and the kinds of frame.

use bytemuck::{CheckedBitPattern, NoUninit};

use super::Bound;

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
    /// The body is a letter about references.
    Letter,
    /// That letter has been read. In place of a call, the header has its number.
    Read,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub(crate) struct Header {
    pub(crate) kind: Kind,
    pub(super) flags: u8,
    /// How many calls this one is nested in.
    pub(crate) depth: u16,
    pub(super) name_len: u16,
    pub(super) metadata_len: u16,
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
    /// The message has references.
    pub(crate) const REFERENCES: u8 = 4;
    /// The key of the value that the call is a method of follows the header.
    pub(super) const TARGET: u8 = 8;
    /// The key of the value that the call makes follows that.
    pub(super) const MAKES: u8 = 16;
    /// A label follows the function's name, after its length as one byte.
    pub(super) const LABEL: u8 = 32;
    /// The message needs more than unpacking.
    pub(crate) const CARGO: u8 = Self::PARCELS | Self::REFERENCES;

    /// Which way its message goes, if it is a call's.
    #[inline]
    pub(crate) fn bound(&self) -> Bound {
        match self.kind {
            Kind::Request => Bound::Out,
            _ => Bound::Back,
        }
    }

    /// Whether it has a call's arguments or its result.
    pub(crate) fn is_message(&self) -> bool {
        matches!(self.kind, Kind::Request | Kind::Reply)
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
