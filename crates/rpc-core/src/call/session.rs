//! One open link to a peer: reading it and sending on it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use rustix::event::{PollFd, PollFlags, Timespec};
use smallvec::SmallVec;

use super::courier::{Courier, DevicePath, Waybill};
use super::hub::{Hub, Peer};
use super::incoming::Intake;
use super::refs::Convoys;
use crate::clock::Moment;
use crate::device::Storage;
use crate::id::Transport;
use crate::link::{Ends, Handoff, Link, LinkError, Offer, Pace, Sink, Ticket};
use crate::memory::OutOfMemory;
use crate::observe::LinkMeter;
use crate::wire::{Frame, Header};

/// Which link is open to a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LinkStatus {
    /// The link in use.
    pub transport: Transport,
    /// Whether what crosses it is encrypted.
    pub encrypted: bool,
    /// The better ones that were tried first, and why each was not used.
    pub fallbacks: Vec<(Transport, String)>,
    /// How tensors have gone from and to devices over this link, for each pair that has been used.
    pub devices: Vec<DevicePath>,
}

pub(super) struct Session {
    /// The number that both sides know the link by.
    pub(super) name: u64,
    /// The hub holds the session in turn, until it ends.
    pub(super) hub: Arc<Hub>,
    pub(super) peer: Arc<Peer>,
    pub(super) link: Arc<dyn Link>,
    pub(super) handoff: Handoff,
    pub(super) courier: Courier,
    pub(super) convoys: Convoys,
    pub(super) meter: Option<LinkMeter>,
    /// Whether this is the side that dialled.
    pub(super) dialled: bool,
    fallbacks: Vec<(Transport, String)>,
    pub(super) ended: AtomicBool,
    /// Whether anyone has polled since the last tick.
    pub(super) polled: AtomicBool,
    /// The largest reply since the link last had no backlog.
    pub(super) largest_reply: AtomicUsize,
    /// When a frame last came in.
    pub(super) last_frame: AtomicU64,
    /// When a handler thread last took a job that came over this link.
    pub(super) last_job: AtomicU64,
    /// Whether a frame may be waiting for its batch.
    pub(super) batching: AtomicBool,
}

/// What one look at a link found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Seen {
    Nothing,
    /// A part of a frame, the link's own traffic, or answers that nobody waits for.
    Bytes,
    Frames,
}

impl Session {
    pub(super) fn new(
        offer: &Offer,
        hub: Arc<Hub>,
        peer: Arc<Peer>,
        ends: Ends,
        dialled: bool,
    ) -> Self {
        let (ended, polled, last_frame, last_job, batching) = Default::default();
        let fallbacks = hub.endpoint.fallbacks(offer);
        let bell = hub.watch.bell(peer.seat);
        let (link, handoff) = (ends.link, Handoff::new(ends.reader, bell));
        let meters = hub.observer.meters.as_ref();
        Self {
            name: offer.link,
            meter: meters.map(|meters| meters.of_link(peer.info.name(), link.transport())),
            hub,
            peer,
            link,
            handoff,
            courier: Courier::new(),
            convoys: Convoys::default(),
            dialled,
            fallbacks,
            ended,
            polled,
            largest_reply: AtomicUsize::new(0),
            last_frame,
            last_job,
            batching,
        }
    }

    pub(super) fn status(&self) -> LinkStatus {
        LinkStatus {
            transport: self.link.transport(),
            encrypted: self.link.is_encrypted(),
            fallbacks: self.fallbacks.clone(),
            devices: self.courier.paths(),
        }
    }

    pub(super) fn count_received<'a>(
        &self,
        frame: usize,
        beside: impl IntoIterator<Item = &'a Storage>,
    ) {
        if let Some(meter) = &self.meter {
            let beside: usize = beside.into_iter().map(Storage::len).sum();
            meter.received.increment((frame + beside) as u64);
        }
    }

    #[inline]
    pub(super) fn has_ended(&self) -> bool {
        self.ended.load(SeqCst)
    }

    /// Sends a frame of the protocol's own, at once and without credit.
    pub(super) fn signal(&self, frame: Frame) {
        if self.link.send(frame, Pace::Crowded).is_err() {
            // The frame was owed to the peer, which would otherwise wait for it.
            self.link.close();
        }
    }

    /// As [`Self::signal`], for a value of the protocol's own that may be large.
    pub(super) fn tell(&self, header: Header, value: &impl serde::Serialize) {
        match Frame::try_control(header, value) {
            Ok(frame) => self.signal(frame),
            Err(_) => self.link.close(),
        }
    }

    #[inline(never)]
    fn send_with_cargo(
        self: &Arc<Self>,
        mut frame: Frame,
        pace: Pace,
    ) -> Result<Option<Ticket>, OutOfMemory> {
        let (header, parcels) = (frame.header(), std::mem::take(&mut frame.parcels));
        let (waybill, references) = (Waybill::of(&header), std::mem::take(&mut frame.references));
        if !references.is_empty() && !self.pin(waybill, references) {
            return Ok(None);
        }
        let ticket = self
            .link
            .send(frame, pace)
            .inspect_err(|_| self.unpin(waybill))?;
        if !parcels.is_empty() {
            self.send_parcels(waybill, parcels);
        }
        Ok(ticket)
    }

    pub(super) fn flush(&self) {
        if self.batching.load(SeqCst) && self.batching.swap(false, SeqCst) {
            self.link.flush();
        }
    }
}

impl Hub {
    /// Sends a call or a reply. [`Pace::Batched`] is for those who hold a lease.
    #[inline]
    pub(super) fn send(
        &self,
        session: &Arc<Session>,
        frame: Frame,
        pace: Pace,
    ) -> Result<Option<Ticket>, OutOfMemory> {
        if let Some(meter) = &session.meter {
            (meter.sent).increment((frame.bytes.len() + frame.attached()) as u64);
        }
        let ticket = match frame.has_cargo() {
            true => session.send_with_cargo(frame, pace)?,
            false => session.link.send(frame, pace)?,
        };
        // If it is set, whoever clears it flushes after this send.
        if pace == Pace::Batched && !session.batching.load(SeqCst) {
            session.batching.store(true, SeqCst);
            if !self.leases.are_open() {
                session.flush();
            }
        }
        Ok(ticket)
    }

    /// Looks at the link once. The caller must later [`Self::leave`] it or let it [`Self::rest`].
    #[inline]
    pub(super) fn poll(self: &Arc<Self>, session: &Arc<Session>, now: Moment) -> Seen {
        session.polled.store(true, Relaxed);
        self.read(session, now, Handoff::poll)
    }

    /// As [`Self::poll`] for each session. True if any had a part of a frame.
    #[inline]
    pub(super) fn poll_all(self: &Arc<Self>, sessions: &[Arc<Session>], now: Moment) -> bool {
        // Many sockets are asked in one system call, and only the readable ones are read.
        let (mut partial, mut sockets, mut asked) =
            (false, SmallVec::<_, 16>::new(), SmallVec::<_, 16>::new());
        for session in sessions {
            match (sessions.len() > 2 && session.handoff.is_awake())
                .then(|| session.link.socket())
                .flatten()
            {
                Some(socket) => {
                    session.polled.store(true, Relaxed);
                    session.flush();
                    sockets.push(PollFd::from_borrowed_fd(socket, PollFlags::IN));
                    asked.push(session);
                }
                None => partial |= self.poll(session, now) == Seen::Bytes,
            }
        }
        // An interrupted poll reports nothing, and the caller looks again.
        if !sockets.is_empty()
            && rustix::event::poll(&mut sockets, Some(&Timespec::default())).is_ok()
        {
            for (_, session) in sockets
                .iter()
                .zip(asked)
                .filter(|(socket, _)| !socket.revents().is_empty())
            {
                partial |= self.poll(session, now) == Seen::Bytes;
            }
        }
        partial
    }

    /// Stops polling for what may be a short while.
    #[inline]
    pub(super) fn leave(self: &Arc<Self>, session: &Arc<Session>) {
        if !self.leases.are_open() {
            self.rest(session);
        }
    }

    /// Leaves the link to the I/O thread.
    pub(super) fn rest(self: &Arc<Self>, session: &Arc<Session>) -> Seen {
        session.flush();
        match session.handoff.is_awake() {
            true => self.read(session, Moment::now(), Handoff::rest),
            false => Seen::Nothing,
        }
    }

    #[inline]
    pub(super) fn read(
        self: &Arc<Self>,
        session: &Arc<Session>,
        now: Moment,
        how: impl FnOnce(&Handoff, &mut Sink<'_>) -> Result<bool, LinkError>,
    ) -> Seen {
        let mut intake = Intake::new(session, now);
        let outcome = how(&session.handoff, &mut |frame, attachments| {
            intake.take(frame, attachments)
        });
        intake.finish();
        match outcome {
            Ok(false) => Seen::Nothing,
            Ok(true) => {
                session.peer.heard.store(true, Relaxed);
                session.last_frame.store(now.0, Relaxed);
                if intake.stirs {
                    Seen::Frames
                } else {
                    Seen::Bytes
                }
            }
            Err(error) => {
                self.end_session(session, &error.to_string());
                Seen::Nothing
            }
        }
    }
}
