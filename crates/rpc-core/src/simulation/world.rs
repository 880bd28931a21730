//! The state of the run on this thread: its clock, its dice and its machines.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::host::Machine;
use super::journal::Journal;
use crate::clock::Moment;

/// Since the run began.
pub(super) type Time = Duration;

pub(super) struct World {
    dice: fastrand::Rng,
    pub(super) machines: Vec<Machine>,
    /// The most that a frame or a request to the store takes, where nothing is in its way.
    pub(super) most_latency: u64,
    pub(super) store_down_until: Time,
    pub(super) journal: Journal,
    /// Whether the story is printed as it goes.
    tells: bool,
}

thread_local! {
    static START: Cell<Option<Instant>> = const { Cell::new(None) };
    static WORLD: RefCell<Option<World>> = const { RefCell::new(None) };
}

/// Call it on a runtime whose clock is paused.
pub(super) fn begin(seed: u64, tells: bool) {
    let mut dice = fastrand::Rng::with_seed(seed);
    START.set(Some(Instant::now()));
    WORLD.set(Some(World {
        most_latency: [1, 5, 30][dice.usize(..3)],
        dice,
        machines: Vec::new(),
        store_down_until: Time::ZERO,
        journal: Journal::default(),
        tells,
    }));
}

pub(super) fn with<T>(act: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(|world| act(world.as_mut().expect("a run has begun")))
}

/// Whether this thread runs a simulation.
pub(crate) fn is_on() -> bool {
    START.get().is_some()
}

pub(super) fn now() -> Time {
    START.get().expect("a run has begun").elapsed()
}

/// It is so late that nothing which other tests have noted by the real clock still holds.
pub(crate) fn moment() -> Moment {
    Moment(1 << 60) + now()
}

/// Waits for a time that may be put off meanwhile.
pub(super) async fn wait_out(until: impl Fn(&World) -> Time) {
    while let Some(left) = with(|world| until(world)).checked_sub(now())
        && !left.is_zero()
    {
        sleep(left).await;
    }
}

pub(super) fn below(bound: usize) -> usize {
    with(|world| world.dice.usize(..bound))
}

pub(crate) fn one_in(cases: usize) -> bool {
    below(cases) == 0
}

pub(super) fn one_of<T: Clone>(choices: &[T]) -> T {
    choices[below(choices.len())].clone()
}

pub(crate) fn millis(range: Range<u64>) -> Duration {
    Duration::from_millis(with(|world| world.dice.u64(range)))
}

pub(super) fn latency() -> Duration {
    millis(0..with(|world| world.most_latency) + 1)
}

pub(super) fn tell(line: std::fmt::Arguments<'_>) {
    let line = format!("{:>7} ms  {line}", now().as_millis());
    with(|world| {
        if world.tells {
            println!("{line}");
        }
        world.journal.story.push(line);
    });
}
