//! The bare machine: one copy into warm memory, within the calling process.

use std::convert::Infallible;

use anyhow::Result;
use bytes::Bytes;
use parking_lot::Mutex;

use super::Contender;
use crate::payload::Buffer;
use crate::protocol::Seat;
use crate::worker::Parent;

/// Keeps the memory that it copies into.
#[derive(Default)]
pub(crate) struct Memcpy(Mutex<Bytes>);

impl Memcpy {
    /// Has `write` fill the warm memory, and lends that out as a reply.
    pub(super) fn reply(&self, size: usize, write: impl FnOnce(&mut [u8])) -> Bytes {
        let mut warm = self.0.lock();
        if warm.len() != size {
            *warm = Bytes::zeroed(size);
        }
        warm.edit(write);
        warm.clone()
    }
}

impl Contender for Memcpy {
    type Buffer = Bytes;
    type Error = Infallible;

    async fn join(_: &Seat, parent: &mut Parent) -> Result<Self> {
        parent.exchange_ports(0).await?;
        Ok(Self::default())
    }

    async fn echo(&self, _: usize, input: Bytes) -> Result<Bytes, Infallible> {
        Ok(self.reply(input.len(), |reply| reply.copy_from_slice(&input)))
    }
}
