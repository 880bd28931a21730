//! Where a tensor's elements lie in its storage: shape, strides and offset, all in elements.

use std::ops::Range;

use smallvec::SmallVec;

use super::TensorError;
use super::error::ensure_shape;
use crate::device::{Axis, Step};

/// The most dimensions that a tensor may have, as in PyTorch and NumPy.
pub(crate) const MAX_DIMS: usize = 64;

/// Checked when it is made: no product of its sizes and no position in it overflows.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Layout {
    /// The shape, then the strides.
    dims: SmallVec<usize, 8>,
    offset: usize,
    /// How many elements lie from the first to just past the last. This and the next follow from `dims`,
    /// and every use of a tensor's bytes needs them.
    reach: usize,
    is_contiguous: bool,
}

/// That of a scalar.
impl Default for Layout {
    fn default() -> Self {
        let dims = SmallVec::new();
        Self {
            dims,
            offset: 0,
            reach: 1,
            is_contiguous: true,
        }
    }
}

/// Any count of elements up to this can be turned into bytes and added to another.
const MAX_ELEMENTS: usize = usize::MAX / 64;

/// The reach of a layout that was refused.
const REFUSED: usize = usize::MAX;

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
    fn from_dims(dims: SmallVec<usize, 8>, offset: usize) -> Result<Self, TensorError> {
        let mut layout = Self {
            dims,
            offset,
            ..Self::default()
        };
        let ndim = layout.shape().len();
        ensure_shape!(
            ndim <= MAX_DIMS,
            "{ndim} dimensions are over the limit of {MAX_DIMS}"
        );
        ensure_shape!(layout.measure(), "shape {:?} is too large", layout.shape());
        Ok(layout)
    }

    /// Becomes the layout with these bytes of [`Self::dims`]. It must not be used if this is false.
    #[inline]
    pub(super) fn read(&mut self, bytes: &[u8], offset: usize) -> bool {
        let dims = bytes
            .as_chunks()
            .0
            .iter()
            .map(|&dim| usize::from_le_bytes(dim));
        // A recycled tensor mostly had this very layout.
        if self.offset == offset
            && self.dims.iter().copied().eq(dims.clone())
            && self.reach != REFUSED
        {
            return true;
        }
        (self.dims, self.offset) = (dims.collect(), offset);
        self.measure()
    }

    /// Works out what follows from the dimensions. False if they are over the limits.
    fn measure(&mut self) -> bool {
        let (count, reach) =
            self.axes()
                .fold((1usize, 0usize), |(count, reach), (size, stride)| {
                    let further = size.saturating_sub(1).saturating_mul(stride);
                    (
                        count.saturating_mul(size.max(1)),
                        reach.saturating_add(further),
                    )
                });
        let is_valid = self.shape().len() <= MAX_DIMS
            && count.max(reach.saturating_add(self.offset)) <= MAX_ELEMENTS;
        let is_empty = self.shape().contains(&0);
        self.reach = match is_valid {
            true => {
                if is_empty {
                    0
                } else {
                    reach + 1
                }
            }
            false => REFUSED,
        };
        self.is_contiguous = is_valid && (is_empty || self.inner_run().0 == 0);
        is_valid
    }

    pub(crate) fn contiguous(shape: &[usize]) -> Result<Self, TensorError> {
        let mut dims: SmallVec<_, 8> = shape.iter().chain(shape).copied().collect();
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
        let (shape, strides): (SmallVec<_, 4>, SmallVec<_, 4>) = axes.into_iter().unzip();
        Self::new(&shape, &strides, offset)
    }

    #[inline]
    pub(crate) fn numel(&self) -> usize {
        self.shape().iter().product()
    }

    /// From the first element in memory to just past the last. Empty, at zero, if there is none.
    #[inline]
    pub(crate) fn span(&self) -> Range<usize> {
        match self.reach {
            0 => 0..0,
            reach => self.offset..self.offset + reach,
        }
    }

    #[inline]
    pub(crate) fn is_contiguous(&self) -> bool {
        self.is_contiguous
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
        let mut axes: SmallVec<_, 4> = self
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
