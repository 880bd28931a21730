//! The bytes that a piece of work touches.

use std::ops::Range;

/// One allocation, as far as races go. Different buffers never overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Buffer(pub(crate) u64);

impl Buffer {
    /// A number that no other buffer of its engine has.
    pub fn id(self) -> u64 {
        self.0
    }
}

/// What is done to the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AccessKind {
    /// Conflicts with writes and frees.
    Read,
    /// Conflicts with everything.
    Write,
    /// Conflicts with everything.
    Free,
}

/// One kind of use of some bytes of a buffer.
#[derive(Clone, Debug)]
pub struct Access {
    pub(crate) buffer: Buffer,
    pub(crate) kind: AccessKind,
    ranges: Vec<Range<u64>>,
    /// How many ranges there were when they were last sorted and merged.
    merged: usize,
}

impl Access {
    /// A use of `ranges`, which may be in any order and may overlap.
    pub fn new(
        buffer: Buffer,
        kind: AccessKind,
        ranges: impl IntoIterator<Item = Range<u64>>,
    ) -> Self {
        let mut access = Self {
            buffer,
            kind,
            ranges: Vec::new(),
            merged: 0,
        };
        ranges.into_iter().for_each(|range| access.add(range));
        access.merge();
        access
    }

    /// A read of one range.
    pub fn read(buffer: Buffer, range: Range<u64>) -> Self {
        Self::new(buffer, AccessKind::Read, [range])
    }

    /// A write of one range.
    pub fn write(buffer: Buffer, range: Range<u64>) -> Self {
        Self::new(buffer, AccessKind::Write, [range])
    }

    /// The end of the whole buffer.
    pub fn free(buffer: Buffer) -> Self {
        Self::new(buffer, AccessKind::Free, Some(0..u64::MAX))
    }

    /// The first bytes that both touch, whatever they do to them.
    pub fn overlap(&self, other: &Self) -> Option<Range<u64>> {
        if self.buffer != other.buffer {
            return None;
        }
        let (mut ours, mut theirs) = (self.ranges.as_slice(), other.ranges.as_slice());
        while let ([a, after_a @ ..], [b, after_b @ ..]) = (ours, theirs) {
            if a.end <= b.start {
                ours = after_a;
            } else if b.end <= a.start {
                theirs = after_b;
            } else {
                return Some(a.start.max(b.start)..a.end.min(b.end));
            }
        }
        None
    }

    fn add(&mut self, range: Range<u64>) {
        match self.ranges.last_mut() {
            _ if range.is_empty() => {}
            Some(last) if (last.start..=last.end).contains(&range.start) => {
                last.end = last.end.max(range.end);
            }
            _ => self.ranges.push(range),
        }
        // A kernel adds a range for each element; merging now and then bounds the memory.
        if self.ranges.len() > 2 * self.merged + 4096 {
            self.merge();
        }
    }

    fn merge(&mut self) {
        self.ranges.sort_by_key(|range| range.start);
        self.ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        self.merged = self.ranges.len();
    }
}

/// Collects the accesses of work that learns them only as it runs.
#[derive(Debug, Default)]
pub struct Footprint(Vec<Access>);

impl Footprint {
    /// Notes one use.
    pub fn add(&mut self, buffer: Buffer, kind: AccessKind, range: Range<u64>) {
        let same = |access: &&mut Access| access.buffer == buffer && access.kind == kind;
        match self.0.iter_mut().find(same) {
            Some(access) => access.add(range),
            None => self.0.push(Access::new(buffer, kind, [range])),
        }
    }

    pub(crate) fn finish(mut self) -> Vec<Access> {
        self.0.iter_mut().for_each(Access::merge);
        self.0
    }
}
