//! Cutting a stream into sealed records, and opening them again. Neither half touches a socket.
//!
//! A record is its length as two bytes, their complement, and that many bytes of ciphertext and tag.
//! Its number is its nonce, so one that is dropped, repeated or moved fails to open.

use std::{
    fmt,
    io::{self, IoSlice},
    ops::{Range, RangeInclusive},
};

use rustls::quic::{PacketKey, PacketKeySet, Secrets};

const HEAD: usize = 4;
const TAG: usize = 16;
/// The most plaintext in one record. It stays in the first-level cache between its copy and its cipher.
const RECORD: usize = 32 << 10;
/// How many records one system call carries. It starts low and doubles, so that the other end has work early.
const BURST: RangeInclusive<usize> = 2..=8;
const MAX_BUFFER: usize = *BURST.end() * (HEAD + RECORD + TAG);
/// Both ends move to the next key after this many records, far below the cipher's limit of 2²³.
const RECORDS_PER_KEY: u64 = 1 << 16;

/// The keys of one direction, in turn.
struct Schedule {
    secrets: Secrets,
    pick: fn(PacketKeySet) -> Box<dyn PacketKey>,
    key: Box<dyn PacketKey>,
    records: u64,
}

impl Schedule {
    fn new(mut secrets: Secrets, pick: fn(PacketKeySet) -> Box<dyn PacketKey>) -> Self {
        Self {
            key: pick(secrets.next_packet_keys()),
            secrets,
            pick,
            records: 0,
        }
    }

    /// The next record's key and number.
    fn advance(&mut self) -> (&dyn PacketKey, u64) {
        self.records += 1;
        if self.records.is_multiple_of(RECORDS_PER_KEY) {
            self.key = (self.pick)(self.secrets.next_packet_keys());
        }
        (&*self.key, self.records)
    }
}

/// The complement shows a damaged length at once. The reader would otherwise wait for the rest.
fn head(len: u16) -> [u8; HEAD] {
    (u32::from(len) | u32::from(!len) << 16).to_le_bytes()
}

/// The sending half of an encrypted connection.
pub struct Sealer {
    schedule: Schedule,
    buffer: Vec<u8>,
    sent: usize,
    /// How many records the next system call carries.
    burst: usize,
}

impl Sealer {
    pub(super) fn new(secrets: Secrets) -> Self {
        Self {
            schedule: Schedule::new(secrets, |keys| keys.local),
            buffer: Vec::new(),
            sent: 0,
            burst: *BURST.start(),
        }
    }

    /// Seals the start of `parts` and says how much that was: nothing, while any is [`Self::unsent`].
    pub fn seal(&mut self, parts: &[IoSlice<'_>]) -> usize {
        if !self.buffer.is_empty() {
            return 0;
        }
        let all: usize = parts.iter().map(|part| part.len()).sum();
        // A short rest, such as the end of a frame, is not worth a system call of its own.
        let total;
        (total, self.burst) = match all < (self.burst + 1) * RECORD {
            true => (all, *BURST.start()),
            false => (self.burst * RECORD, (2 * self.burst).min(*BURST.end())),
        };
        if total > RECORD {
            // All that it can need, where growing by steps would end at nearly twice that.
            self.buffer.reserve_exact(MAX_BUFFER + HEAD + RECORD + TAG);
        }
        let (mut parts, mut part) = (parts.iter(), &[][..]);
        for offset in (0..total).step_by(RECORD) {
            let len = RECORD.min(total - offset);
            let head = head((len + TAG) as u16);
            self.buffer.reserve(HEAD + len + TAG);
            self.buffer.extend_from_slice(&head);
            let start = self.buffer.len();
            while let missing @ 1.. = start + len - self.buffer.len() {
                if part.is_empty() {
                    part = parts.next().expect("the parts hold `total` bytes");
                }
                let (now, later) = part.split_at(missing.min(part.len()));
                self.buffer.extend_from_slice(now);
                part = later;
            }
            let (key, number) = self.schedule.advance();
            let tag = key.encrypt_in_place(number, &head, &mut self.buffer[start..]);
            let tag = tag.expect("a record is within the cipher's limit");
            self.buffer.extend_from_slice(tag.as_ref());
        }
        total
    }

    /// What has been sealed, and must be written to the connection.
    #[inline]
    pub fn unsent(&self) -> &[u8] {
        &self.buffer[self.sent..]
    }

    /// Notes that the first `len` bytes of that have been written.
    #[inline]
    pub fn sent(&mut self, len: usize) {
        self.sent += len;
        if self.sent == self.buffer.len() {
            self.buffer.clear();
            self.sent = 0;
        }
    }
}

/// The receiving half of an encrypted connection.
pub struct Opener {
    schedule: Schedule,
    buffer: Vec<u8>,
    /// What has been opened and not yet consumed.
    plain: Range<usize>,
    /// What has come in after it.
    sealed: Range<usize>,
    damaged: bool,
}

impl Opener {
    pub(super) fn new(secrets: Secrets) -> Self {
        Self {
            schedule: Schedule::new(secrets, |keys| keys.remote),
            buffer: vec![0; 4096],
            plain: 0..0,
            sealed: 0..0,
            damaged: false,
        }
    }

    /// Where to read the connection into. Ask only when [`Self::plain`] is empty.
    #[inline]
    pub fn room(&mut self) -> &mut [u8] {
        assert!(self.plain.is_empty(), "there is plaintext left");
        // The buffer grows only on a connection that fills it.
        if self.sealed.end == self.buffer.len() {
            let len = MAX_BUFFER.min(4 * self.buffer.len());
            self.buffer.resize(len, 0);
        }
        if self.sealed.start > 0 {
            self.buffer.copy_within(self.sealed.clone(), 0);
            self.sealed = 0..self.sealed.len();
        }
        &mut self.buffer[self.sealed.end..]
    }

    /// Notes that `len` bytes have been read into the [`Self::room`].
    #[inline]
    pub fn received(&mut self, len: usize) {
        self.sealed.end += len;
    }

    /// The next plaintext. It is empty only if more must be read first. An error is final.
    #[inline]
    pub fn plain(&mut self) -> io::Result<&[u8]> {
        if self.plain.is_empty() && !self.sealed.is_empty() {
            self.damaged = self.damaged || self.open_next().is_none();
            if self.damaged {
                let text = "an encrypted record was changed on its way";
                return Err(io::Error::new(io::ErrorKind::InvalidData, text));
            }
        }
        Ok(&self.buffer[self.plain.clone()])
    }

    /// Uses up the first `len` bytes of [`Self::plain`].
    #[inline]
    pub fn consume(&mut self, len: usize) {
        self.plain.start += len;
    }

    /// Opens a record if a whole one is there. `None` if it is damaged.
    fn open_next(&mut self) -> Option<()> {
        let sealed = &mut self.buffer[self.sealed.clone()];
        let Some((&mut given, rest)) = sealed.split_first_chunk_mut::<HEAD>() else {
            return Some(());
        };
        let len = u16::from_le_bytes([given[0], given[1]]);
        if given != head(len) || usize::from(len) <= TAG {
            return None;
        }
        if let Some(record) = rest.get_mut(..len.into()) {
            let (key, number) = self.schedule.advance();
            let opened = key.decrypt_in_place(number, &given, record).ok()?.len();
            let start = self.sealed.start + HEAD;
            self.plain = start..start + opened;
            self.sealed.start = start + usize::from(len);
        }
        Some(())
    }
}

impl fmt::Debug for Sealer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Sealer(..)")
    }
}

impl fmt::Debug for Opener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Opener(..)")
    }
}
