//! The link between processes of one host: a ring each way, in a segment that only they share.
//!
//! A large attachment is copied once, into a block that becomes the received tensor's storage. A
//! block with a single owner moves with no copy at all. A Unix socket passes the segment, wakes a
//! sleeping reader, and tells of the peer's end.

mod fill;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod reader;
mod ring;
mod ring_memory;
pub(super) mod unix;
mod writer;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rpc_store::{CloseOnFork, Encryption};
use tokio::net::UnixStream;

use rpc_store::cipher::Secured;

use self::reader::ShmReader;
use self::writer::ShmLink;
use super::Ends;
use super::lanes::Setup;
use super::socket::Socket;
use crate::memory::{Segment, Side};

/// Encrypts only between two hosts, and so shows a socket that someone relays there.
pub(super) const ENCRYPTION: Encryption = Encryption::Auto;

/// The socket of a connection that has been proved, unless its other end is on another host. Anyone can
/// take a remote worker's socket name here, and would then be handed the shared memory.
pub(super) fn unrelayed<S>(stream: Secured<S>) -> io::Result<S> {
    match stream.into_parts() {
        (stream, None) => Ok(stream),
        (_, Some(_)) => Err(io::Error::other("its socket leads to another host")),
    }
}

/// Makes a segment with `half` bytes for each side's blocks.
pub(super) fn create_segment(half: usize) -> io::Result<Arc<Segment>> {
    Segment::create(ring_memory::HEAD, half).map_err(name_the_setting)
}

pub(super) fn map_segment(file: OwnedFd) -> io::Result<Arc<Segment>> {
    Segment::map(file, ring_memory::HEAD, Side::Guest).map_err(name_the_setting)
}

fn name_the_setting(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::OutOfMemory => io::Error::other(format!(
            "cannot map the shared segment: {error}; lower TENSOR_RPC_SHARED_MEMORY_SIZE or raise `ulimit -v`"
        )),
        _ => error,
    }
}

pub(super) fn open(
    stream: CloseOnFork<UnixStream>,
    segment: Arc<Segment>,
    side: Side,
    setup: Setup,
) -> io::Result<Ends> {
    let socket = Socket::new(stream.try_map(|stream| Ok(stream.into_std()?.into()))?);
    segment.note_peer();
    let (producer, consumer) = ring::open(&segment, side);
    let link = ShmLink::new(segment, producer, Arc::new(socket), setup);
    Ok(Ends {
        reader: Box::new(ShmReader::new(link.clone(), consumer)),
        link,
    })
}

#[cfg(test)]
mod tests {
    use rpc_store::{Challenge, Role};

    use super::*;

    #[tokio::test]
    async fn a_connection_that_is_encrypted_as_between_hosts_is_refused() {
        for (encryption, is_used) in [(ENCRYPTION, true), (Encryption::Always, false)] {
            let (near, far) = tokio::io::duplex(1 << 16);
            let near = Challenge::exchange(near, Role::Client, b"test", ENCRYPTION);
            let far = Challenge::exchange(far, Role::Server, b"test", encryption);
            let (near, _far) = tokio::try_join!(near, far).unwrap();
            assert_eq!(unrelayed(near.stream).is_ok(), is_used);
        }
    }
}
