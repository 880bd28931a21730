//! The tensors that every conversion is tried on.

use rpc_core::{DType, Tensor};

/// Of shape 2 by 3 by 4. No two elements are alike, unless they are `bool`.
pub(crate) fn cube(dtype: DType) -> Tensor {
    let byte = |at: usize| match dtype {
        DType::Bool => u8::from(at.is_multiple_of(3) || at.is_multiple_of(5)),
        _ => (at % 251) as u8,
    };
    let bytes: Vec<_> = (0..24 * dtype.size()).map(byte).collect();
    Tensor::from_bytes(&bytes, dtype, &[2, 3, 4]).unwrap()
}

/// Each kind of view of one [`cube`], by name.
pub(crate) fn views(dtype: DType) -> Vec<(String, Tensor)> {
    let x = cube(dtype);
    let one = |x: Tensor, _| x.select(0, 1);
    let views = [
        ("whole", Ok(x.clone())),
        ("transposed", x.transpose(0, 2)),
        ("rotated", x.permute(&[1, 2, 0])),
        ("last plane", x.select(0, 1)),
        ("sliced", x.narrow(2, 1, 2)),
        ("stepped", x.step(1, 2)),
        (
            "broadcast",
            x.narrow(1, 2, 1).unwrap().expand(&[5, 2, 3, 4]),
        ),
        ("empty view", x.narrow(1, 3, 0)),
        ("empty", Tensor::zeros(dtype, &[3, 0, 2])),
        ("0-d", (0..3).try_fold(x.clone(), one)),
    ];
    let named = |(name, view): (_, Result<_, _>)| (format!("{name} {dtype}"), view.unwrap());
    views.map(named).into()
}

/// The numbers from 0 to 23 in a vector of their own, as 2 by 3 by 4.
pub(crate) fn counting() -> Tensor {
    Tensor::from_vec((0..24).collect::<Vec<i32>>(), &[2, 3, 4]).unwrap()
}

/// Where the first element lies.
pub(crate) fn address(x: &Tensor) -> usize {
    x.storage().as_bytes().unwrap().as_ptr().addr() + x.offset() * x.dtype().size()
}

#[cfg(target_os = "linux")]
pub(crate) fn on_a_device() -> Tensor {
    counting().to_device(rpc_testkit::sim::sim(0)).unwrap()
}
