//! Gathering a message's parcels as they come, by claims or in pieces.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use tokio::sync::mpsc;

use super::{Label, Piece, WINDOW, Waybill};
use crate::call::arrival::{Body, control};
use crate::call::session::Session;
use crate::device::{Device, Pieces, Storage, converter_of};
use crate::error::CallErrorKind;
use crate::wire::{Frame, Header, Kind, Malformed};

/// The storages of each parcel of a message, or why the message is lost to its call.
pub(in crate::call) type Parcels = Result<Vec<std::vec::IntoIter<Storage>>, CallErrorKind>;

/// A message whose parcels have not all come.
pub(super) struct Arrival {
    then: Box<dyn FnOnce(Parcels) + Send>,
    complete: BTreeMap<u8, Vec<Storage>>,
    /// For each parcel that comes in pieces. A piece may overtake a long label, and so opens one too.
    chutes: BTreeMap<u8, Chute>,
}

struct Chute {
    entry: mpsc::UnboundedSender<(Piece, Receipt)>,
    exit: Option<mpsc::UnboundedReceiver<(Piece, Receipt)>>,
}

impl Default for Chute {
    fn default() -> Self {
        let (entry, exit) = mpsc::unbounded_channel();
        let exit = Some(exit);
        Self { entry, exit }
    }
}

/// Gives a piece's share of the window back to its sender when dropped.
struct Receipt(Arc<Session>, u64);

impl Drop for Receipt {
    fn drop(&mut self) {
        self.0.signal(Frame::signal(Kind::Taken, self.1));
    }
}

impl Session {
    /// Calls `then` once the parcels of a message are there or lost, unless the link ends first.
    pub(in crate::call) fn expect_parcels(
        &self,
        waybill: Waybill,
        then: impl FnOnce(Parcels) + Send + 'static,
    ) {
        let arrival = Arrival {
            then: Box::new(then),
            complete: BTreeMap::new(),
            chutes: BTreeMap::new(),
        };
        let mut state = self.courier.state.lock();
        let unwanted = match state.closed {
            true => Some(arrival),
            false => state.arrivals.insert(waybill, arrival),
        };
        drop((state, unwanted));
    }

    /// Acts on a `Parcel`, `Piece` or `Lost` frame.
    pub(in crate::call) fn take_shipping(
        self: &Arc<Self>,
        header: Header,
        body: Body,
    ) -> Result<(), Malformed> {
        let waybill = Waybill(header.call);
        let receipt = (header.kind == Kind::Piece).then(|| Receipt(self.clone(), header.remaining));
        match (body, receipt) {
            (body, None) if header.kind == Kind::Parcel => {
                return self.take_label(waybill, control(body)?);
            }
            (Err(why), _) => self.lose(waybill, why),
            (body, None) => self.lose(waybill, control(body)?),
            (body, Some(receipt)) => {
                let piece: Piece = control(body)?;
                let entry = self.chute(waybill, piece.parcel, |chute| Some(chute.entry.clone()));
                // With no taker, the piece is of a message that has been lost.
                drop(entry.map(|entry| entry.send((piece, receipt))));
            }
        }
        Ok(())
    }

    pub(in crate::call) fn take_receipt(&self, cost: u64) -> Result<(), Malformed> {
        let window = &self.courier.window;
        if cost as usize > WINDOW - window.available_permits() {
            return Err(Malformed("it acknowledges a piece that was not sent"));
        }
        window.add_permits(cost as usize);
        Ok(())
    }

    pub(in crate::call) fn take_note(
        self: &Arc<Self>,
        kind: &[u8],
        note: &[u8],
    ) -> Result<(), Malformed> {
        let mut devices = self.hub.devices.all();
        let device = devices.find(|device| device.kind().as_bytes() == kind);
        match device.and_then(|device| self.route(device)) {
            Some(route) => route.note(note).map_err(refused),
            None if self.has_ended() => Ok(()),
            None => Err(Malformed("it is for a kind of device that is not in use")),
        }
    }

    fn take_label(self: &Arc<Self>, waybill: Waybill, mut label: Label) -> Result<(), Malformed> {
        let pieces = Pieces::new(label.lens.iter().copied());
        if pieces.total() > self.peer.max_message_size || label.index > label.last {
            return Err(Malformed("a parcel is over the limits"));
        } else if !self.hub.own().assignment.has(label.device) {
            return Err(Malformed("a parcel is for a device that is not in use"));
        }
        if let Some(claim) = label.claim.take() {
            // Even for a message that has been lost, since only this frees the parcel's memory.
            let route = self.route(label.device);
            let route = route.ok_or(Malformed("a claim has no route"))?;
            let storages = route.claim(&claim, label.device, &label.lens);
            let storages = storages.map_err(refused)?;
            match route.rehouse(&storages) {
                None => self.complete(waybill, &label, storages),
                Some(copies) => {
                    drop(storages);
                    self.complete_later(waybill, label, copies.err_into());
                }
            }
        } else if let Some(exit) = self.chute(waybill, label.index, |chute| chute.exit.take()) {
            let (device, lens) = (label.device, std::mem::take(&mut label.lens));
            let landed = async move { land(device, &lens, &pieces, exit).await };
            self.complete_later(waybill, label, landed);
        }
        Ok(())
    }

    fn complete_later(
        self: &Arc<Self>,
        waybill: Waybill,
        label: Label,
        storages: impl Future<Output = Result<Vec<Storage>, CallErrorKind>> + Send + 'static,
    ) {
        let session = self.clone();
        self.hub.runtime.spawn(async move {
            match storages.await {
                Ok(storages) => session.complete(waybill, &label, storages),
                Err(why) => session.lose(waybill, why),
            }
        });
    }

    fn chute<T>(
        &self,
        waybill: Waybill,
        parcel: u8,
        take: impl FnOnce(&mut Chute) -> Option<T>,
    ) -> Option<T> {
        let mut state = self.courier.state.lock();
        let chutes = &mut state.arrivals.get_mut(&waybill)?.chutes;
        take(chutes.entry(parcel).or_default())
    }

    fn complete(&self, waybill: Waybill, label: &Label, storages: Vec<Storage>) {
        let mut state = self.courier.state.lock();
        let Some(arrival) = state.arrivals.get_mut(&waybill) else {
            return drop((state, storages));
        };
        let repeated = arrival.complete.insert(label.index, storages);
        let is_whole = arrival.complete.len() > label.last.into();
        let arrival = is_whole.then(|| state.arrivals.remove(&waybill)).flatten();
        drop((state, repeated));
        if let Some(Arrival { then, complete, .. }) = arrival {
            then(Ok(complete.into_values().map(Vec::into_iter).collect()));
        }
    }

    fn lose(&self, waybill: Waybill, why: CallErrorKind) {
        let arrival = self.courier.state.lock().arrivals.remove(&waybill);
        if let Some(Arrival { then, .. }) = arrival {
            then(Err(why));
        }
    }
}

/// Fills new storages on `device` with the pieces that come out of a chute.
async fn land(
    device: Device,
    lens: &[usize],
    pieces: &Pieces,
    mut exit: mpsc::UnboundedReceiver<(Piece, Receipt)>,
) -> Result<Vec<Storage>, CallErrorKind> {
    let mut landing = converter_of(device)?.land(device, lens)?;
    let mut missing = vec![true; pieces.count()];
    stream::poll_fn(|cx| exit.poll_recv(cx))
        .take(missing.len())
        .map(|(piece, receipt)| {
            let bytes = piece.bytes.as_bytes().unwrap_or_default();
            let is_new = missing.get_mut(piece.number).is_some_and(std::mem::take);
            if !is_new || bytes.len() != pieces.len(piece.number) {
                let misfit = "the peer sent a piece that does not fit".to_owned();
                return Err(CallErrorKind::Device(misfit));
            }
            let written = landing.write(bytes, &pieces.places(piece.number));
            Ok(async move {
                let _receipt = receipt;
                Ok(written.await?)
            })
        })
        .try_buffer_unordered(usize::MAX)
        .try_collect::<()>()
        .await?;
    match missing.contains(&true) {
        // The chute was closed, so nobody waits for these any more.
        true => Err(CallErrorKind::Cancelled),
        false => Ok(landing.finish()?),
    }
}

fn refused(error: crate::device::DeviceError) -> Malformed {
    tracing::warn!(%error, "a device plug-in refused what a peer sent");
    Malformed("a device plug-in refused it")
}
