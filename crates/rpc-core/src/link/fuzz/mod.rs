//! The parts of [`crate::fuzz`] that need the inside of a link.

pub mod handshake;

use std::os::unix::net::UnixStream;
use std::sync::{Arc, LazyLock};

use rpc_store::CloseOnFork;
use tokio::runtime::{Builder, Runtime};

use super::lanes::Setup;
pub use super::shm::fuzz as ring;
use super::socket::Socket;
pub(crate) use super::tcp::fuzz as stream;

/// Nothing drives it, so that all happens on the fuzzer's thread.
static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().enable_time().build().unwrap());

/// For a link with no lanes.
pub(super) fn setup() -> Setup {
    Setup {
        runtime: RUNTIME.handle().clone(),
        max_message_size: 4 << 10,
        dials: Vec::new(),
    }
}

/// A link's socket, and the peer's end of it.
pub(super) fn sockets() -> (Arc<Socket>, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    let ours = CloseOnFork::open(|| Ok(ours.into())).unwrap();
    (Arc::new(Socket::new(ours)), theirs)
}
