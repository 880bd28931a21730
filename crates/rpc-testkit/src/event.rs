//! Named counters that all of a scenario's processes share.
//!
//! They are files, so they tell what a handler did even when its link is cut or its process dead.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use crate::scenario::folder;
use crate::wait::{until, until_blocking};

fn path(name: &str) -> PathBuf {
    folder().join(format!("event {name}"))
}

/// Notes that `name` happened once more.
pub fn record(name: &str) {
    let file = File::options().create(true).append(true).open(path(name));
    file.and_then(|mut file| file.write_all(b"."))
        .expect("an event is written");
}

/// How often `name` has happened.
pub fn count(name: &str) -> usize {
    path(name).metadata().map_or(0, |file| file.len() as usize)
}

/// Waits until `name` has happened.
pub async fn seen(name: &str) {
    seen_times(name, 1).await;
}

/// Waits until `name` has happened at least `times` times.
pub async fn seen_times(name: &str, times: usize) {
    until(&format!("{name:?} {times} times"), || count(name) >= times).await;
}

/// [`seen`] for code that may block its thread.
pub fn seen_blocking(name: &str) {
    until_blocking(name, || count(name) > 0);
}
