//! The receiving side of a shared-memory link.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::oneshot;

use super::fill::AT_ONCE;
use super::ring::Consumer;
use super::writer::ShmLink;
use crate::device::Storage;
use crate::link::record::{Kind, Record};
use crate::link::sleep::SleepFlag;
use crate::link::{Attachments, Bell, Link, LinkError, Reader, Sink};
use crate::memory::{Buffer, Segment};
use crate::wire::Malformed;

/// The most records that one look delivers.
const BATCH: usize = 64;

pub(super) struct ShmReader {
    link: Arc<ShmLink>,
    consumer: Consumer,
    /// What ended the socket. It counts once the ring is empty.
    ended: Option<LinkError>,
    tied: bool,
}

impl ShmReader {
    pub(super) fn new(link: Arc<ShmLink>, consumer: Consumer) -> Self {
        Self {
            link,
            consumer,
            ended: None,
            tied: false,
        }
    }
}

/// Acts on one record, and says how many bytes of blocks came with it.
#[inline]
fn handle(link: &ShmLink, record: Record<'_>, sink: &mut Sink<'_>) -> Result<usize, Malformed> {
    let transfer = record.transfer();
    let awaited = || link.awaited.lock().as_mut()?.remove(&transfer);
    let mut adopted = 0;
    match record.kind() {
        Kind::Frame if record.spans().len() == 0 => {
            sink(record.frame, Attachments::Here(Vec::new()))?
        }
        Kind::Frame => {
            let storages = adopt(&link.segment, &record, &mut adopted)?;
            sink(record.frame, Attachments::Here(storages))?;
        }
        Kind::Filling => {
            let (done, coming) = oneshot::channel();
            if let Some(awaited) = &mut *link.awaited.lock() {
                awaited.insert(transfer, done);
            }
            sink(record.frame, Attachments::Coming(coming))?;
        }
        Kind::Filled => {
            let storages = adopt(&link.segment, &record, &mut adopted)?;
            if let Some(done) = awaited() {
                // Nobody waits for it only if the agent is stopping.
                let _ = done.send(storages);
            }
        }
        Kind::Laned => sink(record.frame, link.lanes.expect(&record)?)?,
        Kind::Withdrawn => {
            drop(awaited());
            link.lanes.abandon(transfer);
        }
        Kind::Returned => {
            if !record
                .spans()
                .all(|(start, len)| link.segment.take_back(start, len))
            {
                return Err(Malformed("it returns a block that it did not have"));
            }
        }
    }
    Ok(adopted)
}

#[inline]
fn adopt(
    segment: &Arc<Segment>,
    record: &Record<'_>,
    adopted: &mut usize,
) -> Result<Vec<Storage>, Malformed> {
    let storage = |(start, len)| {
        let block = segment
            .adopt(start, len)
            .ok_or(Malformed("it names a block that is not its own"))?;
        let buffer = Buffer::from_block(block, len);
        *adopted += len;
        let copy = (len <= AT_ONCE && Segment::too_many_blocks())
            .then(|| Buffer::copy_of(buffer.as_slice()));
        Ok(Storage::host(copy.and_then(Result::ok).unwrap_or(buffer)))
    };
    record.spans().map(storage).collect()
}

impl Reader for ShmReader {
    fn receive(&mut self, sink: &mut Sink<'_>) -> Result<bool, LinkError> {
        self.link.catch_up();
        let mut records = 0;
        while records < BATCH
            && let Some(bytes) = self.consumer.next()?
        {
            records += 1;
            let bytes = handle(&self.link, Record::parse(bytes)?, sink)?;
            if bytes > 0 {
                let adopted = &self.consumer.ring.control().adopted;
                adopted.fetch_add(bytes, Relaxed);
            }
        }
        if self.consumer.report() {
            self.link.ring_bell();
        }
        match self.ended.take_if(|_| records == 0) {
            Some(end) => Err(end),
            None => Ok(records > 0),
        }
    }

    fn set_asleep(&mut self, bell: &Bell, asleep: bool) -> io::Result<()> {
        // The socket is quiet while the link is awake, so it can stay tied.
        if !std::mem::replace(&mut self.tied, true) {
            bell.tie(self.link.socket.as_fd())?;
        }
        let flag = &self.consumer.ring.control().asleep;
        if asleep {
            flag.raise()
        } else {
            flag.lower()
        }
        Ok(())
    }

    fn acknowledge(&mut self) {
        self.ended = loop {
            match self.link.socket.receive(&mut [], &mut [0; 64]) {
                Ok(0) => break None,
                Ok(_) => {}
                Err(end) => break Some(end),
            }
        };
        // The peer may have rung to say that the ring has room again.
        self.link.flush();
    }
}
