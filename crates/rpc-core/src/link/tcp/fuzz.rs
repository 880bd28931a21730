//! A TCP link's writer and reader as functions of bytes, for [`crate::fuzz::frames`].

use std::io::{Read, Write};

use super::{Inlet, Outlet, TcpLink, TcpReader};
use crate::device::Storage;
use crate::id::Transport;
use crate::link::fuzz::{setup, sockets};
use crate::link::record::{Kind, Record, span};
use crate::link::{Attachments, Link, Pace, Reader};
use crate::wire::Frame;

#[derive(Debug)]
pub(crate) struct Delivery {
    pub(crate) frame: Vec<u8>,
    /// `None` if they were withdrawn, or are to come by the lanes.
    pub(crate) storages: Option<Vec<Storage>>,
}

impl PartialEq for Delivery {
    fn eq(&self, other: &Self) -> bool {
        fn bytes(it: &Delivery) -> Option<Vec<Option<&[u8]>>> {
            Some(
                it.storages
                    .as_ref()?
                    .iter()
                    .map(Storage::as_bytes)
                    .collect(),
            )
        }
        self.frame == other.frame && bytes(self) == bytes(other)
    }
}

pub(crate) fn write(frames: Vec<Frame>) -> Vec<u8> {
    let ((socket, mut peer), mut bytes) = (sockets(), Vec::new());
    let link = TcpLink::new(Transport::Tcp, socket, Outlet(None), setup());
    for frame in frames {
        link.send(frame, Pace::Alone).unwrap();
    }
    link.close();
    peer.read_to_end(&mut bytes).unwrap();
    bytes
}

/// The announcement of a transfer by the lanes, and its withdrawal.
pub(crate) fn withdrawn(frame: &[u8]) -> Vec<u8> {
    let framed = |record: Record<'_>| {
        let bytes = record.parts().concat();
        [&(bytes.len() as u32).to_le_bytes()[..], &bytes].concat()
    };
    let announced = framed(Record::new(Kind::Laned, 1, &[span(0, 100)], frame));
    [announced, framed(Record::new(Kind::Withdrawn, 1, &[], &[]))].concat()
}

/// What a link delivers of `bytes` that come `cut` at a time, and the error that ends it, if any.
pub(crate) fn read(bytes: &[u8], cut: usize) -> (Vec<Delivery>, Option<String>) {
    let ((socket, mut peer), mut deliveries) = (sockets(), Vec::new());
    let link = TcpLink::new(Transport::Tcp, socket, Outlet(None), setup());
    let mut reader = TcpReader::new(link, Inlet(None));
    let mut sink = |frame: &[u8], attachments| {
        let storages = match attachments {
            Attachments::Here(storages) => Some(storages),
            Attachments::Coming(_) => None,
        };
        let frame = frame.to_vec();
        deliveries.push(Delivery { frame, storages });
        Ok(())
    };
    // No longer than the socket has room for.
    let ending = bytes.chunks(cut.clamp(1, 64 << 10)).try_for_each(|piece| {
        peer.write_all(piece)?;
        while reader.receive(&mut sink)? {}
        Ok::<_, crate::link::LinkError>(())
    });
    (deliveries, ending.err().map(|error| error.to_string()))
}
