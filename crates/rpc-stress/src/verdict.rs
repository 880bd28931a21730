//! How any process fails the run: by a line in the output that they all share.

use std::fmt::Display;

use rpc_testkit::event;

const MARK: &str = "WRONG:";

/// Fails the run, and goes on.
pub(crate) fn wrong(what: impl Display) {
    // In one piece, so that no other process writes into the line.
    let line = format!("{MARK} {what}\n");
    eprint!("{line}");
    event::record(MARK);
}

pub(crate) fn has_failed() -> bool {
    event::count(MARK) > 0
}

/// The first line that tells of something wrong, or of a panic on any thread.
pub(crate) fn first_in(output: &str) -> Option<&str> {
    (output.lines()).find(|line| line.contains(MARK) || line.contains(" panicked at "))
}
