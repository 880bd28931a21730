//! The course of a run: workers join and work under faults, and shut down at once or after a calm.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use rpc_store::{MemoryStore, Secret};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::faults::{Fault, LIMIT, MOST_FAULTS};
use super::host::Machine;
use super::journal::{self, Journal};
use super::program::{Actor, Pocket};
use super::store::DistantStore;
use super::world::{self, below, millis, now, one_in, one_of, tell};
use super::{Host, invariants};
use crate::binding::{Introduction, introduce};
use crate::call::Hub;
use crate::id::Seat;
use crate::peer::Standing;
use crate::{Agent, AgentBuilder, ShutdownError, Transport, WorkerInfo};

/// No sound run comes near it.
const FOR_EVER: Duration = Duration::from_secs(600);
const SHORT_QUEUE: usize = 2000;

struct Director {
    size: usize,
    is_elastic: bool,
    /// Whether workers may be lost.
    is_harsh: bool,
    /// A narrow one keeps calls waiting for credit, and a short queue refuses some.
    window: usize,
    queue: usize,
    store: MemoryStore,
    may_shut_down: CancellationToken,
    programs: TaskTracker,
}

/// Panics if the run breaks an invariant.
pub(super) fn run(seed: u64, tells: bool) -> Journal {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build();
    runtime.expect("a runtime").block_on(async {
        world::begin(seed, tells);
        fail_with_any_task();
        let director = Arc::new(Director::draw());
        let ended = timeout(FOR_EVER, director.direct()).await;
        assert!(ended.is_ok(), "the run hangs");
        invariants::check_journal(director.is_elastic, director.queue == SHORT_QUEUE);
        eventually(invariants::agents_are_freed).await;
        assert!(!HAS_PANICKED.get(), "a task has panicked");
        journal::with(|journal| journal.clone())
    })
}

thread_local!(static HAS_PANICKED: Cell<bool> = const { Cell::new(false) });

/// Both tokio and the agents catch panics, so they are noted as they start.
fn fail_with_any_task() {
    static HOOK: std::sync::Once = std::sync::Once::new();
    HOOK.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            HAS_PANICKED.set(true);
            report(panic);
        }));
    });
}

/// Waits for a check to pass, for long enough that one death after another can be noticed.
async fn eventually(check: impl Fn() -> Result<(), String>) {
    let (began, mut pause) = (now(), Duration::from_millis(10));
    while let Err(problem) = check() {
        assert!(now() < began + 5 * LIMIT, "{problem}");
        sleep(pause).await;
        pause += pause / 2;
    }
}

impl Director {
    fn draw() -> Self {
        let director = Self {
            size: 2 + below(3),
            is_elastic: one_in(3),
            is_harsh: one_in(2),
            window: one_of(&[1, 2000, 1 << 20]),
            queue: one_of(&[SHORT_QUEUE, 1 << 30]),
            store: MemoryStore::new(),
            may_shut_down: CancellationToken::new(),
            programs: TaskTracker::new(),
        };
        let Self {
            size,
            is_elastic,
            window,
            ..
        } = director;
        tell(format_args!(
            "{size} workers, elastic {is_elastic}, window {window}"
        ));
        director
    }

    async fn direct(self: &Arc<Self>) {
        (0..self.size).for_each(|rank| self.start(rank));
        let has_calm = one_in(2);
        if !has_calm {
            self.may_shut_down.cancel();
        }
        self.do_harm(1200).await;
        if has_calm {
            self.calm().await;
            self.may_shut_down.cancel();
            // A shutdown with no calls left takes a few round trips.
            self.do_harm(10 * world::with(|world| world.most_latency))
                .await;
        }
        self.programs.close();
        self.programs.wait().await;
    }

    /// Lets faults strike within so many milliseconds, and waits until they are over.
    async fn do_harm(self: &Arc<Self>, within: u64) {
        let fault = async |_| {
            sleep(millis(0..within)).await;
            let fault = Fault::draw(self.is_harsh);
            sleep(fault.strike()).await;
            let victim = fault.victim().filter(|_| self.is_elastic && one_in(2));
            if let Some(rank) = victim.and_then(Host::last_of_its_rank) {
                self.start(rank);
            }
        };
        join_all((0..below(MOST_FAULTS + 1)).map(fault)).await;
    }

    async fn calm(&self) {
        let is_done = |machine: &mut Machine| {
            machine.life.is_idle || machine.program.as_ref().is_some_and(|it| it.is_finished())
        };
        let mut pause = Duration::from_millis(50);
        while !Host::all().into_iter().all(|host| host.with(is_done)) {
            sleep(pause).await;
            pause += pause / 4;
        }
        tell(format_args!("calm"));
        eventually(invariants::calls_are_over).await;
        let hubs = Host::all().into_iter().filter_map(Host::hub);
        hubs.for_each(|hub| Pocket::close(&hub));
        eventually(invariants::values_are_freed).await;
        eventually(invariants::members_agree).await;
    }

    fn start(self: &Arc<Self>, rank: usize) {
        let host = Host::new(rank);
        let program = self.programs.spawn(self.clone().program(host));
        host.with(|machine| machine.program = Some(program.abort_handle()));
    }

    fn builder(&self, host: Host) -> AgentBuilder {
        let rank = host.with(|machine| machine.rank);
        let introduction = Introduction {
            language: host.language(),
            agreement: None,
        };
        introduce(Agent::builder(&format!("w{rank}")), introduction)
            .store(Arc::new(DistantStore(host, self.store.clone())))
            .secret(Secret::new("simulation").expect("it is not empty"))
            .transports([Transport::Local])
            .elastic(self.is_elastic)
            .rank(rank as u32)
            .join_timeout(4 * LIMIT)
            .heartbeat_timeout(LIMIT)
            .call_window(self.window)
            .call_queue(self.queue)
            .state(Pocket::new())
    }

    async fn program(self: Arc<Self>, host: Host) {
        host.pause(millis(0..100)).await;
        let joined = match self.is_elastic {
            true => self.builder(host).join().await,
            false => self.builder(host).world_size(self.size as u32).join().await,
        };
        let outcome = joined.as_ref().map(drop).map_err(ToString::to_string);
        tell(format_args!("{host:?} has joined: {:?}", outcome.is_ok()));
        host.with(|machine| machine.life.joined = Some(outcome));
        let Ok(agent) = joined else { return };
        host.with(|machine| machine.hub = Arc::downgrade(agent.hub()));
        tokio::spawn(observe(host, agent.hub().clone()));

        let (actor, mut waits) = (Actor::new(agent.hub(), None), JoinSet::new());
        for _ in 0..below(6) {
            host.pause(millis(0..200)).await;
            (0..one_of(&[1, 1, 2, 6])).for_each(|_| drop(waits.spawn(actor.act())));
        }
        if !self.may_shut_down.is_cancelled() {
            while waits.join_next().await.is_some() {}
            host.with(|machine| machine.life.is_idle = true);
            self.may_shut_down.cancelled().await;
        }

        host.pause(world::latency()).await;
        tell(format_args!("{host:?} arrives"));
        host.with(|machine| machine.life.arrived = Some(now()));
        let outcome = agent.shutdown().await;
        tell(format_args!("{host:?} has shut down: {outcome:?}"));
        // Only a fixed group reports any, and there an id is a seat.
        let host_of = |lost: &WorkerInfo| Host::at(agent.hub(), Seat(lost.id().0));
        let lost = match outcome {
            Ok(()) => Some(Vec::new()),
            Err(ShutdownError::Lost { workers, .. }) => Some(workers.iter().map(host_of).collect()),
            Err(ShutdownError::Stopped) => None,
        };
        host.with(|machine| machine.life.lost = lost);
        waits.join_all().await;
    }
}

/// Notes whom an agent declares dead, and when it stops.
async fn observe(host: Host, hub: Arc<Hub>) {
    host.with(|machine| machine.life.first_observed = Some(now()));
    hub.until(|| {
        for seat in (0..hub.seats() as u32).map(Seat) {
            if let Standing::Dead(reason) = hub.standing(seat)
                && let dead = Host::at(&hub, seat)
                && !host.life().deaths.contains_key(&dead)
            {
                tell(format_args!("{host:?} declares {dead:?} dead: {reason}"));
                host.with(|machine| machine.life.deaths.insert(dead, (now(), reason)));
            }
        }
        hub.is_stopped()
    })
    .await;
    tell(format_args!("{host:?} stops"));
    host.with(|machine| machine.life.stopped = Some(now()));
    Pocket::close(&hub);
}
