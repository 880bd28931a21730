//! Tensors within one process: making, viewing and writing.

use std::sync::Arc;

use rpc_core::device::DeviceError;
use rpc_core::{DType, Device, Storage, Tensor, TensorError};

fn matrix() -> Tensor {
    Tensor::from_vec((0..6).collect::<Vec<i32>>(), &[2, 3]).unwrap()
}

#[test]
fn views_show_the_right_elements_and_share_the_storage() {
    let x = matrix();
    let cases: [(_, &[usize], &[i32]); 8] = [
        (x.narrow(1, 1, 2), &[2, 2], &[1, 2, 4, 5]),
        (x.narrow(0, 2, 0), &[0, 3], &[]),
        (x.select(0, 1), &[3], &[3, 4, 5]),
        (x.step(1, 2), &[2, 2], &[0, 2, 3, 5]),
        (x.step(1, usize::MAX), &[2, 1], &[0, 3]),
        (x.transpose(0, 1), &[3, 2], &[0, 3, 1, 4, 2, 5]),
        (
            x.select(0, 1).unwrap().reshape(&[3, 1]),
            &[3, 1],
            &[3, 4, 5],
        ),
        (
            x.narrow(1, 2, 1).unwrap().expand(&[1, 2, 2]),
            &[1, 2, 2],
            &[2, 2, 5, 5],
        ),
    ];
    for (view, shape, values) in cases {
        let view = view.unwrap();
        assert_eq!(
            (view.shape(), &view.to_vec::<i32>().unwrap()[..]),
            (shape, values)
        );
        assert!(view.shares_storage(&x));
    }
}

#[test]
fn what_does_not_fit_is_an_error_that_names_it() {
    let x = matrix();
    let view = |shape: &[usize], strides: &[usize], offset| {
        Tensor::from_storage(x.storage().clone(), DType::I32, shape, strides, offset)
    };
    for (outcome, cause) in [
        (
            Tensor::from_vec(vec![1u8; 5], &[2, 3]),
            "has 6 elements, but 5 were given",
        ),
        (
            Tensor::from_bytes(&[0; 6], DType::F32, &[1]),
            "but 1.5 were given",
        ),
        (Tensor::zeros(DType::F32, &[usize::MAX, 2]), "too large"),
        (Tensor::zeros(DType::U8, &[1 << 56]), "cannot allocate"),
        (Tensor::zeros(DType::U8, &[1; 65]), "over the limit of 64"),
        (x.narrow(1, 2, usize::MAX), "dimension 1 has size 3"),
        (x.select(2, 0), "no dimension 2"),
        (x.step(0, 0), "above zero"),
        (x.permute(&[0, 0]), "not an order"),
        (x.reshape(&[4]), "cannot become [4]"),
        (x.expand(&[4, 3]), "cannot expand"),
        (view(&[2, 3], &[3, 1], 1), "needs 28 bytes"),
        (view(&[3], &[usize::MAX], 0), "too large"),
    ] {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(
        x.as_slice::<f32>().unwrap_err().to_string(),
        "the tensor holds i32, not f32"
    );
    assert_eq!(
        x.transpose(0, 1).unwrap().as_slice::<i32>(),
        Err(TensorError::NotContiguous)
    );
    assert_eq!(
        Tensor::from_bytes(&[2], DType::Bool, &[])
            .unwrap()
            .item::<bool>(),
        Err(TensorError::NotBool)
    );
}

#[test]
fn a_write_copies_only_what_is_shared_or_foreign() {
    let mut x = matrix();
    let address = x.as_slice::<i32>().unwrap().as_ptr();
    assert_eq!(x.as_mut_slice::<i32>().unwrap().as_ptr(), address);
    let row = x.select(0, 0).unwrap();
    x.as_mut_slice::<i32>().unwrap()[0] = 9;
    assert_eq!(row.to_vec::<i32>().unwrap(), [0, 1, 2]);

    let bytes: Arc<[u8]> = Arc::new([1, 2]);
    let mut foreign =
        Tensor::from_storage(Storage::from_owner(bytes.clone()), DType::U8, &[2], &[1], 0).unwrap();
    assert_eq!(foreign.as_bytes().unwrap().as_ptr(), bytes.as_ptr());
    foreign.as_bytes_mut().unwrap()[0] = 9;
    assert_eq!(
        (foreign.as_bytes().unwrap(), &bytes[..]),
        (&[9, 2][..], &[1, 2][..])
    );
    assert_eq!(Arc::strong_count(&bytes), 1);
}

#[test]
fn misaligned_foreign_memory_is_refused() {
    struct Odd(Tensor);
    impl AsRef<[u8]> for Odd {
        fn as_ref(&self) -> &[u8] {
            &self.0.as_bytes().unwrap()[1..]
        }
    }
    let view = Tensor::from_storage(
        Storage::from_owner(Odd(matrix())),
        DType::I32,
        &[2],
        &[1],
        0,
    );
    assert_eq!(view, Err(TensorError::Misaligned(DType::I32)));
}

#[test]
fn a_device_with_no_plug_in_is_an_error_that_says_so() {
    let error = matrix().to_device(Device::new("npu", 0)).unwrap_err();
    assert_eq!(error, DeviceError::UnknownKind("npu".to_owned()).into());
}

#[test]
fn only_the_last_handle_to_a_whole_vector_gives_it_back() {
    let start = |x: &Tensor| x.storage().as_bytes().unwrap().as_ptr().cast();
    let mut values = Vec::with_capacity(9);
    values.extend(0..6);
    let x = Tensor::from_vec::<i32>(values, &[2, 3]).unwrap();
    let (own, copied) = (start(&x), x.clone().into_vec::<i32>().unwrap());
    assert_ne!(copied.as_ptr(), own);
    let taken = x.into_vec::<i32>().unwrap();
    assert_eq!((taken.as_ptr(), taken.capacity()), (own, 9));
    assert_eq!(taken, copied);

    let (row, columns) = (matrix().select(0, 0), matrix().transpose(0, 1));
    assert_eq!(row.unwrap().into_vec::<i32>().unwrap(), [0, 1, 2]);
    assert_eq!(columns.unwrap().into_vec(), Ok(vec![0, 3, 1, 4, 2, 5]));

    // A vector of bytes would free this with the wrong alignment.
    let bytes = Tensor::filling(matrix().into_storage(), DType::U8, &[24]).unwrap();
    let (own, copied) = (start(&bytes), bytes.into_vec::<u8>().unwrap());
    assert_ne!(copied.as_ptr().cast(), own);
}
