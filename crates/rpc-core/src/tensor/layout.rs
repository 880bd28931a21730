//! Where a tensor's elements lie in its storage: shape, strides and offset, all in elements.

use std::ops::Range;

use smallvec::SmallVec;

use super::TensorError;
use super::error::ensure_shape;
use crate::device::{Axis, Step};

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

    /// The copy of the elements, of `size` bytes each, to a place that starts at byte `to`. There they
    /// follow one another if `compact`, and keep their distances if not.
    pub(crate) fn step(&self, size: usize, to: usize, compact: bool) -> Step {
        let (outer, run) = self.inner_run();
        // Only the strides of an empty layout, which are never used, can be that large.
        let axis = |(count, stride): (usize, usize)| Axis {
            count,
            from: stride.saturating_mul(size),
            to: stride.saturating_mul(size),
        };
        let repeats = |&(count, _): &(usize, usize)| count != 1;
        let mut axes: Vec<_> = self.axes().take(outer).filter(repeats).map(axis).collect();
        if compact {
            let mut inside = run * size;
            for axis in axes.iter_mut().rev() {
                (axis.to, inside) = (inside, inside * axis.count);
            }
        }
        Step {
            from: self.offset * size,
            to,
            run: run * size,
            axes,
        }
    }
}
