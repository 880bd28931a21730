//! Bodies: each tensor that is accepted lies within its storage, and can be read and sent on unchanged.
//!
//! An input is the number of attachments, the number of storages in one parcel, and a body.

use std::sync::LazyLock;

use super::value::Value;
use crate::device::{Device, DeviceMap, Storage};
use crate::memory::Buffer;
use crate::tensor::{DType, Tensor};
use crate::wire::{Attachment, Frame, Header, Heading, Kind, Message, Parsed, Raw, Terms};

/// Views with more elements than this take too long to read one by one.
const MOST_ELEMENTS: usize = 1 << 11;
const LEN: usize = 16 << 10;

/// The attachments, and then the parcel's.
static STORAGES: LazyLock<[Storage; 6]> = LazyLock::new(|| {
    let bytes = |which| Vec::from_iter((0..LEN).map(|at| ((which + at) % 251) as u8));
    std::array::from_fn(|which| Storage::host(Buffer::copy_of(&bytes(which)).unwrap()))
});

/// Valid inputs.
pub fn seeds() -> Vec<Vec<u8>> {
    let bytes = Vec::from_iter(0..=255);
    let small = |dtype: DType| Tensor::from_bytes(&bytes[..6 * dtype.size()], dtype, &[2, 3]);
    let cube = Tensor::from_bytes(&bytes, DType::U16, &[4, 4, 8]).unwrap();
    let large = |which: usize| {
        let whole = Tensor::filling(STORAGES[which].clone(), DType::C128, &[32, 32]).unwrap();
        vec![whole.select(1, 3), whole.narrow(1, 0, 2), Ok(whole)]
    };
    let views = vec![
        cube.transpose(0, 2),
        cube.step(2, 3),
        cube.narrow(0, 1, 0),
        cube.select(1, 2),
        cube.expand(&[2, 4, 4, 8]),
    ];
    let (no_map, gpu) = (DeviceMap::default(), Device::new("gpu", 0));
    let to_gpu = DeviceMap::new([(Device::CPU, gpu)]).unwrap();
    let list = |tensors: Vec<Result<_, _>>| {
        let tensors = tensors.into_iter().map(|it| Value::Tensor(it.unwrap()));
        Value::List(tensors.collect())
    };
    let cases = [
        (Value::Tensor(cube), &no_map),
        (list(views), &no_map),
        (list(DType::ALL.map(small).into()), &no_map),
        (list(vec![Tensor::zeros(DType::U8, &[1; 64])]), &no_map),
        (list(large(0)), &no_map),
        (list(large(0)), &to_gpu),
        (Value::of_every_kind(), &no_map),
        (Value::as_deep_as_allowed(), &no_map),
    ];
    let input = |(value, map)| {
        let frame = pack(Message::encode(&value).unwrap(), map);
        let in_parcel = frame.parcels.first().map_or(0, |it| it.extents.len());
        let counts = [frame.attachments.len() as u8, in_parcel as u8];
        [&counts, Parsed::new(&frame.bytes).unwrap().body].concat()
    };
    cases.map(input).into()
}

/// Whether the body was accepted, and holds a value.
pub fn check(input: &[u8]) -> bool {
    let [attached, in_parcel, body @ ..] = input else {
        return false;
    };
    let attachments = STORAGES[..usize::from(attached % 4)].to_vec();
    let parcel = STORAGES[3..][..usize::from(in_parcel % 4)].to_vec();
    let Ok(Ok(message)) = Message::unpack(body, attachments, &mut [parcel.into_iter()]) else {
        return false;
    };
    let mut raw = Raw(message);
    raw.tensors().iter().for_each(assert_within_storage);
    let distinct = |tensor: &Tensor| tensor.view.layout.footprint().numel();
    if raw
        .tensors()
        .iter()
        .map(distinct)
        .fold(0, usize::saturating_add)
        <= MOST_ELEMENTS
    {
        assert_travels_on(&mut raw);
    }
    Value::check(raw.0)
}

/// In wider arithmetic than that under test.
pub(super) fn assert_within_storage(tensor: &Tensor) {
    let (shape, size) = (tensor.shape(), tensor.dtype().size() as u128);
    assert!(shape.len() <= 64 && shape.len() == tensor.strides().len());
    if shape.contains(&0) {
        return assert_eq!(tensor.numel(), 0);
    }
    let axes = shape.iter().zip(tensor.strides());
    let reach: u128 = axes.map(|(&n, &by)| (n as u128 - 1) * by as u128).sum();
    let end = (tensor.offset() as u128 + reach + 1) * size;
    assert!(end <= tensor.storage().len() as u128);
    let start = tensor.storage().as_bytes().unwrap().as_ptr();
    assert!(start.addr().is_multiple_of(tensor.dtype().alignment()));
}

fn pack(message: Message, map: &DeviceMap) -> Frame {
    let (limit, group) = (usize::MAX, 0);
    let (header, terms) = (Header::new(Kind::Reply, 1), Terms { limit, map, group });
    Frame::pack(header, &Heading::default(), message, terms).unwrap()
}

/// As when a handler returns its arguments.
fn assert_travels_on(sent: &mut Raw) {
    let mut copy = Raw::default();
    copy.payload_mut().extend(sent.payload());
    copy.tensors().clone_from(sent.tensors());
    copy.references().clone_from(sent.references());
    let frame = pack(copy.0, &DeviceMap::default());
    let arrive = |it: &Attachment| Storage::host(Buffer::copy_of(it.bytes()).unwrap());
    let attachments = frame.attachments.iter().map(arrive).collect();
    let body = Parsed::new(&frame.bytes).unwrap().body;
    let mut arrived = Raw(Message::unpack(body, attachments, &mut [])
        .unwrap()
        .unwrap());

    assert_eq!(arrived.payload(), sent.payload());
    let addresses =
        |raw: &mut Raw| Vec::from_iter(raw.references().iter().map(|it| (it.owner, it.key)));
    assert_eq!(addresses(&mut arrived), addresses(sent));
    let (sent, arrived) = (&sent.tensors()[..], &arrived.tensors()[..]);
    assert_eq!(arrived.len(), sent.len());
    let mut left = 2 * MOST_ELEMENTS;
    for (before, after) in sent.iter().zip(arrived) {
        assert_within_storage(after);
        assert_eq!(
            (after.dtype(), after.shape()),
            (before.dtype(), before.shape())
        );
        assert_eq!(
            after.shares_storage(&arrived[0]),
            before.shares_storage(&sent[0])
        );
        if let Some(rest) = left.checked_sub(before.numel()) {
            left = rest;
            let expected = elements(before);
            assert_eq!(before.contiguous().unwrap().as_bytes().unwrap(), expected);
            assert_eq!(elements(after), expected);
        }
    }
}

/// Found one by one, from the strides alone.
fn elements(tensor: &Tensor) -> Vec<u8> {
    let (bytes, size) = (tensor.storage().as_bytes().unwrap(), tensor.dtype().size());
    let mut all = Vec::new();
    for mut number in 0..tensor.numel() {
        let mut at = tensor.offset();
        for (len, stride) in tensor.shape().iter().zip(tensor.strides()).rev() {
            at += number % len * stride;
            number /= len;
        }
        all.extend_from_slice(&bytes[at * size..][..size]);
    }
    all
}
