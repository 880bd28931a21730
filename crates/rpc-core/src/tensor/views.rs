//! Other views of a tensor's storage, made with no copy.

use super::error::ensure_shape;
use super::{Layout, Tensor, TensorError};

impl Tensor {
    /// The `len` entries of dimension `dim` from `start` on.
    pub fn narrow(&self, dim: usize, start: usize, len: usize) -> Result<Self, TensorError> {
        let (size, stride) = self.axis(dim)?;
        ensure_shape!(
            start <= size && len <= size - start,
            "dimension {dim} has size {size}, so it has no {len} entries from {start} on"
        );
        let skipped = if len == 0 { 0 } else { start * stride };
        self.replace_axis(dim, Some((len, stride)), skipped)
    }

    /// Entry `index` of dimension `dim`, without that dimension.
    pub fn select(&self, dim: usize, index: usize) -> Result<Self, TensorError> {
        let (size, stride) = self.axis(dim)?;
        ensure_shape!(
            index < size,
            "dimension {dim} has size {size}, so it has no entry {index}"
        );
        self.replace_axis(dim, None, index * stride)
    }

    /// Every `step`-th entry of dimension `dim`, from the first on.
    pub fn step(&self, dim: usize, step: usize) -> Result<Self, TensorError> {
        let (size, stride) = self.axis(dim)?;
        ensure_shape!(step > 0, "a step must be above zero");
        let step = step.min(size.max(1));
        self.replace_axis(dim, Some((size.div_ceil(step), stride * step)), 0)
    }

    /// The tensor with dimensions `a` and `b` swapped.
    pub fn transpose(&self, a: usize, b: usize) -> Result<Self, TensorError> {
        self.axis(a.max(b))?;
        let mut order: Vec<_> = (0..self.shape().len()).collect();
        order.swap(a, b);
        self.permute(&order)
    }

    /// The tensor whose dimension `i` is this one's dimension `order[i]`.
    pub fn permute(&self, order: &[usize]) -> Result<Self, TensorError> {
        let ndim = self.shape().len();
        ensure_shape!(
            order.len() == ndim && (0..ndim).all(|dim| order.contains(&dim)),
            "{order:?} is not an order of {ndim} dimensions"
        );
        self.with_axes(
            order
                .iter()
                .map(|&dim| (self.shape()[dim], self.strides()[dim])),
            0,
        )
    }

    /// The same elements in another shape. It copies only if the tensor is not contiguous.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self, TensorError> {
        let layout = Layout::contiguous(shape)?;
        ensure_shape!(
            layout.numel() == self.numel(),
            "shape {:?} cannot become {shape:?}",
            self.shape()
        );
        self.contiguous()?.with_axes(layout.axes(), 0)
    }

    /// The tensor repeated along dimensions of size one and new leading ones, to fill `shape`.
    pub fn expand(&self, shape: &[usize]) -> Result<Self, TensorError> {
        let added = shape.len().saturating_sub(self.shape().len());
        let pairs = || {
            std::iter::repeat_n((1, 0), added)
                .chain(self.view.layout.axes())
                .zip(shape)
        };
        ensure_shape!(
            shape.len() >= self.shape().len()
                && pairs().all(|((size, _), &wanted)| size == wanted || size == 1),
            "shape {:?} cannot expand to {shape:?}",
            self.shape()
        );
        let axis = |((size, stride), &wanted)| (wanted, if size == wanted { stride } else { 0 });
        self.with_axes(pairs().map(axis), 0)
    }

    fn axis(&self, dim: usize) -> Result<(usize, usize), TensorError> {
        ensure_shape!(
            dim < self.shape().len(),
            "shape {:?} has no dimension {dim}",
            self.shape()
        );
        Ok((self.shape()[dim], self.strides()[dim]))
    }

    fn replace_axis(
        &self,
        dim: usize,
        new: Option<(usize, usize)>,
        skipped: usize,
    ) -> Result<Self, TensorError> {
        let axes = self.view.layout.axes().enumerate();
        self.with_axes(
            axes.filter_map(|(at, old)| if at == dim { new } else { Some(old) }),
            skipped,
        )
    }

    fn with_axes(
        &self,
        axes: impl Iterator<Item = (usize, usize)>,
        skipped: usize,
    ) -> Result<Self, TensorError> {
        let layout = Layout::from_axes(axes, self.offset() + skipped)?;
        Self::new(self.view.storage.clone(), self.view.dtype, layout)
    }
}
