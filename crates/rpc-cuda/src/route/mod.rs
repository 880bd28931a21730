//! The ways to a peer's GPU that avoid the host: within this process, and by CUDA IPC.
//!
//! The two ends of a link greet each other when either first has something to push. What neither way
//! can carry is declined, with the reason, and goes through the host.

mod arena;
mod beacon;
mod job;
mod loan;
mod local;
mod note;
mod outlet;
mod segment;

use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, LazyLock, OnceLock, Weak};

use parking_lot::Mutex;
use rpc_core::device::{Channel, DeviceError, Extent, Pending, PushDone, Route};
use rpc_core::{Device, Storage};

use self::arena::Arenas;
use self::job::Job;
use self::local::Mailbox;
use self::note::{Hello, Nonce, Note, Notes};
use self::outlet::Outlets;
use crate::Result;
use crate::driver::{Driver, Uuid};
use crate::lane::SUPPLY;
use crate::settings::{IPC, Settings};

/// The open routes of this process. A peer whose route is among them is in this process.
static ROUTES: Mutex<BTreeMap<Nonce, Weak<CudaRoute>>> = Mutex::new(BTreeMap::new());

fn routes() -> Vec<Arc<CudaRoute>> {
    ROUTES.lock().values().filter_map(Weak::upgrade).collect()
}

/// Asks peers for the unused parts of their arenas on `device`, and says whether there were any to ask.
pub(crate) fn shrink(device: Device) -> bool {
    let asked = routes().into_iter().filter(|it| it.arenas.shrink(device));
    asked.count() > 0
}

/// The room in peers' arenas that pushes from `source` hold.
pub(crate) fn taken_in_peers(source: Device) -> usize {
    routes().iter().map(|it| it.outlets.taken(source)).sum()
}

/// The same for all processes on one running kernel. It is empty if the system does not tell.
pub(crate) fn boot_id() -> &'static str {
    static ID: LazyLock<String> = LazyLock::new(|| {
        std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
    });
    ID.trim()
}

fn misbehaved(what: &str) -> DeviceError {
    DeviceError::Failed(format!("the peer {what}"))
}

pub(crate) struct CudaRoute {
    this: Weak<Self>,
    name: Nonce,
    notes: Notes,
    ipc: bool,
    peer: OnceLock<Peer>,
    greeting: Mutex<Greeting>,
    mailbox: Arc<Mailbox>,
    arenas: Arc<Arenas>,
    outlets: Arc<Outlets>,
}

/// Where the other end is.
enum Peer {
    SameProcess(Arc<Mailbox>),
    /// With its GPUs, by their ordinals there.
    SameHost(BTreeMap<u32, Uuid>),
    /// With the reason.
    OutOfReach(String),
}

impl Peer {
    /// `ipc` is this worker's setting.
    fn in_another_process(hello: Hello, ipc: bool) -> Self {
        let turned_off = |whose| Self::OutOfReach(format!("{} is off for {whose}", IPC.variable));
        if hello.boot_id != boot_id() {
            Self::OutOfReach("the peer is on another host".to_owned())
        } else if !ipc {
            turned_off("this worker")
        } else if !hello.ipc {
            turned_off("the peer")
        } else {
            Self::SameHost(hello.gpus)
        }
    }
}

#[derive(Default)]
struct Greeting {
    sent: bool,
    closed: bool,
    /// Pushes that wait for the peer's greeting.
    waiting: Vec<Job>,
}

impl CudaRoute {
    pub(crate) fn new(channel: Channel, settings: Settings) -> Arc<Self> {
        let (name, notes) = (rpc_core::store::nonce(), Notes(channel));
        let route = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            name,
            ipc: settings.ipc,
            peer: OnceLock::new(),
            greeting: Mutex::default(),
            mailbox: Arc::default(),
            arenas: Arenas::new(notes.clone(), settings.arena_size),
            outlets: Outlets::new(notes.clone()),
            notes,
        });
        ROUTES.lock().insert(name, Arc::downgrade(&route));
        route
    }

    fn greet(&self, greeting: &mut Greeting) {
        if mem::replace(&mut greeting.sent, true) {
            return;
        }
        let identify = |device: &Device| {
            let uuid = Driver::get().and_then(|driver| driver.uuid(*device));
            Some((device.index(), uuid.ok()?))
        };
        self.notes.send(&Note::Hello(Hello {
            route: self.name,
            boot_id: boot_id().to_owned(),
            ipc: self.ipc,
            gpus: self.notes.0.devices().iter().filter_map(identify).collect(),
        }));
    }

    fn meet(&self, hello: Hello) -> Result<()> {
        let twin = ROUTES.lock().get(&hello.route).and_then(Weak::upgrade);
        let peer = match twin {
            Some(twin) => Peer::SameProcess(twin.mailbox.clone()),
            None => Peer::in_another_process(hello, self.ipc),
        };
        let mut greeting = self.greeting.lock();
        // Before any push can see the peer, since no other note may precede the greeting.
        self.greet(&mut greeting);
        (self.peer.set(peer)).map_err(|_| misbehaved("sent a second greeting"))?;
        let waiting = mem::take(&mut greeting.waiting);
        drop(greeting);
        if let Some(route) = self.this.upgrade().filter(|_| !waiting.is_empty()) {
            SUPPLY.run(move || waiting.into_iter().for_each(|job| route.start(job)));
        }
        Ok(())
    }

    fn start(&self, job: Job) {
        match self.peer.get() {
            Some(Peer::SameProcess(mailbox)) => local::push(job, mailbox),
            Some(Peer::SameHost(gpus)) => self.outlets.push(job, gpus),
            Some(Peer::OutOfReach(reason)) => job.decline(reason.clone()),
            None => job.detach(|job| {
                let mut greeting = self.greeting.lock();
                if self.peer.get().is_some() {
                    drop(greeting);
                    self.start(job);
                } else if !greeting.closed {
                    greeting.waiting.push(job);
                    self.greet(&mut greeting);
                }
            }),
        }
    }
}

impl Route for CudaRoute {
    fn push(&self, extents: Vec<Extent>, target: Device, done: PushDone) {
        if let Some(job) = Job::new(extents, target, done) {
            self.start(job);
        }
    }

    fn claim(&self, claim: &[u8], device: Device, lens: &[usize]) -> Result<Vec<Storage>> {
        match self.peer.get() {
            Some(Peer::SameProcess(_)) => self.mailbox.claim(claim, device, lens),
            Some(Peer::SameHost(_)) => self.arenas.claim(claim, device, lens),
            _ => Err(misbehaved("sent a claim, though it shares no memory")),
        }
    }

    fn rehouse(&self, claimed: &[Storage]) -> Option<Pending<Vec<Storage>>> {
        self.arenas.rehouse(claimed)
    }

    fn note(&self, note: &[u8]) -> Result<()> {
        let shares_memory = matches!(self.peer.get(), Some(Peer::SameHost(_)));
        match Note::decode(note)? {
            Note::Hello(hello) => self.meet(hello),
            Note::ToArena(request) if shares_memory => self.arenas.hear(request),
            Note::ToOutlet(news) if shares_memory => self.outlets.hear(news),
            _ => Err(misbehaved("spoke of arenas, though it shares no memory")),
        }
    }

    fn close(&self) {
        ROUTES.lock().remove(&self.name);
        let closed = Greeting {
            closed: true,
            ..Greeting::default()
        };
        let greeting = mem::replace(&mut *self.greeting.lock(), closed);
        drop(greeting);
        self.mailbox.close();
        self.arenas.close();
        self.outlets.close();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_shared_only_on_one_host_and_if_both_sides_allow_it() {
        let obstacle = |boot_id: &str, ours, theirs| {
            let hello = Hello {
                route: Nonce::default(),
                boot_id: boot_id.to_owned(),
                ipc: theirs,
                gpus: BTreeMap::new(),
            };
            match Peer::in_another_process(hello, ours) {
                Peer::OutOfReach(reason) => Some(reason),
                _ => None,
            }
        };
        assert_eq!(obstacle(boot_id(), true, true), None);
        for (boot_id, ours, theirs, reason) in [
            ("another", true, true, "on another host"),
            ("another", false, false, "on another host"),
            (boot_id(), false, true, "off for this worker"),
            (boot_id(), true, false, "off for the peer"),
        ] {
            assert!(obstacle(boot_id, ours, theirs).unwrap().ends_with(reason));
        }
    }
}
