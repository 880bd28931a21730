//! Log lines: the worker's name on each, and the subscriber that prints them.

use std::cell::RefCell;
use std::io::{self, IsTerminal};

use tracing::Span;
use tracing::level_filters::LevelFilter;
use tracing::span::EnteredSpan;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::error::JoinError;
use crate::settings;

/// These would bury the lines that were asked for.
const TALKATIVE: [&str; 5] = ["h2", "hyper", "hyper_util", "tonic", "tower"];

/// Prints log lines to standard error, at the level of `TENSOR_RPC_LOG` or else from `warn` up.
///
/// It does nothing if the program has a `tracing` subscriber already.
pub fn log_to_stderr() -> Result<(), JoinError> {
    install(settings::log_level(std::env::var_os)?.unwrap_or(LevelFilter::WARN));
    Ok(())
}

/// As [`log_to_stderr`], if the variable is set.
pub(crate) fn log_if_asked() -> Result<(), JoinError> {
    settings::log_level(std::env::var_os).map(|level| level.into_iter().for_each(install))
}

fn install(level: LevelFilter) {
    let quiet = TALKATIVE.map(|target| (target, level.min(LevelFilter::WARN)));
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal());
    let filter = Targets::new().with_default(level).with_targets(quiet);
    // It fails only if there is a subscriber, which then decides.
    let _ = tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(filter).with(lines),
    );
}

/// It has the highest level, so that it shows wherever a line does.
pub(crate) fn worker_span(name: &str) -> Span {
    tracing::error_span!(target: "rpc_core", parent: None, "worker", name)
}

/// Enters `span` on this thread, until it is called with none.
pub(crate) fn enter_for_good(span: Option<&Span>) {
    thread_local!(static ENTERED: RefCell<Option<EnteredSpan>> = const { RefCell::new(None) });
    ENTERED.set(span.cloned().map(Span::entered));
}
