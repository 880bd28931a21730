//! What has really happened in a run, as no single worker can know it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Host;
use super::faults::Fault;
use super::world::{self, Time, now, tell};
use crate::CallError;

#[derive(Clone, Default)]
pub(super) struct Journal {
    pub(super) faults: Vec<(Time, Fault)>,
    pub(super) calls: Vec<Call>,
    /// The numbers of the calls, as their handlers started.
    pub(super) starts: Vec<usize>,
    pub(super) values: Vec<Value>,
    pub(super) story: Vec<String>,
}

/// One life of a worker.
#[derive(Clone, Default)]
pub(super) struct Life {
    pub(super) joined: Option<Result<(), String>>,
    /// When its `join` ended. What it has declared before then counts as of that time.
    pub(super) first_observed: Option<Time>,
    /// Whether its program has nothing left to do but to shut down.
    pub(super) is_idle: bool,
    pub(super) arrived: Option<Time>,
    pub(super) crashed: Option<Time>,
    pub(super) quit: Option<Time>,
    pub(super) stopped: Option<Time>,
    /// The workers that its graceful shutdown has reported as lost.
    pub(super) lost: Option<Vec<Host>>,
    /// When and why it has declared others dead.
    pub(super) deaths: BTreeMap<Host, (Time, String)>,
}

#[derive(Clone, Debug)]
pub(super) struct Call {
    pub(super) number: usize,
    pub(super) caller: Host,
    pub(super) callee: Host,
    /// The call whose handler has made it.
    pub(super) parent: Option<usize>,
    /// The value that it is a method of.
    pub(super) target: Option<usize>,
    pub(super) sent: Time,
    pub(super) timeout: Option<Duration>,
    /// Whether it was detached from the start.
    pub(super) is_detached: bool,
    /// `None` if its caller has stopped waiting.
    pub(super) ended: Option<(Time, Result<(), CallError>)>,
    /// When its handler ended, and whether that was by returning.
    pub(super) served: Option<(Time, bool)>,
}

#[derive(Clone, Debug)]
pub(super) struct Value {
    pub(super) owner: Host,
    /// Until when each worker that has had a reference held it.
    pub(super) holders: BTreeMap<Host, Time>,
    pub(super) freed: Option<Time>,
}

impl Life {
    /// When it crashed or quit.
    pub(super) fn ended_badly(&self) -> Option<Time> {
        self.crashed.into_iter().chain(self.quit).min()
    }

    /// When it ended, in any way.
    pub(super) fn gone(&self) -> Option<Time> {
        self.ended_badly().into_iter().chain(self.stopped).min()
    }
}

impl Journal {
    pub(super) fn add_value(&mut self, owner: Host) -> usize {
        let (holders, freed) = Default::default();
        self.values.push(Value {
            owner,
            holders,
            freed,
        });
        self.values.len() - 1
    }
}

pub(super) fn with<T>(act: impl FnOnce(&mut Journal) -> T) -> T {
    world::with(|world| act(&mut world.journal))
}

/// A handler under way.
pub(super) struct Serving {
    call: usize,
    has_returned: bool,
}

impl Serving {
    pub(super) fn begin(call: usize) -> Self {
        tell(format_args!("call {call} starts"));
        with(|journal| journal.starts.push(call));
        let has_returned = false;
        Self { call, has_returned }
    }

    pub(super) fn end(mut self) {
        self.has_returned = true;
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        let Self { call, has_returned } = *self;
        let how = if has_returned {
            "returns"
        } else {
            "is cancelled"
        };
        tell(format_args!("call {call} {how}"));
        with(|journal| journal.calls[call].served = Some((now(), has_returned)));
    }
}
