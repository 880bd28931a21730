//! What travels: values as MessagePack, their tensors beside them, and the frames around both.
//!
//! A value becomes a [`Message`], a message is packed into a [`Frame`], and a link carries the frame.
//! docs/architecture.md has the byte layout.

mod aside;
mod body;
mod depth;
mod frame;
mod header;
mod message;
mod metadata;
mod parcel;
mod raw;
mod recycled;
mod reference;
mod sealed;
mod spans;
mod strict;

pub use aside::Given;
pub(crate) use body::{Attachment, MAX_ATTACHMENTS};
pub(crate) use frame::{Frame, Heading, MAX_FRAME, MAX_LABEL, Parsed, Terms};
pub(crate) use header::{Header, Kind};
pub use message::Message;
pub(crate) use metadata::{Lineage, Metadata, TurnMark};
pub(crate) use parcel::{Bound, Parcel};
pub use raw::Raw;
pub(crate) use reference::{Pin, Reference};
pub(crate) use sealed::{Batch, Sealed};

/// Why bytes from a peer were refused. It costs the link that they came on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the peer sent a malformed frame: {0}")]
pub(crate) struct Malformed(pub(crate) &'static str);

/// Splits the next `len` bytes off `bytes`.
#[inline]
pub(crate) fn take<'a>(bytes: &mut &'a [u8], len: usize) -> Result<&'a [u8], Malformed> {
    bytes.split_off(..len).ok_or(Malformed("it is cut short"))
}

// Lengths travel as 64 bits and elements as they lie in memory.
#[cfg(not(all(target_endian = "little", target_pointer_width = "64")))]
compile_error!("tensor-rpc needs a 64-bit little-endian target");

#[cfg(test)]
mod tests;
