//! One strided copy, as a converter is asked to make it.

use std::ops::Range;

use smallvec::SmallVec;

/// Copies `run` bytes once for each combination of indices along `axes`. All numbers count bytes, and
/// all runs lie within their storages. Runs that overlap in the target write the same bytes there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// Where the first run starts in the source.
    pub from: usize,
    /// Where it goes in the target.
    pub to: usize,
    /// The length of each run.
    pub run: usize,
    /// The outermost first, and 64 at most. With none there is one run.
    pub axes: Vec<Axis>,
}

/// A dimension along which a [`Step`] repeats its run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    /// How many times.
    pub count: usize,
    /// The distance between two of them in the source.
    pub from: usize,
    /// The distance in the target.
    pub to: usize,
}

impl Step {
    /// Copies `range` to the start of the target.
    pub fn of_range(range: Range<usize>) -> Self {
        Self {
            from: range.start,
            to: 0,
            run: range.len(),
            axes: Vec::new(),
        }
    }

    /// Whether it writes every byte of a target of `len` bytes, which then needs no zeros.
    pub fn fills(&self, len: usize) -> bool {
        let mut outwards = self.axes.iter().rev();
        let written = outwards.try_fold(self.run, |written, axis| {
            (axis.count == 1 || axis.to == written).then_some(written * axis.count)
        });
        self.to == 0 && written == Some(len)
    }

    /// Visits where each run starts, in the source and in the target.
    #[inline]
    pub fn for_each_run(&self, mut visit: impl FnMut(usize, usize)) {
        if self.axes.iter().any(|axis| axis.count == 0) {
            return;
        }
        let Some((row, outer)) = self.axes.split_last() else {
            return visit(self.from, self.to);
        };
        let mut indices: SmallVec<usize, 4> = smallvec::from_elem(0, outer.len());
        let (mut from, mut to) = (self.from, self.to);
        'rows: loop {
            (0..row.count).for_each(|index| visit(from + index * row.from, to + index * row.to));
            for (axis, index) in outer.iter().zip(&mut indices).rev() {
                if *index + 1 < axis.count {
                    (*index, from, to) = (*index + 1, from + axis.from, to + axis.to);
                    continue 'rows;
                }
                (from, to) = (from - *index * axis.from, to - *index * axis.to);
                *index = 0;
            }
            return;
        }
    }

    /// Makes the copy in host memory.
    pub fn apply(&self, source: &[u8], target: &mut [u8]) {
        // With a constant length the copy of a short run compiles to one move.
        #[inline(always)]
        fn by_runs(step: &Step, run: usize, source: &[u8], target: &mut [u8]) {
            step.for_each_run(|from, to| {
                target[to..][..run].copy_from_slice(&source[from..][..run]);
            });
        }
        match self.run {
            0 => {}
            1 => by_runs(self, 1, source, target),
            2 => by_runs(self, 2, source, target),
            4 => by_runs(self, 4, source, target),
            8 => by_runs(self, 8, source, target),
            run => by_runs(self, run, source, target),
        }
    }
}
