//! ndarray.

use ndarray::{Array, Array3, ArrayD, Axis, Dimension, arr0, s};
use rpc_core::{Complex, DType, Element, F8E4M3, F8E5M2, Tensor, TensorError, bf16, f16};

use crate::cases::{address, counting, views};

fn numbers() -> Array3<i32> {
    Array::from_shape_vec((2, 3, 4), (0..24).collect()).unwrap()
}

fn in_order<T: Element, D: Dimension>(array: &ndarray::ArrayRef<T, D>) -> Tensor {
    Tensor::from_vec(array.iter().copied().collect(), array.shape()).unwrap()
}

fn round_trips<T: Element>() -> DType {
    for (name, x) in views(T::DTYPE) {
        let (view, owned) = (x.as_array::<T>().unwrap(), x.clone().into_array::<T>());
        let owned = owned.unwrap();
        assert_eq!(in_order(&view), x, "{name}");
        assert_eq!(in_order(&owned), x, "{name}");
        if x.numel() > 0 {
            assert_eq!(view.as_ptr().addr(), address(&x), "{name}");
        }
        assert_eq!(Tensor::from_array(view).unwrap(), x, "{name}");
        let shared = Tensor::from_shared_array(owned.to_shared());
        assert_eq!(shared.unwrap(), x, "{name}");
        assert_eq!(Tensor::from_array(owned).unwrap(), x, "{name}");
    }
    T::DTYPE
}

#[test]
fn every_view_of_every_dtype_with_a_rust_type_comes_back() {
    macro_rules! each {
        ($($element:ty),*) => { [$(round_trips::<$element>()),*] };
    }
    let plain = each!(
        bool, u8, u16, u32, u64, i8, i16, i32, i64, f16, bf16, f32, f64
    );
    let others = each!(Complex<f16>, Complex<f32>, Complex<f64>, F8E4M3, F8E5M2);
    let typeless = [DType::F8E4M3Fnuz, DType::F8E5M2Fnuz, DType::F8E8M0];
    assert_eq!([&plain[..], &others, &typeless].concat(), DType::ALL);
}

#[test]
fn an_array_that_runs_forwards_is_taken_over_or_shared_in_place() {
    let arrays: [fn() -> ArrayD<i32>; 5] = [
        || numbers().into_dyn(),
        || numbers().reversed_axes().into_dyn(),
        || numbers().slice_move(s![1.., ..;2, 1..3]).into_dyn(),
        || numbers().slice_move(s![1..;-1, .., ..]).into_dyn(),
        || arr0(7).into_dyn(),
    ];
    for array in arrays {
        let (owned, shared) = (array(), array().into_shared());
        let starts = [owned.as_ptr().addr(), shared.as_ptr().addr()];
        let tensors = [
            Tensor::from_array(owned).unwrap(),
            Tensor::from_shared_array(shared.clone()).unwrap(),
        ];
        assert_eq!(tensors.each_ref().map(address), starts);
        assert_eq!(tensors, [in_order(&shared), in_order(&shared)]);
    }
}

#[test]
fn negative_strides_keep_their_order() {
    let mut array = numbers().slice_move(s![.., .., ..;-2]);
    array.invert_axis(Axis(0));
    let values = [15, 13, 19, 17, 23, 21, 3, 1, 7, 5, 11, 9];
    let expected = Tensor::from_slice(&values, &[2, 3, 2]).unwrap();
    assert_eq!(Tensor::from_array(array.view()).unwrap(), expected);
    let shared = array.clone().into_shared();
    assert_eq!(Tensor::from_shared_array(shared).unwrap(), expected);
    assert_eq!(Tensor::from_array(array).unwrap(), expected);
}

#[test]
fn the_only_handle_to_a_vector_gives_it_up_even_if_transposed() {
    for order in [[0, 1, 2], [2, 0, 1], [1, 0, 2]] {
        let x = counting().permute(&order).unwrap();
        let start = address(&x);
        let array = x.into_array::<i32>().unwrap();
        assert_eq!(array.as_ptr().addr(), start);
        assert_eq!(array, numbers().permuted_axes(order).into_dyn());
    }
}

#[test]
fn no_write_shows_in_another_handle() {
    let x = counting();
    let mut clone = x.clone();
    clone.as_array_mut::<i32>().unwrap().fill(-1);
    x.clone().into_array::<i32>().unwrap().fill(-2);
    assert_eq!(clone.to_vec::<i32>().unwrap(), [-1; 24]);
    assert_eq!(x, counting());

    let mut shared = numbers().into_shared();
    let mut written = Tensor::from_shared_array(shared.clone()).unwrap();
    written.as_mut_slice::<i32>().unwrap().fill(-3);
    assert_eq!(shared, numbers());
    let kept = Tensor::from_shared_array(shared.clone()).unwrap();
    shared.fill(-4);
    assert_eq!(kept, counting());
}

#[test]
fn the_only_handle_is_written_in_place() {
    let mut x = counting();
    let start = address(&x);
    x.as_array_mut::<i32>().unwrap()[[1, 0, 2]] = -1;
    assert_eq!((address(&x), x.as_slice::<i32>().unwrap()[14]), (start, -1));
}

#[test]
fn the_wrong_element_type_is_an_error() {
    let (actual, requested) = (DType::I32, DType::F32);
    let wrong = TensorError::DType { actual, requested };
    for (_, mut x) in views(actual) {
        assert_eq!(x.as_array::<f32>().unwrap_err(), wrong);
        assert_eq!(x.as_array_mut::<f32>().unwrap_err(), wrong);
        assert_eq!(x.into_array::<f32>().unwrap_err(), wrong);
    }
    let x = Tensor::from_bytes(&[0, 1, 2, 1], DType::Bool, &[2, 2]).unwrap();
    let x = x.transpose(0, 1).unwrap();
    assert_eq!(x.as_array::<bool>().unwrap_err(), TensorError::NotBool);
    assert_eq!(x.into_array::<bool>().unwrap_err(), TensorError::NotBool);
}

#[cfg(target_os = "linux")]
#[test]
fn a_tensor_on_a_device_is_an_error() {
    let mut x = crate::cases::on_a_device();
    let error = TensorError::NotOnHost(x.device());
    let transposed = x.transpose(0, 1).unwrap();
    assert_eq!(transposed.as_array::<i32>().unwrap_err(), error);
    assert_eq!(x.as_array_mut::<i32>().unwrap_err(), error);
    assert_eq!(x.into_array::<i32>().unwrap_err(), error);
}
