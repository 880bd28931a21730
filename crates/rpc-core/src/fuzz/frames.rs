//! Frames, from a TCP link's bytes to their values. How the stream is cut makes no difference, and a
//! heading that is accepted survives another trip.
//!
//! An input is the length of each write, and the stream.

use super::descriptors::assert_within_storage;
use super::value::Value;
use crate::device::{Device, DeviceMap};
use crate::error::{CallErrorKind, Failure};
use crate::id::{Seat, ValueKey};
use crate::link::fuzz::stream::{self, Delivery};
use crate::memory::Buffer;
use crate::peer::{Letter, Note};
use crate::wire::{
    Attachment, Frame, Header, Heading, Kind, Lineage, Message, Metadata, Parsed, Terms, TurnMark,
};

/// Valid inputs.
pub fn seeds() -> Vec<Vec<u8>> {
    let (key, gpu) = (ValueKey::new(Seat(1), 2), Device::new("gpu", 1));
    let (mut metadata, owner, epoch) = (Metadata::default(), Seat(1), 3);
    metadata.insert("key".to_owned(), "value".to_owned());
    metadata.set_device_map(DeviceMap::new([(Device::CPU, gpu)]).unwrap());
    metadata.set_placement(gpu);
    metadata.set_lineage(Lineage { root: 4, call: 5 });
    metadata.inherit_turns(&Metadata::default(), Some(TurnMark { owner, key, epoch }));
    let heading = Heading {
        target: Some(key),
        makes: Some(key),
        name: b"function",
        label: Some("label"),
        metadata,
    };
    let request = |value| pack(Header::new(Kind::Request, 1), &heading, &value).unwrap();
    let reply = |value| Frame::control(Kind::Reply, 1, &value);
    let with_body_beside = |mut frame: Frame| {
        let body = Buffer::copy_of(Parsed::new(&frame.bytes).unwrap().body).unwrap();
        let rest = frame.bytes.len() - body.len();
        frame.bytes.truncate(rest);
        frame.attachments.push(Attachment::whole(body));
        frame
    };
    let cause = CallErrorKind::TooLarge { size: 2, limit: 1 }.in_making("f", "worker");
    let letter = (1, [key], [(key, &cause)], [key], [1], [2]);
    let streams = [
        vec![request(Value::of_every_kind())],
        vec![reply(Value::as_deep_as_allowed())],
        vec![
            with_body_beside(request(Value::of_every_kind())),
            reply(Value::Unit),
        ],
        vec![Frame::signal(Kind::Ping, 0), Frame::note("gpu", b"note")],
        vec![Frame::control(Kind::Letter, 0, &letter)],
        vec![Frame::control(Kind::Failure, 1, &cause.clone().ran(true))],
        vec![Frame::control(Kind::Census, 0, &Note::Ask { round: 1 })],
        vec![Frame::control(Kind::Goodbye, 0, &Some([owner]))],
    ];
    let streams = streams.map(stream::write).into_iter();
    let streams = streams.chain([stream::withdrawn(&reply(Value::Unit).bytes)]);
    streams.map(|bytes| [&[40], &bytes[..]].concat()).collect()
}

/// Whether the link took the whole stream, and each frame could be read.
pub fn check(input: &[u8]) -> bool {
    let Some((&cut, bytes)) = input.split_first() else {
        return false;
    };
    let (deliveries, ending) = stream::read(bytes, bytes.len());
    let (in_pieces, same_ending) = stream::read(bytes, usize::from(cut).max(bytes.len() / 8));
    assert_eq!((&in_pieces, same_ending), (&deliveries, ending.clone()));
    let is_read = |delivery| read(delivery).unwrap_or(false);
    deliveries.into_iter().all(is_read) && ending.is_none()
}

fn pack(header: Header, heading: &Heading<'_>, value: &Value) -> Result<Frame, CallErrorKind> {
    let (limit, map, group) = (usize::MAX, &DeviceMap::default(), 0);
    let message = Message::encode(value).unwrap();
    Frame::pack(header, heading, message, Terms { limit, map, group })
}

fn read(Delivery { frame, storages }: Delivery) -> Option<bool> {
    let parsed = Parsed::new(&frame).ok()?;
    assert_heading_travels_on(&parsed);
    let message = || {
        let mut message = Message::unpack(parsed.body, storages.clone()?, &mut [])
            .ok()?
            .ok()?;
        message.tensors_mut().iter().for_each(assert_within_storage);
        Some(message)
    };
    Some(match parsed.header.kind {
        _ if storages.is_none() => true,
        Kind::Request | Kind::Reply => Value::check(message()?),
        Kind::Failure => !message()?
            .decode::<Failure>()
            .ok()?
            .of_call("", "")
            .to_string()
            .is_empty(),
        Kind::Letter => message()?.decode::<Letter<CallErrorKind>>().is_ok(),
        Kind::Census => message()?.decode::<Note>().is_ok(),
        Kind::Goodbye => message()?.decode::<Option<Vec<Seat>>>().is_ok(),
        _ => true,
    })
}

fn assert_heading_travels_on(
    Parsed {
        header, heading, ..
    }: &Parsed<'_>,
) {
    let frame = match pack(*header, heading, &Value::Unit) {
        Ok(frame) => frame,
        Err(error) => return assert!(error.to_string().contains("the limit is"), "{error}"),
    };
    let again = Parsed::new(&frame.bytes).unwrap();
    let numbers = |it: &Header| (it.kind, it.depth, it.call, it.remaining);
    assert_eq!(numbers(&again.header), numbers(header));
    let keys = |it: &Heading<'_>| (it.target, it.makes);
    assert_eq!(keys(&again.heading), keys(heading));
    assert_eq!(
        (again.heading.name, again.heading.label),
        (heading.name, heading.label)
    );
    assert_eq!(again.heading.metadata, heading.metadata);
}
