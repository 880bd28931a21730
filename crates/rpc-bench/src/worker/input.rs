//! A reused input, changed before each call and compared with each reply.

use anyhow::Result;

use crate::contender::Contender;
use crate::payload::{self, Buffer};

pub(super) struct Input<C: Contender> {
    /// Absent only while a contender that gives its input away has a call in flight.
    buffer: Option<C::Buffer>,
    size: usize,
    stamp: u64,
}

impl<C: Contender> Input<C> {
    /// Inputs of different `lane`s never carry the same stamp, so that crossed replies show.
    pub(super) async fn new(contender: &C, size: usize, lane: usize) -> Result<Self> {
        let mut buffer = contender.allocate(size).await?;
        buffer.edit(payload::fill);
        Ok(Self {
            buffer: Some(buffer),
            size,
            stamp: (lane as u64) << 40,
        })
    }

    /// Makes one call and compares every byte of the reply. It must come before any stamping.
    pub(super) async fn prove_echo(&mut self, contender: &C, callee: usize) -> Result<()> {
        let reply = contender.echo(callee, self.hand_out()).await?;
        payload::check_filled(reply.bytes(), self.size)?;
        self.dispose(reply);
        Ok(())
    }

    /// Changes the input, and returns what to send.
    #[inline]
    pub(super) fn request(&mut self) -> C::Buffer {
        self.stamp += 1;
        if let Some(buffer) = &mut self.buffer {
            buffer.edit(|bytes| payload::stamp(bytes, self.stamp));
        }
        self.hand_out()
    }

    /// Checks the reply to the last request.
    #[inline]
    pub(super) fn accept(&mut self, reply: C::Buffer) -> Result<()> {
        payload::check_stamped(reply.bytes(), self.size, self.stamp)?;
        self.dispose(reply);
        Ok(())
    }

    #[inline]
    fn hand_out(&mut self) -> C::Buffer {
        let buffer = if C::GIVES_INPUT {
            self.buffer.take()
        } else {
            self.buffer.clone()
        };
        buffer.expect("an input has one call in flight at most")
    }

    #[inline]
    fn dispose(&mut self, reply: C::Buffer) {
        if C::GIVES_INPUT {
            self.buffer = Some(reply);
        }
    }
}
