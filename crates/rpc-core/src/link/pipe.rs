//! What a link over a byte stream needs of it: a socket that any thread can poll.
//!
//! A TCP connection is one. A carrier's stream is not, so a task copies between it and a socket pair.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rpc_store::{CloseOnFork, Encryption};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::carrier::ByteStream;
use super::socket::Socket;

/// How long the last bytes have to leave, once their link has let go of a stream.
pub(super) const LINGER: Duration = Duration::from_secs(1);

pub(super) trait Pipe: ByteStream {
    /// What the setting means for this connection.
    fn encryption(&self, setting: Encryption) -> Encryption;

    fn into_socket(self: Box<Self>, runtime: &Handle) -> io::Result<Socket>;
}

impl Pipe for CloseOnFork<TcpStream> {
    fn encryption(&self, setting: Encryption) -> Encryption {
        setting.on(self)
    }

    fn into_socket(self: Box<Self>, _: &Handle) -> io::Result<Socket> {
        Ok(Socket::new(
            self.try_map(|stream| Ok(stream.into_std()?.into()))?,
        ))
    }
}

impl Pipe for Box<dyn ByteStream> {
    fn encryption(&self, setting: Encryption) -> Encryption {
        setting.afar()
    }

    fn into_socket(self: Box<Self>, runtime: &Handle) -> io::Result<Socket> {
        let _entered = runtime.enter();
        let [ours, theirs] = CloseOnFork::open_all(|| Ok(UnixStream::pair()?.into()))?;
        let (in_use, released) = oneshot::channel();
        let ours = ours.try_map(|stream| Ok(OwnedFd::from(stream.into_std()?)))?;
        runtime.spawn(bridge(theirs, *self, released));
        Ok(Socket::new(ours).holding(in_use))
    }
}

async fn bridge(
    mut socket: CloseOnFork<UnixStream>,
    stream: Box<dyn ByteStream>,
    released: oneshot::Receiver<()>,
) {
    let ((from_link, to_link), (from_peer, to_peer)) = (socket.split(), tokio::io::split(stream));
    let outward = async {
        // If the peer has stopped reading, the copy never gets as far as the socket's end.
        let outcome = tokio::select! {
            outcome = copy(from_link, to_peer) => outcome,
            () = async { released.await.ok(); tokio::time::sleep(LINGER).await } => return Ok(()),
        };
        tokio::time::sleep(LINGER).await;
        outcome
    };
    let outcome = tokio::select! {
        outcome = copy(from_peer, to_link) => outcome,
        outcome = outward => outcome,
    };
    if let Err(error) = outcome {
        tracing::debug!(%error, "a carrier's stream broke");
    }
}

async fn copy(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(128 << 10);
    while from.read_buf(&mut buffer).await? > 0 {
        to.write_all(&buffer).await?;
        to.flush().await?;
        buffer.clear();
    }
    to.shutdown().await
}
