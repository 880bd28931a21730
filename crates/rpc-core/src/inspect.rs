//! What the `tensor-rpc` command is built on: the status of running groups, and workers' trace files.

pub use crate::agent::{Onlooker, StatusError};
pub use crate::observe::Load;
pub use crate::observe::record::{EXTENSION, Event, Heading, Reader, Side, Step};
pub use crate::settings::duration as parse_time;
pub use crate::status::{
    CallName, CallReport, Link, Liveness, PeerReport, Report, Stage, Status, WorkerStatus,
};
