//! NumPy's arrays, through their array interface.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use rpc_core::{DType, Device};
use smallvec::SmallVec;

use super::Span;
use super::import::{Memory, unsupported};
use crate::interpreter::python;

const TYPES: [(DType, &str); 14] = [
    (DType::Bool, "|b1"),
    (DType::U8, "|u1"),
    (DType::U16, "<u2"),
    (DType::U32, "<u4"),
    (DType::U64, "<u8"),
    (DType::I8, "|i1"),
    (DType::I16, "<i2"),
    (DType::I32, "<i4"),
    (DType::I64, "<i8"),
    (DType::F16, "<f2"),
    (DType::F32, "<f4"),
    (DType::F64, "<f8"),
    (DType::C64, "<c8"),
    (DType::C128, "<c16"),
];

/// Whether it is an array, and of no subclass. It does not import NumPy.
pub(super) fn is_array(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    let py = object.py();
    let modules = python!(py, "sys", "modules")?;
    Ok(modules.contains(intern!(py, "numpy"))?
        && python!(py, "numpy", "ndarray").is_ok_and(|class| object.get_type().is(class)))
}

/// Where the elements of an array in row-major order lie. `None` for any other.
pub(super) fn export(array: &Bound<'_, PyAny>) -> PyResult<Option<Span>> {
    let py = array.py();
    let interface = array.getattr(intern!(py, "__array_interface__"))?;
    let (address, _): (usize, bool) = interface.get_item(intern!(py, "data"))?.extract()?;
    let name = interface.get_item(intern!(py, "typestr"))?;
    let name: &str = name.extract()?;
    let dtype = TYPES.iter().find(|known| known.1 == name);
    let is_contiguous = interface.get_item(intern!(py, "strides"))?.is_none();
    let Some(&(dtype, _)) = dtype.filter(|_| is_contiguous) else {
        return Ok(None);
    };
    let shape = SmallVec::from(
        interface
            .get_item(intern!(py, "shape"))?
            .extract::<Vec<usize>>()?,
    );
    let strides = (1..=shape.len())
        .map(|next| shape[next..].iter().product())
        .collect();
    Ok(Some(Span {
        address,
        device: Device::CPU,
        dtype,
        shape,
        strides,
    }))
}

/// The base of a received array.
#[pyclass(frozen, module = "tensor_rpc._native")]
struct Received {
    #[pyo3(get, name = "__array_interface__")]
    interface: Py<PyDict>,
    _memory: Memory,
}

/// An array over `span`, which lies in `memory`.
pub(super) fn import<'py>(
    py: Python<'py>,
    span: &Span,
    memory: Memory,
) -> PyResult<Bound<'py, PyAny>> {
    let known = TYPES.iter().find(|known| known.0 == span.dtype);
    let (_, name) = known.ok_or_else(|| unsupported(span.dtype, "NumPy"))?;
    let strides = span.strides.iter().map(|stride| stride * span.dtype.size());
    let interface = PyDict::new(py);
    interface.set_item(intern!(py, "version"), 3)?;
    interface.set_item(intern!(py, "data"), (span.address, false))?;
    interface.set_item(intern!(py, "typestr"), name)?;
    interface.set_item(intern!(py, "shape"), PyTuple::new(py, &span.shape[..])?)?;
    interface.set_item(intern!(py, "strides"), PyTuple::new(py, strides)?)?;
    let base = Received {
        interface: interface.unbind(),
        _memory: memory,
    };
    python!(py, "numpy", "asarray")?.call1((base,))
}
