//! Round trips of values and views through frames, and frames that are not what they should be.

use std::collections::BTreeMap;

use proptest::prelude::*;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::*;
use crate::device::Storage;
use crate::error::CallErrorKind;
use crate::memory::Buffer;
use crate::tensor::{DType, Tensor};

fn terms(limit: usize) -> Terms<'static> {
    static NO_MAP: std::sync::LazyLock<crate::DeviceMap> =
        std::sync::LazyLock::new(Default::default);
    Terms {
        group: 0,
        limit,
        map: &NO_MAP,
    }
}

fn pack(value: &impl Serialize) -> Frame {
    let message = Message::encode(value).unwrap();
    Frame::pack(
        Header::new(Kind::Reply, 7),
        &Heading::default(),
        message,
        terms(usize::MAX),
    )
    .unwrap()
}

fn received(frame: &Frame) -> Vec<Storage> {
    let copy = |bytes: &Attachment| Storage::host(Buffer::copy_of(bytes.bytes()).unwrap());
    frame.attachments.iter().map(copy).collect()
}

fn unpack<T: DeserializeOwned>(frame: &Frame) -> Result<T, String> {
    assert!(frame.bytes.len() <= MAX_FRAME && frame.attachments.len() <= MAX_ATTACHMENTS);
    let body = Parsed::new(&frame.bytes).unwrap().body;
    Message::unpack(body, received(frame), &mut [])
        .unwrap()
        .unwrap()
        .decode()
}

/// Each element is its own position plus one, so a value says where it came from and zero is a gap.
fn numbered(shape: &[usize]) -> Tensor {
    Tensor::from_vec(
        (1..=shape.iter().product::<usize>() as u32).collect(),
        shape,
    )
    .unwrap()
}

/// Which element of the storage each element of the view is.
fn positions(view: &Tensor) -> Vec<u32> {
    let all = numbered(&[view.storage().len() / 4]).storage().clone();
    let same_view =
        Tensor::from_storage(all, DType::U32, view.shape(), view.strides(), view.offset());
    same_view.unwrap().to_vec().unwrap()
}

fn random_view(base: &Tensor, steps: &[(u8, usize, usize)]) -> Tensor {
    steps.iter().fold(base.clone(), |view, &(operation, a, b)| {
        let Some(dim) = a.checked_rem(view.shape().len()) else {
            return view;
        };
        let size = view.shape()[dim];
        let start = b % (size + 1);
        match operation {
            0 => view.narrow(dim, start, a % (size - start + 1)),
            1 if size > 0 => view.select(dim, b % size),
            2 => view.step(dim, 1 + b % 9),
            3 => view.transpose(dim, b % view.shape().len()),
            4 if view.numel() < 5000 => view.expand(&[&[2], view.shape()].concat()),
            _ => Ok(view),
        }
        .unwrap()
    })
}

proptest! {
    #![proptest_config(crate::seeded(192))]

    #[test]
    fn views_keep_their_values_and_overlaps_and_nothing_else_leaves(
        views in prop::collection::vec(prop::collection::vec((0..5u8, 0..999usize, 0..999usize), 0..5), 1..4),
    ) {
        let base = numbered(&[24, 20, 16]);
        let views: Vec<_> = views.iter().map(|steps| random_view(&base, steps)).collect();
        let arrived: Vec<Tensor> = unpack(&pack(&views)).unwrap();
        prop_assert_eq!(&arrived, &views);
        prop_assert!(arrived.iter().all(|view| view.shares_storage(&arrived[0])));

        let mut homes = BTreeMap::new();
        for view in &arrived {
            for (value, position) in view.to_vec::<u32>().unwrap().into_iter().zip(positions(view)) {
                prop_assert_eq!(*homes.entry(value).or_insert(position), position, "an element was split");
            }
        }
        let storage: &[u32] = bytemuck::cast_slice(arrived[0].storage().as_bytes().unwrap());
        prop_assert_eq!(storage.iter().filter(|&&value| value != 0).count(), homes.len());
    }

    #[test]
    fn a_damaged_frame_is_refused_or_yields_tensors_within_their_storage(
        damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
        cut in any::<Option<prop::sample::Index>>(),
    ) {
        let views = [numbered(&[2, 3]).transpose(0, 1).unwrap(), numbered(&[5000]), numbered(&[])];
        let mut frame = pack(&views);
        for (place, byte) in damage {
            *place.get_mut(&mut frame.bytes) = byte;
        }
        let len = cut.map_or(usize::MAX, |cut| cut.index(frame.bytes.len()));
        frame.bytes.truncate(len);
        let message = Parsed::new(&frame.bytes).and_then(|parsed| Message::unpack(parsed.body, received(&frame), &mut []));
        if let Ok(Ok(message)) = message {
            prop_assert!(cut.is_none(), "a frame that was cut short passed");
            prop_assert!(message.0.tables.borrow().tensors.iter().all(|view| view.view.byte_span().end <= view.storage().len()));
            let _ = message.decode::<Vec<Tensor>>();
        }
    }
}

#[test]
fn strides_survive_only_where_the_span_is_small_or_mostly_covered() {
    let (small, large) = (numbered(&[10, 10]), numbered(&[100, 100]));
    for (view, keeps_strides, bytes) in [
        (small.select(1, 3), true, 4 * 91),
        (large.transpose(0, 1), true, 4 * 10_000),
        (large.narrow(0, 40, 1), true, 4 * 100),
        (large.narrow(1, 0, 60), true, 4 * 9960),
        (large.narrow(1, 0, 2), false, 4 * 200),
        (
            large.select(1, 3).unwrap().expand(&[1000, 100]),
            false,
            4 * 100,
        ),
    ] {
        let view = view.unwrap();
        let arrived: Tensor = unpack(&pack(&view)).unwrap();
        assert_eq!(
            (arrived.strides() == view.strides(), arrived.storage().len()),
            (keeps_strides, bytes)
        );
        assert_eq!(arrived, view);
    }
}

#[test]
fn views_of_different_dtypes_stay_aligned() {
    let storage = numbered(&[8]).storage().clone();
    let view = |dtype, len, offset| {
        Tensor::from_storage(storage.clone(), dtype, &[len], &[1], offset).unwrap()
    };
    let views = vec![view(DType::U8, 3, 1), view(DType::U32, 4, 1)];
    assert_eq!(unpack::<Vec<Tensor>>(&pack(&views)).unwrap(), views);
}

#[test]
fn more_large_tensors_than_a_frame_has_attachments_still_travel() {
    let tensor = |fill| Tensor::from_vec(vec![fill as u8; 16 << 10], &[16 << 10]).unwrap();
    let tensors: Vec<_> = (0..MAX_ATTACHMENTS + 10).map(tensor).collect();
    assert_eq!(unpack::<Vec<Tensor>>(&pack(&tensors)).unwrap(), tensors);
}

#[test]
fn a_struct_that_changed_is_an_error_and_not_a_misread() {
    #[derive(Debug, Deserialize, PartialEq)]
    struct Size {
        rows: u8,
    }
    let read =
        |fields: &[(&str, u8)]| unpack::<Size>(&pack(&BTreeMap::from_iter(fields.iter().copied())));
    assert_eq!(read(&[("rows", 1)]), Ok(Size { rows: 1 }));
    assert!(read(&[]).unwrap_err().contains("missing field `rows`"));
    assert!(
        read(&[("rows", 1), ("columns", 1)])
            .unwrap_err()
            .contains("unknown field \"columns\"")
    );
    let nested = BTreeMap::from([(
        (1u8, 2u8),
        Some(Ok::<_, ()>([BTreeMap::from([("rows", 1), ("z", 1)])])),
    )]);
    let read = unpack::<BTreeMap<(u8, u8), Option<Result<[Size; 1], ()>>>>(&pack(&nested));
    assert!(read.unwrap_err().contains("unknown field \"z\""));
}

#[test]
fn a_maps_keys_may_be_of_any_type() {
    let map = BTreeMap::from([((1u8, vec![2u8]), Tensor::scalar(1u8))]);
    let value = (Tensor::scalar(2u8), map);
    assert_eq!(unpack(&pack(&value)), Ok(value));
}

#[test]
fn tensors_and_other_values_do_not_pass_for_each_other() {
    assert!(
        unpack::<Tensor>(&pack(&0))
            .unwrap_err()
            .contains("in place of a tensor")
    );
    assert!(
        unpack::<u32>(&pack(&Tensor::scalar(1u32)))
            .unwrap_err()
            .contains("expected u32")
    );
    assert!(
        rmp_serde::to_vec(&Tensor::scalar(1u32))
            .unwrap_err()
            .to_string()
            .contains("only as part of a call")
    );
}

#[test]
fn tensors_survive_serde_attributes_that_buffer() {
    #[derive(Debug, Deserialize, PartialEq, Serialize)]
    #[serde(untagged)]
    enum Either {
        Counted(Tensor, u8),
        Named(Tensor, String),
    }
    let value = Either::Named(numbered(&[3]), "x".to_owned());
    assert_eq!(unpack(&pack(&value)), Ok(value));
}

#[test]
fn a_chain_of_enum_variants_cannot_overflow_the_stack() {
    #[derive(Debug, Deserialize)]
    enum Chain {
        L(#[expect(dead_code)] Box<Chain>),
        E,
    }
    let chain = |links: usize| {
        let mut message = Message::default();
        message.0.payload = [b"\x81\xa1L".repeat(links), b"\xa1E".to_vec()].concat();
        message.decode::<Chain>()
    };
    assert!(chain(128).is_ok());
    for links in [129, 1 << 20] {
        assert!(chain(links).unwrap_err().contains("more than 128 deep"));
    }
}

#[test]
fn the_depth_check_keeps_its_place_across_values_of_every_type() {
    let row = (
        u64::MAX,
        i64::MIN,
        -300i16,
        70_000u32,
        0.5f32,
        0.1f64,
        "é".repeat(200),
        Some(()),
        numbered(&[1]),
    );
    let rows = vec![
        (
            row,
            serde_bytes::ByteBuf::from([0x91; 300]),
            BTreeMap::from([(200u8, true)])
        );
        200
    ];
    let flat = Message::encode(&rows).unwrap().0.payload.clone();
    assert_eq!(depth::check(&flat), Ok(()));
    let then_deep = [&[0x92], &flat[..], &[0x91; 128], &[0]].concat();
    assert!(depth::check(&then_deep).is_err());
}

#[test]
fn what_is_over_a_limit_is_refused_before_it_is_sent() {
    let pack = |name: &str, metadata: &Metadata, limit| {
        let message = Message::encode(&numbered(&[1000])).unwrap();
        Frame::pack(
            Header::new(Kind::Request, 0),
            &Heading {
                name: name.as_bytes(),
                metadata: metadata.clone(),
                ..Heading::default()
            },
            message,
            terms(limit),
        )
        .err()
    };
    let (none, mut long) = (Metadata::default(), Metadata::default());
    long.insert("key".to_owned(), "x".repeat(16 << 10));
    assert_eq!(pack("f", &none, 4100), None);
    assert!(matches!(
        pack("f", &none, 4000),
        Some(CallErrorKind::TooLarge { limit: 4000, .. })
    ));
    assert!(matches!(
        pack(&"f".repeat(2000), &none, 4100),
        Some(CallErrorKind::Encode(_))
    ));
    assert!(matches!(
        pack("f", &long, 4100),
        Some(CallErrorKind::Encode(_))
    ));
}

#[test]
fn a_label_travels_beside_the_name_and_must_be_text() {
    let label = "é".repeat(MAX_LABEL / 2);
    let heading = Heading {
        name: b"f",
        label: Some(&label),
        ..Heading::default()
    };
    let (header, message) = (Header::new(Kind::Request, 0), Message::encode(&()).unwrap());
    let mut frame = Frame::pack(header, &heading, message, terms(usize::MAX)).unwrap();
    let parsed = Parsed::new(&frame.bytes).unwrap().heading;
    assert_eq!((parsed.name, parsed.label), (heading.name, heading.label));
    // Its length, which then ends inside a character.
    frame.bytes[size_of::<Header>() + 1] -= 1;
    assert!(Parsed::new(&frame.bytes).is_err());
}

#[test]
fn more_tensors_or_references_than_the_limit_are_refused_by_their_count() {
    let (limit, past) = (body::MAX_ENTRIES as u32, body::MAX_ENTRIES as u32 + 1);
    for (counts, cause) in [
        ([limit, limit], "cut short"),
        ([past, 0], "too many"),
        ([0, past], "too many"),
    ] {
        let body = [&[0; 8], bytemuck::bytes_of(&counts)].concat();
        let error = Message::unpack(&body, Vec::new(), &mut []).unwrap_err();
        assert!(error.0.contains(cause), "{error}");
    }
}

#[test]
fn metadata_that_nests_deep_is_refused_before_it_is_decoded() {
    let unknown_field = [&b"\x81\xa1x"[..], &[0x91; 1000], &[0]].concat();
    let error = Metadata::from_bytes(&unknown_field).unwrap_err();
    assert!(error.0.contains("too deep"), "{error}");
}
