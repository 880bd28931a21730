//! Waiting for the rest of a message whose frame has come: its attachments, parcels and references.

use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::courier::{Parcels, Waybill};
use super::hub::Hub;
use super::refs::Receiving;
use super::session::Session;
use crate::device::Storage;
use crate::error::CallErrorKind;
use crate::link::{Attachments, NEWS};
use crate::wire::{Header, Malformed, Message, Parsed};

/// A frame's body, or why it is lost to its call.
pub(super) type Body = Result<Message, CallErrorKind>;

impl Hub {
    /// Calls `then` with the frame's body: now, or once its attachments and parcels have come.
    #[inline]
    pub(super) fn with_body(
        self: &Arc<Self>,
        session: &Arc<Session>,
        frame: &Parsed<'_>,
        attachments: Attachments,
        then: impl FnOnce(&Arc<Self>, &Arc<Session>, Body) -> Result<(), Malformed> + Send + 'static,
    ) -> Result<(), Malformed> {
        match attachments {
            Attachments::Here(storages) if !frame.header.has(Header::CARGO) => {
                then(self, session, unpack(frame.body, storages, Ok(Vec::new()))?)
            }
            attachments => {
                await_body(session, frame, attachments, Box::new(then));
                Ok(())
            }
        }
    }
}

type Then = dyn FnOnce(&Arc<Hub>, &Arc<Session>, Body) -> Result<(), Malformed> + Send;

fn await_body(
    session: &Arc<Session>,
    frame: &Parsed<'_>,
    attachments: Attachments,
    then: Box<Then>,
) {
    let (header, body, own) = (frame.header, frame.body.to_vec(), session.clone());
    let receiving = match header.has(Header::REFERENCES) {
        true => match Receiving::begin(session, Waybill::of(&header)) {
            None => return,
            receiving => receiving,
        },
        false => None,
    };
    let come_late = matches!(attachments, Attachments::Coming(_));
    let finish = move |storages: Option<Vec<Storage>>, parcels: Parcels| {
        if header.is_message() {
            let late = storages.iter().flatten().filter(|_| come_late);
            let parcels = parcels
                .iter()
                .flatten()
                .flat_map(|parcel| parcel.as_slice());
            own.count_received(0, late.chain(parcels));
        }
        let body = match storages {
            Some(storages) if come_late && storages.is_empty() => {
                Ok(Err(CallErrorKind::OutOfMemory(
                    "its receiver could not allocate the message's tensors".to_owned(),
                )))
            }
            Some(storages) => unpack(&body, storages, parcels),
            None if own.has_ended() => return,
            // Its caller no longer listens, but others may wait for the value that it was to make.
            None => Ok(Err(CallErrorKind::Cancelled)),
        };
        match (body, receiving) {
            (Ok(Ok(message)), Some(receiving)) => adopt_then(own, message, receiving, then),
            (body, _) => deliver(&own, body, then),
        }
    };
    let runtime = session.hub.runtime.clone();
    let with_parcels = move |parcels| match attachments {
        Attachments::Here(storages) => finish(Some(storages), parcels),
        Attachments::Coming(coming) => {
            runtime.spawn(async move { finish(coming.await.ok(), parcels) });
        }
    };
    match header.has(Header::PARCELS) {
        true => session.expect_parcels(Waybill::of(&header), with_parcels),
        false => with_parcels(Ok(Vec::new())),
    }
}

fn deliver(session: &Arc<Session>, body: Result<Body, Malformed>, then: Box<Then>) {
    if let Err(error) = body.and_then(|body| then(&session.hub, session, body)) {
        session.hub.end_session(session, &error.to_string());
    }
}

/// In an elastic group a reference can come before the news that its owner has joined.
fn adopt_then(session: Arc<Session>, mut message: Message, receiving: Receiving, then: Box<Then>) {
    let owners = message
        .references_mut()
        .iter()
        .map(|reference| reference.owner.index());
    let (hub, last_owner) = (session.hub.clone(), owners.max().unwrap_or(0));
    let adopt = move |hub: &Hub| {
        let body = match last_owner < hub.seats() {
            true => Ok(message),
            false if hub.is_elastic() => Err(CallErrorKind::Unreachable(
                "a reference's owner has joined, and the store has not told of it".to_owned(),
            )),
            false => return deliver(&session, Err(Malformed("a reference has no owner")), then),
        };
        let body = body.map(|mut message| {
            receiving.adopt(&mut message);
            message
        });
        drop(receiving);
        deliver(&session, Ok(body), then);
    };
    if last_owner < hub.seats() || !hub.is_elastic() {
        return adopt(&hub);
    }
    hub.runtime.clone().spawn(async move {
        // If it does not come, the call fails.
        let _ = tokio::time::timeout(NEWS, hub.until(|| last_owner < hub.seats())).await;
        adopt(&hub);
    });
}

#[inline(always)]
pub(super) fn unpack(
    body: &[u8],
    storages: Vec<Storage>,
    parcels: Parcels,
) -> Result<Body, Malformed> {
    match parcels {
        Ok(mut parcels) => Ok(Message::unpack(body, storages, &mut parcels)?.map_err(Into::into)),
        Err(why) => Ok(Err(why)),
    }
}

/// Decodes a value of the protocol's own.
pub(super) fn control<T: DeserializeOwned>(body: Body) -> Result<T, Malformed> {
    body.ok()
        .and_then(|message| message.decode().ok())
        .ok_or(Malformed("a control message cannot be read"))
}
