//! Whole groups of real agents on one thread, in virtual time, under faults that a seed chooses.
//!
//! The agents join, call, pass references and shut down with the code that users run. Only what lies below
//! that is replaced, each at a check of [`is_on`]:
//!
//! - the clock is tokio's paused one, and an agent's runtime is the simulation's
//! - threads are tasks (`call::simulated`), and a spin is one look
//! - links have no sockets or handshake (`link::simulated`), and the [`store`] is in memory
//!
//! A run draws its [`faults`], starts a [`program`] on each [`host`], and writes a [`journal`], which is
//! then held to the [`invariants`].
//!
//! `TENSOR_RPC_SEEDS` chooses the runs, as in `0..100000`. A single number also prints that run's story.

mod director;
mod faults;
mod host;
mod invariants;
mod journal;
mod program;
mod store;
mod world;

use std::ops::Range;
use std::thread;

pub(crate) use self::host::{Host, Journey};
use self::journal::Journal;
pub(crate) use self::world::{is_on, millis, moment, one_in};
use crate::CallErrorKind::{Cancelled, NotMade};

const SEEDS: &str = "TENSOR_RPC_SEEDS";
/// The test stops early with more than these.
const MOST_FAILURES: usize = 20;

fn seeds() -> Range<u64> {
    let text = std::env::var(SEEDS).unwrap_or_else(|_| "0..200".to_owned());
    let number = |text: &str| -> u64 {
        let number = text.trim().parse();
        number.unwrap_or_else(|_| panic!("{SEEDS} must be a number, or a range such as 0..1000"))
    };
    match text.split_once("..") {
        Some((start, end)) => number(start)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

/// `None` after a panic. It has a new thread, so it inherits no thread-local state.
fn run(seed: u64, tells: bool) -> Option<Journal> {
    let thread = thread::Builder::new().name(format!("seed {seed}"));
    let run = thread.spawn(move || director::run(seed, tells));
    run.expect("a thread").join().ok()
}

#[test]
fn groups_keep_the_invariants_under_faults() {
    let (seeds, mut failed) = (seeds(), Vec::new());
    let (mut calls, mut values, mut faults) = (0, 0, 0);
    assert!(!seeds.is_empty(), "{SEEDS} is an empty range");
    for seed in seeds.clone() {
        match run(seed, seeds.end - seeds.start == 1) {
            Some(journal) => {
                calls += journal.calls.len();
                values += journal.values.len();
                faults += journal.faults.len();
            }
            None if failed.len() < MOST_FAILURES => failed.push(seed),
            None => break,
        }
    }
    assert!(
        failed.is_empty(),
        "the seeds {failed:?} failed; replay one with \
         `{SEEDS}={} cargo test -p rpc-core --lib simulation::groups -- --nocapture`",
        failed[0]
    );
    println!("seeds {seeds:?}: {calls} calls, {values} values, {faults} faults");
}

#[test]
fn a_value_whose_call_is_withdrawn_on_the_way_is_not_blamed_on_memory() {
    let journal = run(8157, false).expect("it passes");
    let mut errors =
        (journal.calls.iter()).filter_map(|call| call.ended.as_ref()?.1.as_ref().err());
    assert!(
        errors.any(|error| matches!(error.kind(), NotMade { cause, .. } if **cause == Cancelled))
    );
}

#[test]
fn a_seed_tells_the_same_story_each_time() {
    for seed in 0..10 {
        let story = || run(seed, false).expect("it passes").story;
        assert_eq!(story(), story(), "seed {seed}");
    }
}
