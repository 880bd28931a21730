//! candle.
#![allow(unsafe_code)]

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, Device, Storage, Var};
use rpc_core::convert::ConvertError;
use rpc_core::{DType, Tensor};

use crate::cases::{address, counting, cube, views};

const SHARED: [&str; 11] = [
    "u8", "u32", "i16", "i32", "i64", "f16", "bf16", "f32", "f64", "f8e4m3", "f8e8m0",
];

fn numbers() -> candle_core::Tensor {
    candle_core::Tensor::from_vec((0..24).collect::<Vec<i32>>(), (2, 3, 4), &Device::Cpu).unwrap()
}

/// As candle itself reads them.
fn values(x: &candle_core::Tensor) -> Vec<i32> {
    x.flatten_all().unwrap().to_vec1().unwrap()
}

fn address_in_candle(x: &candle_core::Tensor) -> usize {
    let (storage, layout) = x.storage_and_layout();
    let Storage::Cpu(CpuStorage::I32(values)) = &*storage else {
        panic!("{x:?} is not of i32");
    };
    values.as_ptr().addr() + 4 * layout.start_offset()
}

#[test]
fn every_view_of_every_shared_dtype_comes_back_and_other_dtypes_are_errors() {
    for dtype in DType::ALL {
        if !SHARED.contains(&&*dtype.to_string()) {
            let library = "candle";
            let error = ConvertError::UnsupportedDType { library, dtype };
            assert_eq!(cube(dtype).into_candle().unwrap_err(), error);
            continue;
        }
        for (name, x) in views(dtype) {
            let theirs = x.clone().into_candle().unwrap();
            assert_eq!(theirs.dtype().as_str(), dtype.to_string());
            assert_eq!(theirs.dims(), x.shape(), "{name}");
            assert_eq!(Tensor::from_candle(&theirs).unwrap(), x, "{name}");
            // SAFETY: nothing writes to it.
            let shared = unsafe { Tensor::from_candle_shared(&theirs) };
            assert_eq!(shared.unwrap(), x, "{name}");
        }
    }
}

#[test]
fn candle_reads_our_views_as_we_do() {
    for (name, x) in views(DType::I32) {
        let expected = x.to_vec::<i32>().unwrap();
        assert_eq!(values(&x.into_candle().unwrap()), expected, "{name}");
    }
}

#[test]
fn views_of_candles_are_shared_in_place_and_outlive_it() {
    let views: [fn(candle_core::Tensor) -> candle_core::Result<_>; 7] = [
        Ok,
        |x| x.permute((2, 0, 1)),
        |x| x.narrow(2, 1, 2),
        |x| x.narrow(1, 2, 1)?.broadcast_as((5, 2, 3, 4)),
        |x| x.unfold(2, 2, 1),
        |x| x.narrow(0, 2, 0),
        |x| x.get(1)?.get(2)?.get(3),
    ];
    for view in views {
        let theirs = view(numbers()).unwrap();
        let expected = Tensor::from_vec(values(&theirs), theirs.dims()).unwrap();
        // SAFETY: nothing writes to it.
        let shared = unsafe { Tensor::from_candle_shared(&theirs) }.unwrap();
        assert_eq!(address(&shared), address_in_candle(&theirs));
        assert_eq!(shared.strides(), theirs.stride());
        assert_eq!(Tensor::from_candle(&theirs).unwrap(), expected);
        drop(theirs);
        assert_eq!(shared, expected);
    }
}

#[test]
fn the_only_handle_to_a_vector_gives_it_up_even_if_transposed() {
    for order in [[0, 1, 2], [2, 0, 1]] {
        let x = counting().permute(&order).unwrap();
        let (start, expected) = (address(&x), x.to_vec::<i32>().unwrap());
        let theirs = x.into_candle().unwrap();
        assert_eq!(address_in_candle(&theirs), start);
        assert_eq!(values(&theirs), expected);
    }
}

#[test]
fn no_write_shows_on_the_other_side() {
    let x = counting();
    x.clone().into_candle().unwrap().zero_set().unwrap();
    assert_eq!(x, counting());

    let variable = Var::from_tensor(&numbers()).unwrap();
    let copy = Tensor::from_candle(&variable).unwrap();
    variable.set(&numbers().zeros_like().unwrap()).unwrap();
    assert_eq!(copy, counting());

    let theirs = numbers();
    // SAFETY: nothing writes to candle's storage, as this test shows.
    let mut shared = unsafe { Tensor::from_candle_shared(&theirs) }.unwrap();
    shared.as_mut_slice::<i32>().unwrap().fill(-1);
    assert_eq!(values(&theirs), values(&numbers()));
}

#[test]
fn what_candle_alone_can_hold_is_an_error() {
    let over = |storage, shape: usize| {
        candle_core::Tensor::from_storage(Storage::Cpu(storage), shape, BackpropOp::none(), false)
    };
    let error = Tensor::from_candle(&over(CpuStorage::F4(vec![0; 2]), 4)).unwrap_err();
    assert_eq!(
        error.to_string(),
        "a tensor cannot hold the candle dtype f4"
    );
    let error = Tensor::from_candle(&over(CpuStorage::I32(vec![0; 2]), 3)).unwrap_err();
    let text = "the view needs 12 bytes, and its storage has 8";
    assert_eq!(error.to_string(), text);
}

#[cfg(target_os = "linux")]
#[test]
fn a_tensor_on_a_device_is_an_error() {
    let x = crate::cases::on_a_device();
    let error = rpc_core::TensorError::NotOnHost(x.device());
    assert_eq!(x.into_candle().unwrap_err(), error.into());
}
