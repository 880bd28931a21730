//! Making and reading the tensors that scenarios use.

use rpc_core::{DType, Device, Storage, Tensor};
use rpc_testkit::pattern;

/// The size of a small tensor. The stand-in interprets a kernel once for each byte.
pub(super) const LEN: usize = 64;

/// A small tensor that is ready, and whose bytes are all `byte`.
pub(super) fn filled(device: Device, byte: u8) -> Tensor {
    filled_with(LEN, device, byte)
}

pub(super) fn filled_with(len: usize, device: Device, byte: u8) -> Tensor {
    let x = Tensor::from_vec(vec![byte; len], &[len]).unwrap();
    let x = x.to_device(device).unwrap();
    // Untracked work may follow at once, so the host must have seen the upload end.
    x.to_device(Device::CPU).unwrap();
    x
}

/// The byte that fills `x`, once it is ready. It panics if they differ.
#[track_caller]
pub(super) fn value(x: &Tensor) -> u8 {
    let bytes = x.to_device(Device::CPU).unwrap().to_vec::<u8>().unwrap();
    assert!(
        bytes == vec![bytes[0]; bytes.len()],
        "mixed bytes: {:?}",
        &bytes[..bytes.len().min(LEN)]
    );
    bytes[0]
}

/// The device of `x`, and its [`value`].
#[track_caller]
pub(super) fn place_and_value(x: &Tensor) -> (Device, u8) {
    (x.device(), value(x))
}

pub(super) fn patterned(device: Device, len: usize, seed: usize) -> Tensor {
    pattern::tensor(len, seed).to_device(device).unwrap()
}

pub(super) fn is_patterned(x: &Tensor, len: usize, seed: usize) -> bool {
    pattern::matches(&x.to_device(Device::CPU).unwrap(), len, seed)
}

/// All of `storage`, as bytes.
pub(super) fn bytes_of(storage: Storage) -> Tensor {
    let len = storage.len();
    Tensor::from_storage(storage, DType::U8, &[len], &[1], 0).unwrap()
}
