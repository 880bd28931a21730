//! DLPack.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::{assert_matches, ptr};

use dlpark::ffi::{DLDataType, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned, DLTensor};
use dlpark::{DlpackFlags, Managed, ManagedTensorBase, legacy, versioned};
use rpc_core::convert::{ConvertError, Span};
use rpc_core::{DType, Storage, Tensor, TensorError};

use crate::cases::{address, counting, cube, views};

fn import<M: ManagedTensorBase + 'static>(managed: Managed<M>) -> Result<Tensor, ConvertError> {
    // SAFETY: every tensor here owns its memory, and nothing writes to it while it is imported.
    unsafe { Tensor::from_dlpack(managed) }
}

/// As a producer might describe the numbers from 0 to 23, after `change`. The count of the handle that
/// comes with it falls to one when the deleter runs.
fn produce(change: impl FnOnce(&mut DLTensor)) -> (legacy::Dlpack, Arc<Tensor>) {
    let owner = Arc::new(counting());
    let mut span = Span::of_tensor(&owner);
    span.address = owner.as_bytes().unwrap().as_ptr().expose_provenance();
    // SAFETY: the owner keeps the span alive, and no test writes to it.
    let managed = unsafe { span.into_managed(owner.clone(), DlpackFlags::empty()) };
    let managed: legacy::Dlpack = managed.unwrap();
    // SAFETY: nothing else has the description yet.
    change(unsafe { &mut (*managed.as_ptr()).dl_tensor });
    (managed, owner)
}

fn dims(values: &'static [i64; 3]) -> *mut i64 {
    values.as_ptr().cast_mut()
}

#[test]
fn every_view_of_every_dtype_comes_back() {
    for (name, x) in DType::ALL.into_iter().flat_map(views) {
        let shared = import(x.to_dlpack_read_only().unwrap()).unwrap();
        assert_eq!((shared.strides(), &shared), (x.strides(), &x), "{name}");
        assert!(x.numel() == 0 || address(&shared) == address(&x), "{name}");
        let legacy = x.clone().into_dlpack::<DLManagedTensor>().unwrap();
        assert_eq!(import(legacy).unwrap(), x, "{name}");
        let versioned = x.clone().into_dlpack::<DLManagedTensorVersioned>();
        assert_eq!(import(versioned.unwrap()).unwrap(), x, "{name}");
    }
}

#[test]
fn dtypes_have_the_codes_of_the_standard() {
    let codes = [
        6, 1, 1, 1, 1, 0, 0, 0, 0, 2, 4, 2, 2, 5, 5, 5, 10, 12, 11, 13, 14,
    ];
    let described = DType::ALL.map(|dtype| {
        let managed = cube(dtype).to_dlpack_read_only().unwrap();
        let DLDataType { code, bits, lanes } = managed.validate_export().unwrap().dtype();
        assert_eq!((usize::from(bits), lanes), (8 * dtype.size(), 1));
        code.0
    });
    assert_eq!(described, codes);
}

#[test]
fn the_only_handle_goes_there_and_back_in_place_whatever_its_strides() {
    for index in 0..views(DType::F32).len() {
        let (name, x) = views(DType::F32).swap_remove(index);
        let (start, expected) = (address(&x), x.copy().unwrap());
        let managed: versioned::Dlpack = x.into_dlpack().unwrap();
        assert_eq!(managed.flags(), DlpackFlags::empty(), "{name}");
        let data = managed.validate_export().unwrap().data_ptr().addr();
        let back = import(managed).unwrap();
        match expected.numel() {
            0 => assert_eq!(data, 0, "{name}"),
            _ => assert_eq!((data, address(&back)), (start, start), "{name}"),
        }
        assert_eq!(back, expected, "{name}");
    }
}

#[test]
fn no_write_shows_in_another_handle() {
    let (x, file) = (counting(), Arc::<[u8]>::from([1; 8]));
    let foreign = Tensor::filling(Storage::from_owner(file.clone()), DType::U8, &[8]);
    for shared in [x.clone(), foreign.unwrap()] {
        let managed: versioned::Dlpack = shared.into_dlpack().unwrap();
        assert_eq!(managed.flags(), DlpackFlags::IS_COPIED);
        let data = managed.validate().unwrap().data_ptr().cast_mut();
        // SAFETY: it has at least this many bytes, which are the consumer's.
        unsafe { data.cast::<u8>().write_bytes(9, 8) };
    }
    assert_eq!((&x, &file[..]), (&counting(), &[1; 8][..]));

    let mut x = x;
    let lent = x.to_dlpack_read_only().unwrap();
    assert_eq!(lent.flags(), DlpackFlags::READ_ONLY);
    x.as_mut_slice::<i32>().unwrap().fill(-1);
    assert_eq!(import(lent).unwrap(), counting());

    let (managed, owner) = produce(|_| {});
    let mut imported = import(managed).unwrap();
    imported.as_mut_slice::<i32>().unwrap().fill(-2);
    assert_eq!(*owner, counting());
}

#[test]
fn the_deleter_runs_when_the_last_view_is_dropped() {
    let (managed, owner) = produce(|_| {});
    let view = import(managed).unwrap().select(0, 1).unwrap();
    assert_eq!(Arc::strong_count(&owner), 2);
    drop(view);
    assert_eq!(Arc::strong_count(&owner), 1);
}

#[test]
fn absent_strides_and_a_byte_offset_are_understood() {
    let (managed, owner) = produce(|it| {
        (it.shape, it.strides) = (dims(&[1, 3, 4]), ptr::null_mut());
        it.byte_offset = 48;
    });
    let (x, expected) = (import(managed).unwrap(), owner.narrow(0, 1, 1).unwrap());
    assert_eq!((address(&x), x), (address(&expected), expected));
}

#[test]
fn negative_strides_keep_their_order() {
    let (managed, _) = produce(|it| {
        (it.shape, it.strides) = (dims(&[2, 3, 2]), dims(&[-12, 4, -2]));
        it.byte_offset = 15 * 4;
    });
    // SAFETY: the description has three sizes and three strides.
    let error = unsafe { Span::of_dlpack(managed.tensor()) }.unwrap_err();
    assert_eq!(error.to_string(), "dimension 0 has a negative stride");
    let values = [15, 13, 19, 17, 23, 21, 3, 1, 7, 5, 11, 9];
    let expected = Tensor::from_slice(&values, &[2, 3, 2]).unwrap();
    assert_eq!(import(managed).unwrap(), expected);
}

#[test]
fn a_description_that_cannot_be_used_is_an_error_and_is_deleted() {
    use ConvertError::{ForeignDType, Malformed, UnsupportedDevice};
    let refused = |change: fn(&mut DLTensor)| {
        let (managed, owner) = produce(change);
        let error = import(managed).unwrap_err();
        assert_eq!(Arc::strong_count(&owner), 1, "{error}");
        error
    };
    assert_matches!(refused(|it| it.ndim = -1), Malformed { .. });
    assert_matches!(refused(|it| it.shape = ptr::null_mut()), Malformed { .. });
    assert_matches!(refused(|it| it.shape = dims(&[2, -3, 4])), Malformed { .. });
    assert_matches!(refused(|it| it.data = ptr::null_mut()), Malformed { .. });
    assert_matches!(refused(|it| it.byte_offset = u64::MAX), Malformed { .. });
    let below_zero = refused(|it| it.strides = dims(&[-1 << 56, 4, 1]));
    assert_matches!(below_zero, Malformed { .. });
    let too_far = refused(|it| it.strides = dims(&[i64::MIN, i64::MAX, 1]));
    assert_matches!(too_far, ConvertError::Tensor(TensorError::Shape(_)));
    let misaligned = TensorError::Misaligned(DType::I32);
    assert_eq!(refused(|it| it.byte_offset = 2), misaligned.into());
    assert_matches!(refused(|it| it.dtype.lanes = 4), ForeignDType { .. });
    assert_matches!(refused(|it| it.dtype.bits = 4), ForeignDType { .. });
    let metal = refused(|it| it.device.device_type = DLDeviceType::METAL);
    assert_matches!(metal, UnsupportedDevice { .. });
    assert_eq!(
        refused(|it| it.device.device_type = DLDeviceType::CUDA).to_string(),
        "cannot convert a DLPack tensor on cuda:0: move it to the CPU first"
    );
}

#[cfg(target_os = "linux")]
#[test]
fn a_tensor_on_a_device_is_an_error() {
    let x = crate::cases::on_a_device();
    let error = Some(TensorError::NotOnHost(x.device()).into());
    assert_eq!(x.to_dlpack_read_only().err(), error);
    assert_eq!(x.into_dlpack::<DLManagedTensor>().err(), error);
}
