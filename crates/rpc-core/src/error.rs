//! The typed errors of joining, calling, gathering and shutting down.

use std::{fmt, io};

use rpc_store::{RosterError, SecretError, StoreError};
use thiserror::Error;

use crate::id::{Device, WorkerInfo};

/// Why a worker could not join its group.
#[derive(Debug, Error)]
#[non_exhaustive]
pub enum JoinError {
    /// A setting is missing, malformed or out of range.
    #[error("{name} {problem}")]
    Setting {
        /// The setting's environment variable.
        name: &'static str,
        /// What is wrong with it.
        problem: String,
    },
    /// The group's secret could not be loaded.
    #[error(transparent)]
    Secret(#[from] SecretError),
    /// The store could not be reached or hosted.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The store of an elastic group took the connection, and then did not answer.
    #[error("the store did not answer within {timeout:?} (TENSOR_RPC_JOIN_TIMEOUT)")]
    SilentStore {
        /// The join timeout.
        timeout: std::time::Duration,
    },
    /// The members of an elastic group gave this worker up while it joined.
    #[error(
        "the group declared this worker dead while it joined, as it answered neither on a link nor through the store; join again"
    )]
    DeclaredDead,
    /// The workers disagree, or some never came.
    #[error(transparent)]
    Roster(#[from] RosterError),
    /// Two workers gave different values in their [introductions](crate::binding::Introduction).
    #[error("another worker has given {key:?} another value")]
    Disagreement {
        /// The key in the store.
        key: String,
    },
    /// Two functions of this program travel under one name.
    #[error(
        "two functions are named {name:?}, in {} and {}: give one #[function(name = \"...\")]",
        modules[0], modules[1]
    )]
    DuplicateFunction {
        /// The shared name.
        name: &'static str,
        /// The modules that define the two.
        modules: [&'static str; 2],
    },
    /// A worker's device maps or devices are wrong. Every worker of the group gets this error.
    #[error("the devices of {worker:?} cannot be used: {problem}")]
    Devices {
        /// That worker's name.
        worker: String,
        /// What is wrong.
        problem: String,
    },
    /// The worker could not listen for its peers.
    #[error("cannot listen on {address}: {cause}")]
    Listen {
        /// What it tried to bind.
        address: String,
        /// What the system answered.
        cause: io::Error,
    },
    /// The system refused a thread or a descriptor.
    #[error("cannot start the agent: {0}")]
    System(io::Error),
}

/// Why a call ended without a result.
#[derive(
    Clone, Debug, PartialEq, Eq, Error, serde::Serialize, serde::Deserialize, strum::IntoStaticStr,
)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum CallErrorKind {
    /// No member of the group has that name or id.
    #[error("the group has no such worker")]
    UnknownWorker,
    /// The callee's program has no function of that name.
    #[error("that worker has no such function")]
    UnknownFunction,
    /// The arguments are not of the types that the callee's function takes.
    #[error("the arguments do not fit the function: {0}")]
    BadArguments(String),
    /// The result is not of the type that the caller expects.
    #[error("the result is not of the expected type: {0}")]
    BadReply(String),
    /// The arguments or the result cannot be sent.
    #[error("a value cannot be sent: {0}")]
    Encode(String),
    /// The arguments or the result are larger than one of the two workers allows.
    #[error(
        "a message of {size} bytes is over the limit of {limit}; raise max_message_size \
         (TENSOR_RPC_MAX_MESSAGE_SIZE) on both workers"
    )]
    TooLarge {
        /// The message's size in bytes.
        size: usize,
        /// The smaller of the two workers' limits.
        limit: usize,
    },
    /// A tensor lies on a device that the call's device map does not cover.
    #[error("{}", unmapped(*device, *in_result, covered))]
    Unmapped {
        /// That device: the caller's for an argument, and the callee's for a result.
        device: Device,
        /// Whether the tensor is in the result.
        in_result: bool,
        /// The devices of the same worker that the map does cover.
        covered: Vec<Device>,
    },
    /// A device of one of the two workers failed, or is not one that its worker uses.
    #[error("a device cannot be used: {0}")]
    Device(String),
    /// The handler returned an error. This is its text, with its causes.
    #[error("the handler failed: {0}")]
    Failed(String),
    /// The handler panicked with this message.
    #[error("the handler panicked: {0}")]
    Panicked(String),
    /// The call that was to make the value behind a reference failed.
    #[error(
        "the value was never made, as {} on {worker:?} failed: {cause}",
        a_call_to(function)
    )]
    NotMade {
        /// That call's function, if the value's owner has learnt it.
        function: String,
        /// Its callee.
        worker: String,
        /// Why it failed.
        cause: Box<CallErrorKind>,
    },
    /// The value behind a reference has been freed, since the only worker known to hold it died just
    /// as it passed the reference on.
    #[error("the value is gone: its last known holder died while it passed the reference on")]
    Gone,
    /// A value can be borrowed only on the worker that owns it.
    #[error("the value lives on that worker: fetch it, or call its methods")]
    NotOwner,
    /// The call is nested in a method of the same object, and one of the two takes `&mut self`.
    #[error(
        "it is nested in a method of the same object, and would wait for that for ever; make both \
         take &self, or start the chain with .with().detached() and do not wait for it"
    )]
    Reentrant,
    /// The deadline passed.
    #[error("it timed out")]
    TimedOut,
    /// The handler was dropped before it finished, as when its runtime stops.
    #[error("it was cancelled")]
    Cancelled,
    /// A limit on queued bytes or on threads was reached.
    #[error("overloaded: {0}")]
    Overloaded(String),
    /// Calls are nested deeper than any sound program nests them.
    #[error("calls are nested more than {limit} deep")]
    TooDeep {
        /// The deepest nesting allowed.
        limit: usize,
    },
    /// The link broke under the call. The peer may be alive, and later calls dial it again.
    #[error("the link broke: {0}")]
    LinkBroken(String),
    /// The peer was killed, or stayed silent past the heartbeat limit. This is final.
    #[error("that worker is dead: {0}")]
    PeerDead(String),
    /// The peer has shut down. This is final.
    #[error("that worker has shut down")]
    PeerLeft,
    /// No link to the peer could be opened. A later call tries again.
    #[error("no link could be opened: {0}")]
    Unreachable(String),
    /// The caller's own agent has shut down.
    #[error("this agent has shut down")]
    ShutDown,
    /// The agent belongs to the parent of this process.
    #[error("this agent belongs to the parent process; a forked child must join on its own")]
    Forked,
    /// One of the two workers had no memory for the message.
    #[error("out of memory: {0}")]
    OutOfMemory(String),
}

fn unmapped(device: Device, in_result: bool, covered: &[Device]) -> String {
    let covered: Vec<_> = covered.iter().map(Device::to_string).collect();
    let covered = match covered.is_empty() {
        true => "no device".to_owned(),
        false => format!("only {}", covered.join(", ")),
    };
    match in_result {
        false => format!(
            "cannot send a {device} tensor: the device map for that worker covers {covered}; \
             map {device} with AgentBuilder::device_map, or move the tensor to the CPU"
        ),
        true => format!(
            "cannot return a tensor from that worker's {device}: the call's device map leads to \
             {covered}; map a device to {device} with AgentBuilder::device_map, or return a CPU tensor"
        ),
    }
}

fn a_call_to(function: &str) -> String {
    match function {
        "" => "a call".to_owned(),
        function => format!("the call to {function:?}"),
    }
}

impl CallErrorKind {
    /// What readers get of a value whose making failed so. Along a chain of values, the first cause stays.
    pub(crate) fn in_making(self, function: &str, worker: &str) -> Self {
        match self {
            Self::NotMade { .. } => self,
            cause => Self::NotMade {
                function: function.to_owned(),
                worker: worker.to_owned(),
                cause: Box::new(cause),
            },
        }
    }

    /// Whether a value was not made in time.
    pub(crate) fn is_untimely(&self) -> bool {
        matches!(self, Self::NotMade { cause, .. } if **cause == Self::TimedOut)
    }

    pub(crate) fn not_run(self) -> Failure {
        self.ran(false)
    }

    #[cold]
    pub(crate) fn ran(self, may_have_run: bool) -> Failure {
        let kind = self;
        Failure(Box::new(Cause { kind, may_have_run }))
    }
}

/// A [`CallError`] that does not yet name its peer and function.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Failure(pub(crate) Box<Cause>);

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Cause {
    pub(crate) kind: CallErrorKind,
    pub(crate) may_have_run: bool,
}

impl Failure {
    pub(crate) fn of_call(self, peer: impl fmt::Display, function: &str) -> CallError {
        CallError(Box::new(CallErrorData {
            peer: peer.to_string(),
            function: function.to_owned(),
            failure: self,
        }))
    }
}

/// A call that ended without a result: whom it went to, why it failed, and whether it may have run.
#[derive(Clone, PartialEq, Eq)]
pub struct CallError(Box<CallErrorData>);

#[derive(Clone, PartialEq, Eq)]
struct CallErrorData {
    peer: String,
    function: String,
    failure: Failure,
}

impl CallError {
    /// Why the call failed.
    pub fn kind(&self) -> &CallErrorKind {
        &self.0.failure.0.kind
    }

    /// The callee's name or, if the group has no such worker, what was asked for.
    pub fn peer(&self) -> &str {
        &self.0.peer
    }

    /// The function's name. It is empty if the error came from waiting for a link.
    pub fn function(&self) -> &str {
        &self.0.function
    }

    /// False only if the function certainly did not start, so that calling again is safe.
    pub fn may_have_run(&self) -> bool {
        self.0.failure.0.may_have_run
    }
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (peer, function, kind) = (self.peer(), self.function(), self.kind());
        if function.is_empty() {
            return write!(f, "cannot call {peer:?}: {kind}");
        }
        let ran = match self.may_have_run() {
            true => "may have run",
            false => "did not run",
        };
        write!(
            f,
            "call to {function:?} on {peer:?} failed, and {ran}: {kind}"
        )
    }
}

impl fmt::Debug for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CallError")
            .field("peer", &self.peer())
            .field("function", &self.function())
            .field("kind", self.kind())
            .field("may_have_run", &self.may_have_run())
            .finish()
    }
}

impl std::error::Error for CallError {}

/// Why a graceful shutdown was not clean. The agent is stopped all the same.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[non_exhaustive]
pub enum ShutdownError {
    /// Some workers died, or left without waiting for the group.
    #[error("the group shut down without {}", list(workers, causes))]
    Lost {
        /// Those workers, by id.
        workers: Vec<WorkerInfo>,
        /// What became of each, as far as this worker knows.
        causes: Vec<String>,
    },
    /// This agent was stopped before its group was done, or belongs to a parent process.
    #[error("this agent was stopped before its group was done")]
    Stopped,
}

fn list(workers: &[WorkerInfo], causes: &[String]) -> String {
    let lost = workers.iter().zip(causes);
    let lost: Vec<_> = lost
        .map(|(worker, cause)| format!("{worker}: {cause}"))
        .collect();
    lost.join("; ")
}

/// Why an operation on a [`Group`](crate::Group) failed.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[non_exhaustive]
pub enum GroupError {
    /// No worker has this name or id.
    #[error("there is no worker {0:?}")]
    UnknownWorker(String),
    /// This worker cannot take part in a round, as it is not among the members.
    #[error("{0} is not a member of this group, so it can only call it")]
    NotAMember(WorkerInfo),
    /// In an elastic group each worker may see other members, so a round must name them.
    #[error(
        "workers may still be joining this elastic group, so name the members of a round with group([..])"
    )]
    Elastic,
    /// Some members died, left, or did not come in time.
    #[error("the round ended without {}", list(workers, causes))]
    Missing {
        /// Those members, by id.
        workers: Vec<WorkerInfo>,
        /// What became of each.
        causes: Vec<String>,
    },
    /// These calls failed.
    #[error("{}", .0.iter().map(CallError::to_string).collect::<Vec<_>>().join("; "))]
    Calls(Vec<CallError>),
}

/// A handler asked for state that its agent was not given.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[error("this agent has no state of type {0}: pass one to AgentBuilder::state")]
pub struct MissingState(pub(crate) &'static str);
