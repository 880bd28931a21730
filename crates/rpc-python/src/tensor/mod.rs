//! Torch's tensors and NumPy's arrays as rpc-core's tensors, and back, with no copy on the host.

mod cuda;
mod dlpack;
mod export;
mod import;
mod numpy;

use pyo3::prelude::*;
use rpc_core::convert::Span;

pub(crate) use self::cuda::on_own_streams;
pub(crate) use self::export::{Exports, Loan, Source};
pub(crate) use self::import::Imports;
use crate::interpreter::python;

/// `torch.Tensor`, or `None` without torch.
#[inline]
fn torch_class(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    python!(py, "tensor_rpc._torch", "Tensor")
}

/// Tensors that are made in torch's inference mode are of no use outside it.
#[inline]
pub(crate) fn outside_inference_mode<T>(
    py: Python<'_>,
    make: impl FnOnce() -> PyResult<T>,
) -> PyResult<T> {
    if !python!(py, "tensor_rpc._torch", "is_inference_mode_enabled")?
        .call0()?
        .is_truthy()?
    {
        return make();
    }
    let mode = python!(py, "torch", "inference_mode")?.call1((false,))?;
    mode.call_method0("__enter__")?;
    let made = make();
    mode.call_method1("__exit__", (py.None(), py.None(), py.None()))?;
    made
}

/// Whether a tensor or an array can travel as it is, beside a pickle.
#[pyfunction]
pub(crate) fn is_plain(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(Source::of(object)?.is_some())
}
