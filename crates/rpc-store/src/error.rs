//! The ways a store operation, or reaching a store, can fail.

use std::{io, net::SocketAddr, time::Duration};

/// Why a store could not be opened, or an operation on it failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields mean")]
pub enum StoreError {
    /// A blocking operation ran out of time. The store stays usable.
    #[error(
        "timed out after {timeout:?} waiting for {} in the store: check that the worker \
         that should write there is running, or raise the timeout",
        abridge(keys.iter().map(|key| format!("{key:?}")))
    )]
    TimedOut {
        /// The keys that were still awaited.
        keys: Vec<String>,
        timeout: Duration,
    },
    /// `add` or `barrier` met a value that is not a number.
    #[error("cannot add to key {key:?}: its value is not a decimal 64-bit integer")]
    NotANumber { key: String },
    /// The sum does not fit. The value is unchanged.
    #[error("cannot add to key {key:?}: the sum does not fit in a 64-bit integer")]
    Overflow { key: String },
    /// A non-blocking pop found nothing.
    #[error("queue {key:?} is empty")]
    QueueEmpty { key: String },
    /// Something is past one of the [`limits`](crate::limits). Nothing was written.
    #[error("{what} is {size}, over the store's limit of {limit}: use smaller pieces")]
    TooLarge { what: String, size: u64, limit: u64 },
    /// This store lacks an optional operation.
    #[error("this store does not support {operation}")]
    Unsupported { operation: &'static str },
    /// The two ends hold different secrets.
    #[error(
        "the store at {address} has a different secret: give every worker and the store the \
         same TENSOR_RPC_SECRET, or copy tensor-rpc/secret in the configuration folder \
         (~/.config or $XDG_CONFIG_HOME) from the store's host"
    )]
    WrongSecret { address: String },
    /// One end requires encryption, and the other has it off.
    #[error("cannot use the store at {address}: {cause}")]
    Encryption { address: String, cause: String },
    /// Something else answers at the address.
    #[error(
        "{address} is not a store that this version of tensor-rpc can use: {cause}. Check the \
         store's URL, or MASTER_ADDR and MASTER_PORT"
    )]
    NotAStore { address: String, cause: String },
    /// No store answered in time.
    #[error(
        "cannot reach the store at {address} within {timeout:?}: {cause}. Check that the store \
         (rank 0, with env://) is running, and that its host and port are right"
    )]
    Unreachable {
        address: String,
        timeout: Duration,
        cause: String,
    },
    /// The port to serve on is taken.
    #[error(
        "cannot host the store at {address}: the port is in use. Choose another (MASTER_PORT, \
         with env://), stop the program that holds it, or check that only one worker has rank 0"
    )]
    PortInUse { address: SocketAddr },
    /// The address to serve on is unusable for another reason.
    #[error(
        "cannot host the store at {address}: {cause}. Use an address of this host (MASTER_ADDR, \
         with env://) and a port that this user may open"
    )]
    CannotListen { address: String, cause: io::Error },
    /// The connection broke, or the store stopped answering. The operation may have taken effect.
    #[error(
        "lost the store at {address}: {cause}. Check that the process that hosts it (rank 0, \
         with env://) is still running"
    )]
    Disconnected { address: String, cause: String },
    /// The store is there, and cannot take this connection.
    #[error("the store at {address} turned this worker away: {cause}")]
    Refused { address: String, cause: String },
    /// `env://` lacks one of its variables.
    #[error(
        "env:// needs {variable}: set it to {meaning}, or name another store in TENSOR_RPC_STORE"
    )]
    MissingVariable {
        variable: &'static str,
        meaning: &'static str,
    },
    /// `MASTER_ADDR` is more, or less, than a host.
    #[error(
        "MASTER_ADDR cannot be {text:?}: give only a host name or an IP address, and the port as \
         MASTER_PORT"
    )]
    BadMasterAddr { text: String },
    /// The file of a `file://` store cannot be used, or is gone.
    #[error(
        "cannot use the store file {path:?}: {cause}. Give every worker a path of the group's own, \
         in a folder that all can write to, and leave the file there while the group runs"
    )]
    File { path: String, cause: String },
    /// This build lacks the `etcd` feature.
    #[error("cannot open {url}: build with the cargo feature \"etcd\" of rpc-core or rpc-store")]
    NoEtcd { url: String },
    /// A failure in etcd, or in a store from another crate.
    #[error("the store failed: {0}")]
    Other(Box<dyn std::error::Error + Send + Sync>),
}

/// Lists the first items and counts the rest, so that a message stays readable.
pub(crate) fn abridge(mut items: impl Iterator<Item = String>) -> String {
    let shown = items.by_ref().take(32).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        rest => format!("{shown} and {rest} more"),
    }
}
