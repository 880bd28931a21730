//! Sending a message's parcels, by a plug-in's route or in pieces.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::{StreamExt, stream};
use tokio::task::JoinHandle;

use super::{DevicePath, LEAST_COST, Label, Piece, Waybill};
use crate::call::session::Session;
use crate::device::{Device, DeviceError, Extent, Pieces, Push, converter_of};
use crate::error::CallErrorKind;
use crate::tensor::{DType, Tensor};
use crate::wire::{Frame, Header, Kind, Parcel};

/// How many pieces of one parcel are read from the device at once.
const READS: usize = 3;

/// A message whose parcels have not all been sent.
pub(super) struct Departure {
    unfinished: usize,
    bytes: usize,
    stagers: Vec<Stager>,
}

/// A task that sends a parcel in pieces. Once this is dropped, it ends at its next wait.
struct Stager(JoinHandle<()>);

impl Drop for Stager {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// One parcel on its way out.
#[derive(Clone)]
struct Errand {
    session: Arc<Session>,
    waybill: Waybill,
    index: u8,
    last: u8,
    source: Device,
    target: Device,
}

impl Session {
    /// Call it on the thread that made the message, once the link has the message's frame.
    pub(in crate::call) fn send_parcels(self: &Arc<Self>, waybill: Waybill, parcels: Vec<Parcel>) {
        let departure = Departure {
            unfinished: parcels.len(),
            bytes: parcels.iter().map(Parcel::len).sum(),
            stagers: Vec::new(),
        };
        let mut state = self.courier.state.lock();
        if state.closed {
            return;
        }
        self.courier.unsent.fetch_add(departure.bytes, Relaxed);
        state.departures.insert(waybill, departure);
        drop(state);
        let last = (parcels.len() - 1) as u8;
        for (index, parcel) in (0..=last).zip(parcels) {
            let errand = Errand {
                session: self.clone(),
                waybill,
                index,
                last,
                source: parcel.source,
                target: parcel.target,
            };
            errand.start(parcel);
        }
    }

    /// Stops sending a message's parcels, and tells the peer why. False if they have all been sent.
    pub(in crate::call) fn withdraw_parcels(&self, waybill: Waybill, why: CallErrorKind) -> bool {
        let Some(departure) = self.courier.state.lock().departures.remove(&waybill) else {
            return false;
        };
        self.courier.unsent.fetch_sub(departure.bytes, Relaxed);
        self.signal(Frame::control(Kind::Lost, waybill.0, &why));
        true
    }
}

impl Errand {
    fn start(self, mut parcel: Parcel) {
        let alike = self.source.kind() == self.target.kind();
        if let Some(route) = alike.then(|| self.session.route(self.source)).flatten() {
            let lens = lens_of(&parcel.extents);
            let done = Box::new(move |push| self.pushed(push, lens));
            return route.push(parcel.extents, parcel.target, done);
        }
        match parcel.snapshot_foreign() {
            Ok(()) => self.stage(parcel.extents, None),
            Err(error) => self.fail(error.into()),
        }
    }

    fn pushed(self, push: Result<Push, DeviceError>, lens: Vec<usize>) {
        match push {
            Ok(Push::Placed(placement)) => {
                self.note_path(placement.path(), None);
                if self.finish() {
                    let label = self.label(lens, Some(placement.into_claim()));
                    self.post(label);
                }
            }
            Ok(Push::Declined { extents, reason }) => self.stage(extents, Some(reason)),
            Err(error) => self.fail(error.into()),
        }
    }

    fn stage(self, extents: Vec<Extent>, reason: Option<String>) {
        self.note_path(DevicePath::STAGED, reason);
        let (session, waybill) = (self.session.clone(), self.waybill);
        let stager = async move {
            if let Err(why) = self.send_pieces(&extents).await {
                self.fail(why);
            }
        };
        let task = Stager(session.hub.runtime.spawn(stager));
        let mut state = session.courier.state.lock();
        match state.departures.get_mut(&waybill) {
            Some(departure) => departure.stagers.push(task),
            None => drop((state, task)),
        }
    }

    async fn send_pieces(&self, extents: &[Extent]) -> Result<(), CallErrorKind> {
        let (converter, lens) = (converter_of(self.source)?, lens_of(extents));
        let pieces = &Pieces::new(lens.iter().copied());
        // First, so that a slow producer holds no part of the window.
        converter.ready(extents).await?;
        let mut unsent = pieces.count();
        if unsent == 0 && !self.finish() {
            return Ok(());
        }
        self.post(self.label(lens, None));
        let read = |number| async move {
            let cost = pieces.len(number).max(LEAST_COST);
            let window = self.session.courier.window.acquire_many(cost as u32).await;
            let host = converter.read(&pieces.cut(extents, number)).await?;
            let bytes = Tensor::filling(host, DType::U8, &[pieces.len(number)]);
            let piece = Piece {
                parcel: self.index,
                number,
                bytes: bytes.expect("a converter reads what it is asked to"),
            };
            let mut header = Header::new(Kind::Piece, self.waybill.0);
            header.remaining = cost as u64;
            let frame = Frame::try_control(header, &piece)?;
            Ok::<_, CallErrorKind>((frame, window.expect("it is never closed")))
        };
        let mut frames = stream::iter(0..unsent).map(read).buffer_unordered(READS);
        while let Some((frame, window)) = frames.next().await.transpose()? {
            unsent -= 1;
            if unsent == 0 && !self.finish() {
                break;
            }
            // The peer's `Taken` gives it back.
            window.forget();
            self.session.signal(frame);
        }
        Ok(())
    }

    fn label(&self, lens: Vec<usize>, claim: Option<Vec<u8>>) -> Label {
        Label {
            index: self.index,
            last: self.last,
            device: self.target,
            lens,
            claim: claim.map(Into::into),
        }
    }

    fn post(&self, label: Label) {
        (self.session).tell(Header::new(Kind::Parcel, self.waybill.0), &label);
    }

    /// Whether this parcel's last frame is to be sent. It is not if the message has been withdrawn.
    fn finish(&self) -> bool {
        let courier = &self.session.courier;
        let mut state = courier.state.lock();
        let Some(departure) = state.departures.get_mut(&self.waybill) else {
            return false;
        };
        departure.unfinished -= 1;
        if departure.unfinished == 0 {
            courier.unsent.fetch_sub(departure.bytes, Relaxed);
            let departure = state.departures.remove(&self.waybill);
            drop((state, departure));
        }
        true
    }

    fn fail(&self, why: CallErrorKind) {
        self.session.withdraw_parcels(self.waybill, why);
    }

    fn note_path(&self, path: &'static str, reason: Option<String>) {
        let (source, target) = (self.source, self.target);
        let now = DevicePath {
            source,
            target,
            path,
            reason: reason.clone(),
        };
        let before = (self.session.courier.state.lock().paths).insert((source, target), now);
        if let Some(reason) = reason
            && before.is_none_or(|before| before.reason.as_ref() != Some(&reason))
        {
            let peer = self.session.peer.info.name();
            let worker = &self.session.hub.observer.span;
            tracing::info!(parent: worker, peer, reason, "{source} reaches {target} through the host");
        }
    }
}

fn lens_of(extents: &[Extent]) -> Vec<usize> {
    extents.iter().map(Extent::len).collect()
}
