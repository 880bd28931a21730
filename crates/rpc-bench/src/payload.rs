//! The bytes that calls carry: a fixed pattern, with a stamp that changes for each call.

use anyhow::{Result, ensure};
use bytes::{Bytes, BytesMut};

/// The size of a stamp, and so of the smallest payload.
pub(crate) const SMALLEST: usize = size_of::<u64>();

/// The pattern repeats after a prime number of bytes, so that a misplaced chunk shows.
const PERIOD: usize = 4093;

/// A contender's own type for bytes. Clones share them.
pub(crate) trait Buffer: Clone + Send + Sync + 'static {
    /// Zeros on the heap.
    fn zeroed(size: usize) -> Self;
    fn bytes(&self) -> &[u8];
    /// Changes the bytes, in place unless a clone is alive.
    fn edit(&mut self, change: impl FnOnce(&mut [u8]));
    /// A view of the first `size` bytes.
    fn prefix(&self, size: usize) -> Self;
}

impl Buffer for Bytes {
    fn zeroed(size: usize) -> Self {
        BytesMut::zeroed(size).freeze()
    }

    fn bytes(&self) -> &[u8] {
        self
    }

    fn edit(&mut self, change: impl FnOnce(&mut [u8])) {
        let mut bytes = BytesMut::from(std::mem::take(self));
        change(&mut bytes);
        *self = bytes.freeze();
    }

    fn prefix(&self, size: usize) -> Self {
        self.slice(..size)
    }
}

fn period(size: usize) -> Vec<u8> {
    let mut period = vec![0; size.min(PERIOD)];
    fastrand::Rng::with_seed(1).fill(&mut period);
    period
}

/// Writes the pattern over all of `bytes`.
pub(crate) fn fill(bytes: &mut [u8]) {
    let period = period(bytes.len());
    for chunk in bytes.chunks_mut(PERIOD) {
        chunk.copy_from_slice(&period[..chunk.len()]);
    }
}

/// Compares every byte of `reply` with the pattern.
pub(crate) fn check_filled(reply: &[u8], size: usize) -> Result<()> {
    let period = period(size);
    ensure!(
        reply.len() == size && reply.chunks(PERIOD).all(|chunk| period.starts_with(chunk)),
        "the reply of {} bytes differs from the {size} bytes sent",
        reply.len()
    );
    Ok(())
}

/// Where a payload is stamped: at its start, middle and end, if those do not overlap.
#[inline]
pub(crate) fn stamp_places(size: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    let last = if size < 3 * SMALLEST {
        0
    } else {
        size - SMALLEST
    };
    [0, last / 2, last].into_iter().map(|at| at..at + SMALLEST)
}

#[inline]
pub(crate) fn stamp(bytes: &mut [u8], stamp: u64) {
    for place in stamp_places(bytes.len()) {
        bytes[place].copy_from_slice(&stamp.to_le_bytes());
    }
}

/// Compares only the length and the stamps, which is quick enough to leave the link warm.
#[inline]
pub(crate) fn check_stamped(reply: &[u8], size: usize, stamp: u64) -> Result<()> {
    ensure!(
        reply.len() == size && stamp_places(size).all(|at| reply[at] == stamp.to_le_bytes()),
        "the reply of {} bytes is not the echo of call {stamp}, of {size} bytes",
        reply.len()
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_or_short_reply_is_caught_at_every_size() {
        for size in (SMALLEST..64).chain([1 << 20]) {
            let mut bytes = vec![0; size];
            stamp(&mut bytes, 0x0102_0304_0506_0708);
            check_stamped(&bytes, size, 0x0102_0304_0506_0708).unwrap();
            check_stamped(&bytes, size, 0x0102_0304_0506_0709).unwrap_err();
            check_stamped(&bytes[1..], size, 0x0102_0304_0506_0708).unwrap_err();
        }
    }

    #[test]
    fn the_full_comparison_catches_one_wrong_byte_and_swapped_pages() {
        let size = 64 << 10;
        let mut bytes = vec![0; size];
        fill(&mut bytes);
        check_filled(&bytes, size).unwrap();
        check_filled(&bytes[..PERIOD], size).unwrap_err();

        let mut swapped = bytes.clone();
        swapped[..8192].rotate_left(4096);
        check_filled(&swapped, size).unwrap_err();
        bytes[40_000] ^= 1;
        check_filled(&bytes, size).unwrap_err();
    }

    #[test]
    fn bytes_are_changed_in_place_once_their_clone_is_gone() {
        let mut bytes = Bytes::zeroed(4096);
        let address = bytes.as_ptr();
        drop(bytes.clone());
        bytes.edit(|bytes| stamp(bytes, 1));
        assert_eq!(bytes.as_ptr(), address);
    }
}
