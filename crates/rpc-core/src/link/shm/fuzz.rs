//! A shared-memory link whose peer writes what it likes into the rings. Records arrive in order until a
//! ring is damaged. Even then no block has two owners or loses its contents, and none is left at the end.
//!
//! An input is a series of steps: a byte for the kind, one for the length, and that many bytes.

use std::collections::VecDeque;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use tokio::sync::oneshot;

use super::ring::{self, Producer};
use super::ring_memory::{CAPACITY, HEAD};
use super::{ShmLink, ShmReader, create_segment};
use crate::device::Storage;
use crate::link::fuzz::{setup, sockets};
use crate::link::record::{Kind, Record, span};
use crate::link::{Attachments, Link, LinkError, Pace, Reader};
use crate::memory::{Buffer, Segment, Side};
use crate::wire::{Attachment, Frame};

/// Two pages of the largest size.
const HALF: usize = 128 << 10;
const MOST_STEPS: usize = 48;

/// The peer sends the bytes as a record.
const PUSH: u8 = 0;
/// It sends a long frame, which brings the ring's end nearer.
const PUSH_LONG: u8 = 1;
/// It overwrites the start of its latest record's slot.
const GARBLE: u8 = 2;
/// It writes anywhere in the rings and their controls: two bytes name a cache line, and the rest go there.
const SCRIBBLE: u8 = 3;
/// The further steps are the link's own.
const RECEIVE: u8 = 4;
const SEND_LONG: u8 = 5;
const SEND_COPY: u8 = 6;
const SEND_HELD: u8 = 7;
const ALLOCATE: u8 = 8;
const DROP: u8 = 9;

/// Valid inputs.
pub fn seeds() -> Vec<Vec<u8>> {
    let step = |kind: u8, bytes: &[u8]| [&[kind, bytes.len() as u8], bytes].concat();
    let push = |kind, spans: &[_]| {
        let record = Record::new(kind, 1, spans, b"frame");
        step(PUSH, &record.parts().concat())
    };
    let (ours, theirs) = (span(HEAD, 256), span(HEAD + HALF, 256));
    let further = span(HEAD + HALF + HALF / 2, 5000);
    let (plain, receive) = (push(Kind::Frame, &[]), step(RECEIVE, &[]));
    let (lend, send_held) = (step(SEND_COPY, &[1]), step(SEND_HELD, &[]));
    let round = [step(PUSH_LONG, &[255]), receive.clone()]
        .concat()
        .repeat(7);
    let (word, zeros) = (21usize.to_le_bytes(), step(SCRIBBLE, &[0; 10]));
    let scripts: [&[&[u8]]; 8] = [
        &[&plain, &step(GARBLE, &word), &zeros, &plain],
        &[
            &push(Kind::Frame, &[theirs, further]),
            &receive,
            &send_held,
            &step(DROP, &[]),
        ],
        &[
            &lend,
            &push(Kind::Returned, &[ours]),
            &receive,
            &step(ALLOCATE, &[20]),
        ],
        &[
            &lend,
            &step(ALLOCATE, &[1]),
            &push(Kind::Frame, &[ours]),
            &receive,
            &send_held,
        ],
        &[&push(Kind::Filling, &[]), &push(Kind::Filled, &[theirs])],
        &[
            &push(Kind::Laned, &[span(0, 100)]),
            &push(Kind::Withdrawn, &[]),
        ],
        &[
            &round,
            &step(PUSH_LONG, &[255]),
            &step(GARBLE, &[0xff; 8]),
            &plain,
        ],
        &[&step(SEND_LONG, &[255]).repeat(9), &zeros, &receive],
    ];
    scripts.map(<[_]>::concat).into()
}

/// Whether the link took all that the peer wrote.
pub fn check(mut input: &[u8]) -> bool {
    let mut rig = Rig::new();
    let steps = std::iter::from_fn(|| {
        let (&kind, &len) = (input.split_off_first()?, input.split_off_first()?);
        Some((kind % (DROP + 1), input.split_off(..usize::from(len))?))
    });
    let mut steps = steps.take(MOST_STEPS).chain([(RECEIVE, &[][..])]);
    let outcome = steps.try_for_each(|(kind, bytes)| rig.step(kind, bytes));
    rig.finish();
    outcome.is_ok()
}

struct Rig {
    segment: Arc<Segment>,
    link: Arc<ShmLink>,
    reader: ShmReader,
    peer: Producer,
    _peers_socket: UnixStream,
    /// Where the peer's latest record starts in its ring, and where the next will.
    slot: (usize, usize),
    /// The frames that the peer has sent and the link has not delivered. `None` once a ring is damaged.
    due: Option<VecDeque<Vec<u8>>>,
    coming: Vec<oneshot::Receiver<Vec<Storage>>>,
    /// Each with the byte that it was filled with.
    held: VecDeque<(Storage, u8)>,
    last_mark: u8,
}

impl Rig {
    fn new() -> Self {
        let (segment, (socket, _peers_socket)) = (create_segment(HALF).unwrap(), sockets());
        let (producer, consumer) = ring::open(&segment, Side::Creator);
        let link = ShmLink::new(segment.clone(), producer, socket, setup());
        Self {
            reader: ShmReader::new(link.clone(), consumer),
            peer: ring::open(&segment, Side::Guest).0,
            segment,
            link,
            _peers_socket,
            slot: (0, 0),
            due: Some(VecDeque::new()),
            coming: Vec::new(),
            held: VecDeque::new(),
            last_mark: 0,
        }
    }

    fn step(&mut self, kind: u8, bytes: &[u8]) -> Result<(), LinkError> {
        let number = bytes.first().map_or(0, |&byte| usize::from(byte));
        match (kind, bytes) {
            (PUSH, [_, ..]) => self.push(bytes),
            (PUSH_LONG, _) => {
                let frame = vec![number as u8; 128 * number];
                self.push(&Record::new(Kind::Frame, 0, &[], &frame).parts().concat());
            }
            (GARBLE, _) => self.damage(HEAD - CAPACITY + self.slot.0 % CAPACITY, bytes),
            (SCRIBBLE, &[low, high, ref bytes @ ..]) => {
                self.damage(
                    64 * usize::from(u16::from_le_bytes([low, high])) % HEAD,
                    bytes,
                );
            }
            (RECEIVE, _) => self.receive()?,
            (SEND_LONG, _) => self.send(1 + 128 * number, None),
            (SEND_COPY, _) => self.send(1, Some(Storage::host(Buffer::zeros(256 * number)?))),
            (SEND_HELD, _) => {
                let oldest = self.let_go();
                self.send(1, oldest);
            }
            (ALLOCATE, _) => self.hold(self.link.allocate(256 * number).map(Storage::host)),
            (DROP, _) => drop(self.let_go()),
            _ => {}
        }
        Ok(())
    }

    fn push(&mut self, record: &[u8]) {
        if !self.peer.push(&[record]) {
            return;
        }
        self.slot = (self.slot.1, self.slot.1 + self.peer.unpublished());
        self.peer.publish();
        if let (Some(due), Ok(record)) = (&mut self.due, Record::parse(record))
            && matches!(record.kind(), Kind::Frame | Kind::Filling | Kind::Laned)
        {
            due.push_back(record.frame.to_vec());
        }
    }

    fn damage(&mut self, at: usize, bytes: &[u8]) {
        self.due = None;
        let within_head = &bytes[..bytes.len().min(HEAD - at)];
        rustix::io::pwrite(self.segment.file(), within_head, at as u64).unwrap();
    }

    fn receive(&mut self) -> Result<(), LinkError> {
        let mut arrived = Vec::new();
        // One look takes more records than there are steps.
        self.reader.receive(&mut |frame, attachments| {
            if let Some(due) = &mut self.due {
                assert!(
                    due.pop_front().as_deref() == Some(frame),
                    "a frame is out of turn"
                );
            }
            match attachments {
                Attachments::Here(storages) => arrived.extend(storages),
                Attachments::Coming(coming) => self.coming.push(coming),
            }
            Ok(())
        })?;
        assert!(
            self.due.as_ref().is_none_or(VecDeque::is_empty),
            "a frame is lost"
        );
        arrived.extend(
            self.coming
                .iter_mut()
                .flat_map(|it| it.try_recv())
                .flatten(),
        );
        self.hold(arrived);
        Ok(())
    }

    fn send(&self, len: usize, storage: Option<Storage>) {
        let mut frame = Frame::default();
        frame.bytes.resize(len, 1);
        let whole = |storage: Storage| storage.into_buffer().map(Attachment::whole);
        frame.attachments.extend(storage.and_then(whole));
        self.link.send(frame, Pace::Alone).unwrap();
    }

    fn hold(&mut self, storages: impl IntoIterator<Item = Storage>) {
        for mut storage in storages {
            self.last_mark = self.last_mark % u8::MAX + 1;
            storage.bytes_mut().unwrap().fill(self.last_mark);
            self.held.push_back((storage, self.last_mark));
        }
    }

    fn let_go(&mut self) -> Option<Storage> {
        self.held.pop_front().map(intact)
    }

    fn finish(self) {
        // A peer that has sent a block again, before it was told of its return, would lose it to the close.
        self.link.flush();
        self.link.close();
        let (segment, held) = (Arc::downgrade(&self.segment), self.held.clone());
        drop(self);
        held.into_iter().for_each(|block| drop(intact(block)));
        assert!(segment.upgrade().is_none(), "a block is left behind");
    }
}

fn intact((storage, mark): (Storage, u8)) -> Storage {
    let is_intact = storage.as_bytes().unwrap() == vec![mark; storage.len()];
    assert!(is_intact, "a block was overwritten");
    storage
}
