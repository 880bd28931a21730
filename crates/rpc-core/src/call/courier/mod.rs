//! Carries the parcels of one link's messages: the storages that leave from a device or arrive on one.
//!
//! A message's frame goes ahead at once, as if it had no parcels, so that calls keep their order and a
//! cancellation never overtakes its call. Its receiver holds it until the parcels have followed. Each
//! takes its plug-in's route if there is one, and otherwise goes through the host in pieces.
//!
//! 1. A parcel that was placed is either claimed by the peer or taken back, unless the link ends.
//! 2. Every piece is acknowledged, whatever becomes of it. That keeps the window of pieces moving.
//! 3. A message's last frame is sent only by whoever has struck it from the `departures`.

mod receive;
mod send;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::sync::Semaphore;

pub(super) use self::receive::Parcels;
use super::session::Session;
use crate::device::{Channel, Device, Route, converter_of};
use crate::tensor::Tensor;
use crate::wire::{Bound, Frame, Header};

/// How many bytes of pieces may be on their way to one peer.
const WINDOW: usize = 32 << 20;
/// What a piece costs at least, which bounds their number.
const LEAST_COST: usize = 16 << 10;

/// How tensors last went from one of this worker's devices to one of a peer's.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DevicePath {
    /// This worker's device.
    pub source: Device,
    /// The peer's.
    pub target: Device,
    /// The plug-in's name for the way that they took, or [`Self::STAGED`].
    pub path: &'static str,
    /// Why the plug-in's own way was not used, if it has one.
    pub reason: Option<String>,
}

impl DevicePath {
    /// Through host memory and the link.
    pub const STAGED: &str = "staged";
}

/// Names a message among those that go in one direction of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Waybill(pub(super) u64);

impl Waybill {
    pub(super) fn new(bound: Bound, call: u64) -> Self {
        Self(call << 1 | u64::from(bound == Bound::Back))
    }

    pub(super) fn of(header: &Header) -> Self {
        Self::new(header.bound(), header.call)
    }
}

/// The body of a `Parcel` frame.
#[derive(Serialize, Deserialize)]
struct Label {
    index: u8,
    /// The index of the message's last parcel.
    last: u8,
    device: Device,
    lens: Vec<usize>,
    /// With none, pieces follow.
    claim: Option<ByteBuf>,
}

/// The body of a `Piece` frame.
#[derive(Serialize, Deserialize)]
struct Piece {
    parcel: u8,
    number: usize,
    bytes: Tensor,
}

pub(super) struct Courier {
    state: Mutex<State>,
    window: Semaphore,
    /// The bytes of the messages among the departures.
    unsent: AtomicUsize,
}

#[derive(Default)]
struct State {
    closed: bool,
    routes: Vec<(&'static str, Option<Arc<dyn Route>>)>,
    departures: FxHashMap<Waybill, send::Departure>,
    arrivals: FxHashMap<Waybill, receive::Arrival>,
    paths: BTreeMap<(Device, Device), DevicePath>,
}

impl Courier {
    pub(super) fn new() -> Self {
        Self {
            state: Mutex::default(),
            window: Semaphore::new(WINDOW),
            unsent: AtomicUsize::new(0),
        }
    }

    #[inline]
    pub(super) fn backlog(&self) -> usize {
        self.unsent.load(Relaxed)
    }

    pub(super) fn paths(&self) -> Vec<DevicePath> {
        self.state.lock().paths.values().cloned().collect()
    }

    /// Drops all that is on its way.
    pub(super) fn close(&self) {
        let closed = State {
            closed: true,
            ..State::default()
        };
        let state = std::mem::replace(&mut *self.state.lock(), closed);
        let routes = state.routes.iter().filter_map(|(_, route)| route.as_ref());
        routes.for_each(|route| route.close());
    }
}

impl Session {
    /// The route of the plug-in that serves `device`, if it has one and the link has not ended.
    fn route(self: &Arc<Self>, device: Device) -> Option<Arc<dyn Route>> {
        let (converter, mut state) = (converter_of(device).ok()?, self.courier.state.lock());
        let kind = converter.kind();
        if let Some((_, route)) = state.routes.iter().find(|(known, _)| *known == kind) {
            return route.clone();
        } else if state.closed {
            return None;
        }
        let session = Arc::downgrade(self);
        let route = converter.route(Channel {
            peer: self.peer.info.name().into(),
            devices: self.hub.devices.of_kind(kind),
            send: Arc::new(move |note| {
                if let Some(session) = session.upgrade() {
                    session.signal(Frame::note(kind, note));
                }
            }),
        });
        state.routes.push((kind, route.clone()));
        route
    }
}
