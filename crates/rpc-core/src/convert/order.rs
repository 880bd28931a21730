//! Lets a transposed tensor give up its vector to libraries that take one only in row-major order.

use std::cmp::Reverse;

use crate::tensor::{Tensor, TensorError};

/// The tensor with its dimensions in the order that makes it contiguous, if there is one, and the
/// permutation that brings them back.
pub(super) fn untransposed(tensor: Tensor) -> Result<(Tensor, Vec<usize>), TensorError> {
    let mut back: Vec<_> = (0..tensor.shape().len()).collect();
    if tensor.is_contiguous() {
        return Ok((tensor, back));
    }
    let mut order = back.clone();
    order.sort_by_key(|&dim| Reverse(tensor.strides()[dim]));
    let sorted = tensor.permute(&order)?;
    if !sorted.is_contiguous() {
        return Ok((tensor, back));
    }
    back.sort_by_key(|&place| order[place]);
    Ok((sorted, back))
}
