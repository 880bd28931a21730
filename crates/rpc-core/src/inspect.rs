//! What the `tensor-rpc` command is built on: the status of running groups, workers' trace files, and a check
//! of the variables.

pub use crate::agent::{Onlooker, StatusError};
pub use crate::observe::Load;
pub use crate::observe::record::{EXTENSION, Event, Heading, Reader, Side, Step};
pub use crate::settings::duration as parse_time;
pub use crate::status::{
    CallName, CallReport, Link, Liveness, PeerReport, Report, Stage, Status, WorkerStatus,
};

use crate::error::JoinError;
use crate::{observe, settings};

/// Fails as `join` would for the variables. Gives the names of those that look like settings, and are not
/// among this crate's.
pub fn check_variables() -> Result<Vec<String>, JoinError> {
    let settings = settings::Overrides::default().resolve(std::env::var_os)?;
    settings::log_level(std::env::var_os)?;
    (settings.trace_folder()).map_or(Ok(()), observe::check_folder)?;
    let known = settings::VARIABLES.iter().map(|(_, variable)| *variable);
    let known: Vec<_> = known
        .chain(["TENSOR_RPC_LOG", "TENSOR_RPC_SECRET"])
        .collect();
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let is_unknown =
        |name: &String| name.to_uppercase().starts_with("TENSOR_RPC_") && !known.contains(&&**name);
    Ok(names.filter(is_unknown).collect())
}
