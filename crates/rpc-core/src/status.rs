//! What an onlooker learns of a running group.

use serde::{Deserialize, Serialize};

use crate::device::Device;
use crate::link::Directory;
use crate::observe::Load;
use crate::observe::record::Side;

/// The groups that an [`Onlooker`](crate::inspect::Onlooker) has found.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// Each group's workers, by id.
    pub groups: Vec<Vec<WorkerStatus>>,
    /// Who has come and who is missing, if workers wait on the store for their group to form.
    pub forming: Option<String>,
}

/// One worker of a group.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct WorkerStatus {
    /// Its name.
    pub name: String,
    /// Its id.
    pub id: u32,
    /// Whether it has answered.
    #[serde(flatten)]
    pub liveness: Liveness,
}

/// What came of asking a worker.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "liveness", rename_all = "snake_case")]
pub enum Liveness {
    /// It has answered.
    Alive(Box<Report>),
    /// It has not answered. It may be frozen, or out of the onlooker's reach.
    Silent {
        /// What happened.
        reason: String,
    },
    /// It has shut down or died.
    Gone {
        /// How that is known.
        reason: String,
    },
}

/// What a worker says of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The name of its host.
    pub host: String,
    /// Its process.
    pub pid: u32,
    /// Whether it waits in graceful shutdown.
    pub is_shutting_down: bool,
    /// The devices that it uses, without the CPU.
    pub devices: Vec<Device>,
    /// Its counts.
    pub load: Load,
    /// The workers to which it has a link, a failed dial or a device map, and those that it takes for gone.
    pub peers: Vec<PeerReport>,
    /// The oldest 100 calls that it awaits, and then the oldest 100 that it owes.
    pub calls: Vec<CallReport>,
}

/// What a worker says of another.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PeerReport {
    /// The other's name.
    pub name: String,
    /// The link that is open.
    pub link: Option<Link>,
    /// With none, why the last link or dial ended.
    pub trouble: Option<String>,
    /// Why calls to it fail for good, if they do.
    pub gone: Option<String>,
    /// On which of the other's devices this worker's tensors arrive.
    pub device_map: Vec<(Device, Device)>,
}

/// A [`LinkStatus`](crate::LinkStatus) in words, since the onlooker may lack a worker's plug-ins.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Link {
    /// Its kind.
    pub transport: String,
    /// Whether it is encrypted.
    pub encrypted: bool,
    /// Each faster kind that was tried, and why it is not used.
    pub fallbacks: Vec<(String, String)>,
    /// How tensors have gone from one device to another.
    pub device_paths: Vec<String>,
}

/// Names a call among those of its group.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CallName {
    /// The worker that has made it.
    pub caller: String,
    /// The worker that serves it.
    pub callee: String,
    /// Its number among the calls from the one to the other.
    pub number: u64,
}

/// A call in flight, as one of its two workers sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CallReport {
    /// The same for both.
    #[serde(flatten)]
    pub name: CallName,
    /// Which of them this is.
    pub side: Side,
    /// What is called.
    pub function: String,
    /// How long ago it was made, or came.
    pub seconds: f64,
    /// How far it has got.
    pub stage: Stage,
    /// For the caller: the call whose handler has made it.
    pub nested_in: Option<CallName>,
}

/// How far a call has got. Its caller knows of the first three stages, and its callee of the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// No link to its callee is open yet.
    AwaitsLink,
    /// Too many bytes of earlier calls are unanswered.
    AwaitsCredit,
    /// It has left.
    Sent,
    /// Its tensors are on their way.
    Arriving,
    /// Its object is not yet made, or is busy with another call.
    AwaitsTurn,
    /// No handler thread has taken it.
    AwaitsThread,
    /// Its handler has started.
    Running,
}

/// A worker's answer to an onlooker.
#[derive(Serialize, Deserialize)]
pub(crate) struct Statement {
    pub(crate) report: Report,
    pub(crate) directory: Option<Directory>,
}
