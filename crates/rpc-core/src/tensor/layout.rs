//! Where a tensor's elements lie in its storage: shape, strides and offset, all in elements.

use std::ops::Range;

use smallvec::SmallVec;

use super::TensorError;
use super::error::ensure_shape;

/// The most dimensions that a tensor may have, as in PyTorch and NumPy.
pub(crate) const MAX_DIMS: usize = 64;

/// Checked when it is made: no product of its sizes and no position in it overflows.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Layout {
    /// The shape, then the strides.
    dims: SmallVec<[usize; 8]>,
    offset: usize,
}

/// Any count of elements up to this can be turned into bytes and added to another.
const MAX_ELEMENTS: usize = usize::MAX / 64;

impl Layout {
    #[inline]
    pub(crate) fn new(
        shape: &[usize],
        strides: &[usize],
        offset: usize,
    ) -> Result<Self, TensorError> {
        ensure_shape!(
            shape.len() == strides.len(),
            "shape {shape:?} has strides {strides:?}"
        );
        Self::from_dims(shape.iter().chain(strides).copied().collect(), offset)
    }

    /// From the shape followed by as many strides.
    fn from_dims(dims: SmallVec<[usize; 8]>, offset: usize) -> Result<Self, TensorError> {
        let layout = Self { dims, offset };
        let ndim = layout.shape().len();
        ensure_shape!(
            ndim <= MAX_DIMS,
            "{ndim} dimensions are over the limit of {MAX_DIMS}"
        );
        ensure_shape!(
            layout.is_within_limits(),
            "shape {:?} is too large",
            layout.shape()
        );
        Ok(layout)
    }

    /// Becomes the layout with these bytes of [`Self::dims`]. It must not be used if this is false.
    #[inline]
    pub(super) fn read(&mut self, bytes: &[u8], offset: usize) -> bool {
        self.dims.clear();
        bytes
            .as_chunks()
            .0
            .iter()
            .for_each(|&dim| self.dims.push(usize::from_le_bytes(dim)));
        self.offset = offset;
        self.is_within_limits()
    }

    #[inline]
    fn is_within_limits(&self) -> bool {
        let (count, last) =
            self.axes()
                .fold((1usize, self.offset), |(count, last), (size, stride)| {
                    let reach = size.saturating_sub(1).saturating_mul(stride);
                    (
                        count.saturating_mul(size.max(1)),
                        last.saturating_add(reach),
                    )
                });
        self.shape().len() <= MAX_DIMS && count.max(last) <= MAX_ELEMENTS
    }

    pub(crate) fn contiguous(shape: &[usize]) -> Result<Self, TensorError> {
        let mut dims: SmallVec<[_; 8]> = shape.iter().chain(shape).copied().collect();
        let mut step = 1usize;
        for dim in dims[shape.len()..].iter_mut().rev() {
            (*dim, step) = (step, step.saturating_mul((*dim).max(1)));
        }
        Self::from_dims(dims, 0)
    }

    #[inline]
    pub(crate) fn shape(&self) -> &[usize] {
        &self.dims[..self.dims.len() / 2]
    }

    #[inline]
    pub(crate) fn strides(&self) -> &[usize] {
        &self.dims[self.dims.len() / 2..]
    }

    #[inline]
    pub(crate) fn dims(&self) -> &[usize] {
        &self.dims
    }

    #[inline]
    pub(crate) fn offset(&self) -> usize {
        self.offset
    }

    /// The same shape and strides at another offset, which the caller knows to be in range.
    #[inline]
    pub(crate) fn move_to(&mut self, offset: usize) {
        self.offset = offset;
    }

    /// Each dimension's size and stride.
    #[inline]
    pub(crate) fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        self.shape()
            .iter()
            .copied()
            .zip(self.strides().iter().copied())
    }

    pub(crate) fn from_axes(
        axes: impl IntoIterator<Item = (usize, usize)>,
        offset: usize,
    ) -> Result<Self, TensorError> {
        let (shape, strides): (SmallVec<[_; 4]>, SmallVec<[_; 4]>) = axes.into_iter().unzip();
        Self::new(&shape, &strides, offset)
    }

    #[inline]
    pub(crate) fn numel(&self) -> usize {
        self.shape().iter().product()
    }

    /// From the first element in memory to just past the last. Empty, at zero, if there is none.
    #[inline]
    pub(crate) fn span(&self) -> Range<usize> {
        if self.shape().contains(&0) {
            return 0..0;
        }
        let reach: usize = self.axes().map(|(size, stride)| (size - 1) * stride).sum();
        self.offset..self.offset + reach + 1
    }

    #[inline]
    pub(crate) fn is_contiguous(&self) -> bool {
        self.shape().contains(&0) || self.inner_run().0 == 0
    }

    /// How many outer dimensions are left around the longest contiguous run, and that run's length.
    #[inline]
    fn inner_run(&self) -> (usize, usize) {
        let (mut outer, mut run) = (self.shape().len(), 1);
        for (size, stride) in self.axes().rev() {
            if size != 1 && stride != run {
                break;
            }
            (outer, run) = (outer - 1, run * size);
        }
        (outer, run)
    }

    /// The same set of elements in memory order, with no dimension that only repeats them.
    pub(crate) fn footprint(&self) -> Self {
        let mut axes: SmallVec<[_; 4]> = self
            .axes()
            .filter(|&(size, stride)| size == 0 || size > 1 && stride > 0)
            .collect();
        axes.sort_unstable_by_key(|&(_, stride)| std::cmp::Reverse(stride));
        Self::from_axes(axes, self.offset).expect("a part of a valid layout")
    }

    /// The length of the contiguous runs that [`Self::for_each_run`] visits.
    pub(crate) fn run_len(&self) -> usize {
        self.inner_run().1
    }

    /// Visits the start of each contiguous run, in the order of the elements.
    #[inline]
    pub(crate) fn for_each_run(&self, mut visit: impl FnMut(usize)) {
        if self.shape().contains(&0) {
            return;
        }
        let mut outer: SmallVec<[_; 4]> = self
            .axes()
            .take(self.inner_run().0)
            .map(|(size, stride)| (size, stride, 0))
            .collect();
        let (count, step, _) = outer.pop().unwrap_or((1, 0, 0));
        let mut start = self.offset;
        'rows: loop {
            (0..count).for_each(|index| visit(start + index * step));
            for (size, stride, index) in outer.iter_mut().rev() {
                if *index + 1 < *size {
                    (*index, start) = (*index + 1, start + *stride);
                    continue 'rows;
                }
                (*index, start) = (0, start - *index * *stride);
            }
            return;
        }
    }

    /// Copies the elements, of `size` bytes each, from `storage` to `out` in order.
    pub(crate) fn gather(&self, size: usize, storage: &[u8], out: &mut [u8]) {
        // With a constant length the copy of a short run compiles to one move.
        #[inline(always)]
        fn by_runs(layout: &Layout, size: usize, run: usize, storage: &[u8], out: &mut [u8]) {
            let mut written = 0;
            layout.for_each_run(|start| {
                out[written..][..run].copy_from_slice(&storage[start * size..][..run]);
                written += run;
            });
        }
        match self.run_len() * size {
            1 => by_runs(self, size, 1, storage, out),
            2 => by_runs(self, size, 2, storage, out),
            4 => by_runs(self, size, 4, storage, out),
            8 => by_runs(self, size, 8, storage, out),
            run => by_runs(self, size, run, storage, out),
        }
    }
}
