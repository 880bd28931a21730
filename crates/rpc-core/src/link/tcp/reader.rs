//! The receiving side of a TCP link: it cuts the stream into records and their attachments.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use super::MAX_FOLLOWING;
use super::cipher::Inlet;
use super::writer::TcpLink;
use crate::device::Storage;
use crate::link::record::{Kind, MAX_RECORD, Record};
use crate::link::{Attachments, Bell, LinkError, Reader, Sink};
use crate::memory::Buffer;
use crate::wire::Malformed;

/// The most that one look reads into the buffer. It bounds a batch of frames, and the part of an
/// attachment that is copied twice.
const READ: usize = 32 << 10;

pub(super) struct TcpReader {
    link: Arc<TcpLink>,
    inlet: Inlet,
    /// Its first `filled` bytes have been read and not yet used.
    buffer: Box<[u8]>,
    filled: usize,
    following: Option<Following>,
    tied: bool,
}

/// A frame whose attachments are next on the connection.
struct Following {
    frame: Vec<u8>,
    buffers: Vec<Buffer>,
    /// Which buffer is being filled, and how far it is.
    index: usize,
    filled: usize,
}

impl Following {
    /// Where the next bytes belong. Empty once all attachments are complete.
    fn room(&mut self) -> &mut [u8] {
        while self
            .buffers
            .get(self.index)
            .is_some_and(|buffer| buffer.len() == self.filled)
        {
            (self.index, self.filled) = (self.index + 1, 0);
        }
        let buffer = self.buffers.get_mut(self.index);
        buffer.map_or(&mut [], |buffer| &mut buffer.as_mut_slice()[self.filled..])
    }

    /// Uses up `bytes` as far as they are this frame's. Yields the verdict once it has come.
    fn absorb(&mut self, bytes: &mut &[u8]) -> Option<bool> {
        while !bytes.is_empty() {
            let room = self.room();
            if room.is_empty() {
                return bytes.split_off_first().map(|&counts| counts == 1);
            }
            let len = room.len().min(bytes.len());
            room[..len].copy_from_slice(bytes.split_off(..len)?);
            self.filled += len;
        }
        None
    }
}

impl TcpReader {
    pub(super) fn new(link: Arc<TcpLink>, inlet: Inlet) -> Self {
        let buffer = vec![0; 4 + MAX_RECORD + READ].into();
        Self {
            link,
            inlet,
            buffer,
            filled: 0,
            following: None,
            tied: false,
        }
    }

    /// Delivers all that is complete in the buffer, and keeps the rest.
    fn deliver(&mut self, sink: &mut Sink<'_>) -> Result<(), LinkError> {
        let mut rest = &self.buffer[..self.filled];
        loop {
            if let Some(following) = &mut self.following {
                let Some(counts) = following.absorb(&mut rest) else {
                    break;
                };
                let Following { frame, buffers, .. } = self.following.take().expect("just used");
                let here = || Attachments::Here(buffers.into_iter().map(Storage::host).collect());
                sink(
                    &frame,
                    counts.then(here).unwrap_or_else(Attachments::withdrawn),
                )?;
            }
            let Some((&len, after)) = rest.split_first_chunk() else {
                break;
            };
            let len = u32::from_le_bytes(len) as usize;
            if len > MAX_RECORD {
                return Err(Malformed("its record is too long").into());
            }
            let Some((record, after)) = after.split_at_checked(len) else {
                break;
            };
            rest = after;
            let (record, lanes) = (Record::parse(record)?, &self.link.lanes);
            match record.kind() {
                Kind::Frame if record.spans().len() == 0 => {
                    sink(record.frame, Attachments::Here(Vec::new()))?;
                }
                Kind::Frame => {
                    let lengths = record.lengths(MAX_FOLLOWING)?;
                    let buffers = lengths
                        .into_iter()
                        .map(Buffer::scratch)
                        .collect::<Result<_, _>>()?;
                    let frame = record.frame.to_vec();
                    self.following = Some(Following {
                        frame,
                        buffers,
                        index: 0,
                        filled: 0,
                    });
                }
                Kind::Laned => sink(record.frame, lanes.expect(&record)?)?,
                Kind::Withdrawn => lanes.abandon(record.transfer()),
                Kind::Filling | Kind::Filled | Kind::Returned => {
                    return Err(Malformed("it speaks of shared memory").into());
                }
            }
        }
        let used = self.filled - rest.len();
        self.buffer.copy_within(used..self.filled, 0);
        self.filled -= used;
        Ok(())
    }
}

impl Reader for TcpReader {
    fn receive(&mut self, sink: &mut Sink<'_>) -> Result<bool, LinkError> {
        self.link.catch_up();
        loop {
            // While an attachment is incomplete the buffer is empty, so the order is right.
            let place = self.following.as_mut().map_or(&mut [][..], Following::room);
            let (room, buffer) = (place.len(), &mut self.buffer[self.filled..][..READ]);
            let Some(len) = self.inlet.receive(&self.link.socket, place, buffer)? else {
                return Ok(false);
            };
            if let Some(following) = &mut self.following {
                following.filled += len.min(room);
            }
            self.filled += len.saturating_sub(room);
            self.deliver(sink)?;
            // Nothing would ring the bell for what the inlet holds.
            if !self.inlet.holds_more() {
                return Ok(true);
            }
        }
    }

    fn set_asleep(&mut self, bell: &Bell, asleep: bool) -> io::Result<()> {
        // A tied socket would wake the I/O thread for every frame that a poller reads.
        match (std::mem::replace(&mut self.tied, asleep), asleep) {
            (false, true) => bell.tie(self.link.socket.as_fd()),
            (true, false) => bell.untie(self.link.socket.as_fd()),
            _ => Ok(()),
        }
    }
}
