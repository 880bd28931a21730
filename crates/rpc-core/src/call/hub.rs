//! The state that an agent's threads, calls and handlers share.

use std::any::{Any, TypeId};
use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use tracing::Span;

use super::devices::Devices;
use super::handlers::Handlers;
use super::inbox::Inbox;
use super::lease::Leases;
use super::refs::Refs;
use super::roll::Roll;
use super::session::{LinkStatus, Session};
use super::slot::Slot;
use super::spin::Patience;
use super::watch::Watch;
use crate::device::{Assignment, DeviceMap};
use crate::error::CallErrorKind;
use crate::id::{Seat, WorkerInfo, WorkerKey};
use crate::link::{Endpoint, Ticket, Tower};
use crate::memory::fork;
use crate::observe::Observer;
use crate::peer::{Note, Outbox, Pulse, Silence, Standing};
use crate::settings::Settings;
use crate::wire::Frame;

/// What the user gave the builder for handlers: one value of each type.
pub(crate) type States = FxHashMap<TypeId, Box<dyn Any + Send + Sync>>;

/// What a hub is made from.
pub(crate) struct Parts {
    pub(crate) settings: Settings,
    /// By seat.
    pub(crate) workers: Vec<(WorkerInfo, Assignment)>,
    pub(crate) own_seat: Seat,
    /// Stands for this run of the group.
    pub(crate) group: u64,
    pub(crate) is_elastic: bool,
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) states: States,
    /// What gives log lines the worker's name.
    pub(crate) span: Span,
    /// Where async handlers go on once they have had to wait.
    pub(crate) user_runtime: Handle,
    pub(crate) notes: mpsc::UnboundedSender<(Seat, Note)>,
}

pub(crate) struct Hub {
    pub(super) settings: Settings,
    pub(super) own_seat: Seat,
    pub(super) roll: Roll,
    pub(super) endpoint: Arc<Endpoint>,
    states: States,
    pub(super) observer: Arc<Observer>,
    pub(super) devices: Devices,
    pub(super) refs: Refs,
    /// The agent's own runtime, which runs no user code.
    pub(super) runtime: Handle,
    pub(super) user_runtime: Handle,
    pub(super) handlers: Handlers,
    pub(super) leases: Leases,
    pub(super) watch: Watch,
    pub(super) notes: mpsc::UnboundedSender<(Seat, Note)>,
    /// Set once the group is known to be done, to the workers that it lost.
    pub(crate) verdict: OnceLock<Vec<Seat>>,
    /// Whether the program has asked for graceful shutdown.
    pub(crate) has_arrived: AtomicBool,
    /// Set before the peers are told that the hub stops, and `stopped` after.
    pub(super) stopping: AtomicBool,
    pub(super) stopped: OnceLock<()>,
    /// Told when the hub stops, or any peer's link or standing changes.
    pub(crate) changed: Notify,
    /// How many a binding has; see [`crate::binding::Chore`].
    pub(crate) chores: AtomicUsize,
    generation: usize,
}

pub(super) struct Peer {
    pub(super) seat: Seat,
    pub(super) info: WorkerInfo,
    /// The smaller of the two workers' limits.
    pub(super) max_message_size: usize,
    pub(super) assignment: Assignment,
    /// For the results of its calls that bring no map of their own.
    pub(super) map_back: DeviceMap,
    pub(super) state: Mutex<PeerState>,
    pub(super) inbox: Mutex<Inbox>,
    /// Held while a link is being offered or accepted, so that two dials do not make two links.
    pub(super) turn: tokio::sync::Mutex<()>,
    /// Told when `ready` may have a new answer.
    pub(super) changed: Notify,
    pub(super) patience: Patience,
    /// Whether the peer has sent anything or opened a link since the last heartbeat.
    pub(super) heard: AtomicBool,
}

pub(super) struct PeerState {
    pub(super) outbox: Outbox<Frame, Slot, Ticket>,
    pub(super) session: Option<Arc<Session>>,
    pub(super) standing: Standing,
    /// Whether our own agent has stopped.
    pub(super) stopped: bool,
    /// Whether it has said that it leaves, and so takes only calls that are nested in others.
    pub(super) leaving: bool,
    pub(super) silence: Silence,
    /// Whether it counts as dead only because it has declared this worker dead.
    pub(super) shuns: bool,
    pub(super) dialling: bool,
    /// Whether dialling goes on after any error, until there is a link or the peer counts as dead.
    pub(super) insists: bool,
    /// The name of the last link.
    pub(super) last_link: u64,
    /// Why the last link or dial ended.
    pub(super) trouble: String,
    /// How many dials have given up with the peer not known to be dead.
    pub(super) failed_dials: u64,
    /// Whether someone waits on `Peer::changed` for credit.
    pub(super) wants_credit: bool,
}

impl PeerState {
    /// What every call to the peer fails with from now on, if anything.
    #[inline]
    pub(super) fn refusal(&self) -> Option<CallErrorKind> {
        if self.stopped {
            Some(CallErrorKind::ShutDown)
        } else {
            self.standing.refusal()
        }
    }
}

impl Peer {
    pub(super) fn new(
        seat: Seat,
        (info, assignment): (WorkerInfo, Assignment),
        settings: &Settings,
        endpoint: &Endpoint,
    ) -> Self {
        let state = PeerState {
            outbox: Outbox::new(settings.call_window, settings.call_queue),
            session: None,
            standing: Standing::Present,
            stopped: false,
            leaving: false,
            silence: Silence::default(),
            shuns: false,
            dialling: false,
            insists: false,
            last_link: 0,
            trouble: String::new(),
            failed_dials: 0,
            wants_credit: false,
        };
        Self {
            max_message_size: settings
                .max_message_size
                .min(endpoint.contact(seat).max_message_size as usize),
            seat,
            info,
            map_back: assignment.from.inverse(),
            assignment,
            state: Mutex::new(state),
            inbox: Mutex::default(),
            turn: tokio::sync::Mutex::default(),
            changed: Notify::new(),
            patience: Patience::default(),
            heard: AtomicBool::new(false),
        }
    }

    #[inline]
    pub(super) fn session(&self) -> Option<Arc<Session>> {
        self.state.lock().session.clone()
    }
}

impl Hub {
    /// Starts the I/O thread. Call it on the agent's own runtime.
    pub(crate) fn start(parts: Parts) -> io::Result<Arc<Self>> {
        let Parts {
            settings,
            workers,
            own_seat,
            group,
            is_elastic,
            endpoint,
            states,
            span,
            user_runtime,
            notes,
        } = parts;
        let own = workers[own_seat.index()].0.clone();
        let observer = Observer::new(&settings, own, group, span)?;
        let (tower, bells) = Tower::new()?;
        fork::watch();
        let peer = |(seat, worker)| Arc::new(Peer::new(seat, worker, &settings, &endpoint));
        let hub = Arc::new(Self {
            refs: Refs::new(group, own_seat, user_runtime.clone()),
            devices: Devices::new(&workers[own_seat.index()].1.devices),
            roll: Roll::new((0..).map(Seat).zip(workers).map(peer).collect(), is_elastic),
            handlers: Handlers::new(&settings),
            leases: Leases::new(tower.clone()),
            watch: Watch::new(tower, Pulse::within(settings.heartbeat_timeout)),
            settings,
            own_seat,
            endpoint,
            states,
            runtime: Handle::current(),
            user_runtime,
            notes,
            verdict: OnceLock::new(),
            observer,
            has_arrived: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
            stopped: OnceLock::new(),
            changed: Notify::new(),
            chores: AtomicUsize::new(0),
            generation: fork::generation(),
        });
        hub.start_watch(bells)?;
        hub.link_to_self();
        Ok(hub)
    }

    /// In a forked child the hub's threads are gone and its locks may be held, so it must be left alone.
    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.generation != fork::generation()
    }

    pub(crate) fn info(&self) -> &WorkerInfo {
        &self.own().info
    }

    pub(crate) fn own_seat(&self) -> Seat {
        self.own_seat
    }

    pub(super) fn own(&self) -> &Peer {
        self.at(self.own_seat)
    }

    pub(crate) fn assignment(&self, key: WorkerKey<'_>) -> Option<&Assignment> {
        self.peer(key).map(|peer| &peer.assignment)
    }

    pub(crate) fn language_of(&self, worker: Seat) -> &str {
        &self.endpoint.contact(worker).language
    }

    pub(crate) fn link_status(&self, key: WorkerKey<'_>) -> Option<LinkStatus> {
        Some(
            self.peer(key)
                .filter(|_| !self.is_inherited())?
                .session()?
                .status(),
        )
    }

    /// The value of this type that the builder was given, or that the agent keeps for itself.
    pub(crate) fn state<T: Any>(&self) -> Option<&T> {
        self.states.get(&TypeId::of::<T>())?.downcast_ref()
    }

    pub(crate) fn call_timeout(&self) -> Duration {
        self.settings.call_timeout
    }

    /// A timer on the agent's own runtime, which can be awaited anywhere. It also ends with that runtime.
    pub(crate) fn sleep(&self, time: Duration) -> impl Future<Output = ()> + Send + use<> {
        let mut timer = JoinSet::new();
        timer.spawn_on(async move { tokio::time::sleep(time).await }, &self.runtime);
        async move { drop(timer.join_next().await) }
    }

    pub(crate) fn runtime(&self) -> &Handle {
        &self.runtime
    }

    /// A worker that this one has yet to hear of is present.
    pub(crate) fn standing(&self, worker: Seat) -> Standing {
        let peer = self.peer(WorkerKey::Seat(worker));
        peer.map(|peer| peer.state.lock().standing.clone())
            .unwrap_or_default()
    }

    /// How many calls this worker has made and served, if all of them have ended.
    pub(crate) fn tally(&self) -> Option<u64> {
        let of_peer = |peer: &Arc<Peer>| {
            let served = peer.inbox.lock().tally()?;
            let state = peer.state.lock();
            (state.outbox.len() == 0).then(|| served + state.outbox.total())
        };
        let tally: Option<u64> = self.peers().iter().map(of_peer).sum();
        tally.filter(|_| self.has_no_letters() && self.chores.load(SeqCst) == 0)
    }
}
