//! The two directions of a link's socket, each of which encrypts if the connection does.

use std::io::{self, IoSlice};

use rpc_store::cipher::{Opener, Sealer};

use crate::link::LinkError;
use crate::link::socket::Socket;

#[derive(Default)]
pub(super) struct Outlet(pub(super) Option<Box<Sealer>>);

impl Outlet {
    /// How many bytes have been taken, and wait for the socket to have room.
    #[inline]
    pub(super) fn held(&self) -> usize {
        self.0.as_ref().map_or(0, |sealer| sealer.unsent().len())
    }

    /// Writes what is held, as far as there is room. True if none is left.
    #[inline]
    pub(super) fn flush(&mut self, socket: &Socket) -> io::Result<bool> {
        while let Some(sealer) = &mut self.0
            && !sealer.unsent().is_empty()
        {
            match socket.send(&[IoSlice::new(sealer.unsent())])? {
                0 => return Ok(false),
                len => sealer.sent(len),
            }
        }
        Ok(true)
    }

    /// How many bytes it took: none if it has no room. They may be held until the next flush.
    #[inline]
    pub(super) fn send(&mut self, socket: &Socket, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        match &mut self.0 {
            None => socket.send(parts),
            Some(sealer) => Ok(sealer.seal(parts)),
        }
    }

    pub(super) fn discard(&mut self) {
        if let Some(sealer) = &mut self.0 {
            sealer.sent(sealer.unsent().len());
        }
    }
}

pub(super) struct Inlet(pub(super) Option<Box<Opener>>);

impl Inlet {
    /// Whether [`Self::receive`] has something that the socket no longer shows.
    #[inline]
    pub(super) fn holds_more(&mut self) -> bool {
        let holds = |opener: &mut Box<Opener>| !matches!(opener.plain(), Ok([]));
        self.0.as_mut().is_some_and(holds)
    }

    /// Fills `first` and then `second`, and says how much that was. `None` if nothing had come in, and
    /// zero if only a part of a sealed record had.
    #[inline]
    pub(super) fn receive(
        &mut self,
        socket: &Socket,
        first: &mut [u8],
        second: &mut [u8],
    ) -> Result<Option<usize>, LinkError> {
        let Some(opener) = &mut self.0 else {
            return Ok(Some(socket.receive(first, second)?).filter(|&len| len > 0));
        };
        if opener.plain()?.is_empty() {
            match socket.receive(&mut [], opener.room())? {
                0 => return Ok(None),
                len => opener.received(len),
            }
        }
        let place = if first.is_empty() { second } else { first };
        let plain = opener.plain()?;
        let len = plain.len().min(place.len());
        place[..len].copy_from_slice(&plain[..len]);
        opener.consume(len);
        Ok(Some(len))
    }
}
