//! safetensors.

use std::assert_matches;

use rpc_core::convert::{ConvertError, TensorFile};
use rpc_core::{DType, Tensor};
use safetensors::{SafeTensors, View, serialize};

use crate::cases::{address, counting, cube, views};

/// A file that the library did not write. Its data starts `skew` bytes past a multiple of 8.
fn file_of(header: &str, skew: usize, data: &[u8]) -> Vec<u8> {
    let len = header.len().next_multiple_of(8) + skew;
    let header = format!("{header:len$}");
    [&(len as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

fn header(dtype: &str, shape: &str, len: usize) -> String {
    format!(r#"{{"x":{{"dtype":"{dtype}","shape":{shape},"data_offsets":[0,{len}]}}}}"#)
}

#[test]
fn every_view_of_every_shared_dtype_comes_back_and_other_dtypes_are_errors() {
    for dtype in DType::ALL {
        if let DType::C32 | DType::C128 = dtype {
            let library = "safetensors";
            let error = ConvertError::UnsupportedDType { library, dtype };
            assert_eq!(cube(dtype).to_safetensors().err(), Some(error));
            continue;
        }
        let views = views(dtype);
        let entries = views
            .iter()
            .map(|(name, x)| (name, x.to_safetensors().unwrap()));
        let bytes = serialize(entries, None).unwrap();
        let theirs = SafeTensors::deserialize(&bytes).unwrap();
        let ours = TensorFile::new(bytes.clone()).unwrap();
        assert_eq!(ours.names().len(), views.len());
        for (name, x) in &views {
            let their_name = theirs.tensor(name).unwrap().dtype().to_string();
            let their_name = their_name.replace('_', "").to_lowercase();
            assert_eq!(their_name, dtype.to_string());
            assert_eq!(&ours.tensor(name).unwrap(), x, "{name}");
        }
    }
}

#[test]
fn tensors_are_written_and_read_in_place_and_outlive_the_file() {
    let x = counting().select(0, 1).unwrap();
    let entry = x.to_safetensors().unwrap();
    assert_eq!(entry.data().as_ptr().addr(), address(&x));
    let notes = [("step".to_owned(), "7".to_owned())].into();
    let bytes = serialize([("x", entry)], Some(notes)).unwrap();
    let start = bytes.as_ptr_range().end.addr() - 48;
    let file = TensorFile::new(bytes).unwrap();
    assert_eq!(
        ["step", "x"].map(|key| file.metadata(key)),
        [Some("7"), None]
    );
    let read = file.tensor("x").unwrap();
    drop(file);
    assert_eq!((address(&read), read), (start, x));
}

#[test]
fn a_write_shows_neither_in_the_file_nor_in_an_entry() {
    let mut x = counting();
    let entry = x.to_safetensors().unwrap();
    x.as_mut_slice::<i32>().unwrap().fill(-1);
    let file = TensorFile::new(serialize([("x", entry)], None).unwrap()).unwrap();
    let mut read = file.tensor("x").unwrap();
    read.as_mut_slice::<i32>().unwrap().fill(-2);
    assert_eq!(file.tensor("x").unwrap(), counting());
}

#[test]
fn a_file_without_padding_is_read() {
    let x = counting();
    for skew in 0..4 {
        let bytes = file_of(&header("I32", "[2,3,4]", 96), skew, x.as_bytes().unwrap());
        let read = TensorFile::new(bytes).unwrap().tensor("x").unwrap();
        assert_eq!(read.as_slice::<i32>(), x.as_slice());
    }
}

#[test]
fn malformed_files_are_errors() {
    let whole = file_of(&header("I32", "[2]", 8), 0, &[0; 8]);
    TensorFile::new(whole.clone()).unwrap();
    let cut = (0..whole.len()).map(|len| whole[..len].to_vec());
    let wrong = [
        vec![0xff; 64],
        file_of("[]", 0, &[]),
        file_of(&header("I32", "[3]", 8), 0, &[0; 8]),
        file_of(&header("I32", "[2]", 8), 0, &[0; 9]),
        file_of(&header("I33", "[2]", 8), 0, &[0; 8]),
        file_of(&header("I32", "[4294967296,4294967296]", 0), 0, &[]),
    ];
    for bytes in cut.chain(wrong) {
        assert_matches!(TensorFile::new(bytes), Err(ConvertError::Malformed { .. }));
    }
}

#[test]
fn a_tensor_that_is_missing_or_cannot_be_held_is_an_error() {
    let read = |header: String, data: &[u8], name| -> Result<Tensor, _> {
        TensorFile::new(file_of(&header, 0, data))?.tensor(name)
    };
    let error = read(header("U8", "[1]", 1), &[0], "y").unwrap_err();
    assert_eq!(error, ConvertError::NotFound("y".into()));
    let error = read(header("F4", "[2]", 1), &[0], "x").unwrap_err();
    let text = "a tensor cannot hold the safetensors dtype F4";
    assert_eq!(error.to_string(), text);
    let too_deep = header("U8", &format!("{:?}", [1; 65]), 1);
    assert_matches!(read(too_deep, &[0], "x"), Err(ConvertError::Tensor(_)));
}

#[cfg(target_os = "linux")]
#[test]
fn a_tensor_on_a_device_is_an_error() {
    let x = crate::cases::on_a_device();
    let error = rpc_core::TensorError::NotOnHost(x.device());
    assert_eq!(x.to_safetensors().err(), Some(error.into()));
}
