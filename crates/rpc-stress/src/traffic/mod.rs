//! The inside of a busy worker, and the functions by which the driver steers it.

mod errand;
mod functions;
mod label;
mod life;

use std::sync::LazyLock;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use rpc_core::function;
use rpc_testkit::{event, own_agent};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval};

use self::errand::Errand;
use self::life::LIFE;
pub(crate) use self::life::NUMBER;

/// Bounds the memory of calls that pile up before a frozen worker.
const MOST_ERRANDS: usize = 128;

/// Asks the running traffic for surges. Dropping it ends the traffic.
static SURGES: Mutex<Option<mpsc::UnboundedSender<()>>> = Mutex::new(None);

/// The event of a life whose traffic has ended, with every call.
pub(crate) fn quiet(life: u32) -> String {
    format!("life {life} is quiet")
}

/// The event of a life whose graceful shutdown has ended.
pub(crate) fn left(life: u32) -> String {
    format!("life {life} has left")
}

/// Starts so many errands a second, until `rest` or until the agent stops.
#[function]
async fn begin(seed: u64, rate: u32) {
    let (sender, mut surges) = mpsc::unbounded_channel();
    *SURGES.lock() = Some(sender);
    tokio::spawn(async move {
        let (agent, mut random) = (own_agent(), Rng::with_seed(seed));
        let mut errand = || Errand {
            agent: agent.clone(),
            random: random.fork(),
        };
        let (mut events, mut errands) = (agent.events(), JoinSet::new());
        let mut ticks = interval(Duration::from_secs(1) / rate);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        loop {
            let has_room = errands.len() < MOST_ERRANDS;
            tokio::select! {
                _ = ticks.tick(), if has_room => drop(errands.spawn(errand().any())),
                surge = surges.recv() => match surge {
                    Some(()) => drop(errands.spawn(errand().surge())),
                    None => break,
                },
                event = events.next() => if event.is_none() { break },
                Some(_) = errands.join_next() => {}
            }
        }
        errands.join_all().await;
        event::record(&quiet(LIFE.number));
    });
}

#[function]
async fn surge() {
    // The traffic has ended only if the agent has just stopped.
    let _ = SURGES.lock().as_ref().map(|surges| surges.send(()));
}

#[function]
async fn rest() {
    SURGES.lock().take();
}

/// Starts a graceful shutdown, while calls are still under way.
#[function]
async fn leave() {
    SURGES.lock().take();
    tokio::spawn(async {
        // It fails if the group has declared this worker dead meanwhile.
        let _ = own_agent().shutdown().await;
        event::record(&left(LIFE.number));
    });
}

/// Drops the tensors and references that are kept. Says how many values the worker still owns.
#[function]
fn let_go() -> usize {
    LIFE.let_go();
    own_agent().owned_values()
}

/// The bytes that the allocator has handed out. Unlike resident memory, they show a leak of any size.
#[function]
#[allow(unsafe_code)]
fn heap() -> usize {
    // So that these belong to the first reading.
    LazyLock::force(&LIFE);
    LazyLock::force(&label::SOURCE);
    // SAFETY: it only reads the allocator's counters, under its locks.
    let counters = unsafe { libc::mallinfo2() };
    counters.uordblks + counters.hblkhd
}
