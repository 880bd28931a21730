//! Buffers cut into pieces that several threads fill side by side.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::Buffer;

/// Long enough to make a system call's cost small, short enough to take turns and stay in cache.
const PIECE: usize = 1 << 20;

/// How buffers of these lengths are cut: for each piece, which buffer and where in it.
pub(crate) fn cut(
    lengths: impl IntoIterator<Item = usize>,
) -> impl Iterator<Item = (usize, Range<usize>)> {
    cut_by(PIECE, lengths)
}

fn cut_by(
    longest: usize,
    lengths: impl IntoIterator<Item = usize>,
) -> impl Iterator<Item = (usize, Range<usize>)> {
    lengths
        .into_iter()
        .enumerate()
        .flat_map(move |(index, len)| {
            let starts = (0..len.max(1)).step_by(longest);
            starts.map(move |start| (index, start..len.min(start + longest)))
        })
}

/// The pieces of some buffers, in the order of [`cut`]. Each can be taken once.
pub(crate) struct Pieces(Vec<Option<Piece>>);

impl Pieces {
    pub(crate) fn new(buffers: Vec<Buffer>) -> Self {
        Self::no_longer_than(PIECE, buffers)
    }

    pub(crate) fn no_longer_than(longest: usize, buffers: Vec<Buffer>) -> Self {
        assert!(buffers.iter().all(Buffer::is_writable));
        let all = Arc::new(buffers);
        let piece = |(buffer, range)| {
            Some(Piece {
                all: all.clone(),
                buffer,
                range,
            })
        };
        Self(
            cut_by(longest, all.iter().map(Buffer::len))
                .map(piece)
                .collect(),
        )
    }

    pub(crate) fn take(&mut self, index: usize) -> Option<Piece> {
        self.0.get_mut(index)?.take()
    }
}

/// The sole right to write one range of one buffer.
pub(crate) struct Piece {
    all: Arc<Vec<Buffer>>,
    buffer: usize,
    range: Range<usize>,
}

impl Piece {
    pub(crate) fn len(&self) -> usize {
        self.range.len()
    }

    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        let start = self.all[self.buffer].start();
        // SAFETY: the range lies within a writable buffer and overlaps no other piece. Nothing else
        // reaches the buffers' bytes until the last piece is finished.
        unsafe {
            std::slice::from_raw_parts_mut(start.add(self.range.start).as_ptr(), self.range.len())
        }
    }

    /// Gives the piece up. The last one to go yields the buffers.
    pub(crate) fn finish(self) -> Option<Vec<Buffer>> {
        Arc::into_inner(self.all)
    }
}

#[cfg(memfd)]
impl Piece {
    /// Which buffer this is a piece of, and where in it.
    pub(crate) fn place(&self) -> (usize, Range<usize>) {
        (self.buffer, self.range.clone())
    }

    /// See [`super::Block::populate`].
    pub(crate) fn populate(&self) -> std::io::Result<()> {
        self.all[self.buffer]
            .block()
            .map_or(Ok(()), |block| block.populate(self.range.clone()))
    }
}
