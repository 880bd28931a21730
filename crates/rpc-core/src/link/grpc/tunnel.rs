//! One gRPC call, seen as a stream of bytes.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::PollSender;
use tonic::{Code, Status, Streaming};

use crate::link::pipe::LINGER;

const MAX_CHUNK: usize = 192 << 10;
/// h2 takes a few thousand unread frames below this size for an attack, and ends the connection. Those of
/// this size only fill its window, which holds the sender back.
const MIN_CHUNK: usize = 256;
/// The limit on an encoded [`Chunk`].
pub(super) const MAX_MESSAGE: usize = MAX_CHUNK + 16;
/// Proxies end a call that stays silent, as an idle lane would. So it sends an empty chunk this often.
const KEEPALIVE: Duration = Duration::from_secs(5);

#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Chunk {
    #[prost(bytes = "bytes", tag = "1")]
    data: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    padding: Bytes,
}

impl Chunk {
    fn of(data: &[u8]) -> Self {
        Self {
            data: Bytes::copy_from_slice(data),
            padding: Bytes::from_static(&[0; MIN_CHUNK][data.len().min(MIN_CHUNK)..]),
        }
    }
}

/// What a tunnel will write to, and the messages that come of it.
pub(super) fn outlet() -> (PollSender<Chunk>, BoxStream<'static, Chunk>) {
    let (sender, receiver) = mpsc::channel(2);
    let chunks = stream::unfold(receiver, async |mut receiver| {
        let next = timeout(KEEPALIVE, receiver.recv()).await;
        Some((next.unwrap_or_else(|_| Some(Chunk::of(&[])))?, receiver))
    });
    (PollSender::new(sender), chunks.fuse().boxed())
}

/// Counts the tunnels on one HTTP/2 connection.
#[derive(Clone, Default)]
pub(super) struct Users(watch::Sender<()>);

impl Users {
    /// Drives the connection until it ends or has no more use.
    pub(super) async fn drive(self, connection: impl Future<Output = hyper::Result<()>>) {
        let unused = async {
            loop {
                self.0.closed().await;
                sleep(LINGER).await;
                if self.0.is_closed() {
                    return Ok(());
                }
            }
        };
        if let Err(error) = tokio::select! { it = connection => it, it = unused => it } {
            tracing::debug!(%error, "an HTTP/2 connection broke");
        }
    }

    /// The connection is in use until this is dropped.
    pub(super) fn add(&self) -> watch::Receiver<()> {
        self.0.subscribe()
    }
}

pub(in crate::link) struct Tunnel {
    outgoing: PollSender<Chunk>,
    incoming: Streaming<Chunk>,
    unread: Bytes,
    _user: watch::Receiver<()>,
}

impl Tunnel {
    pub(super) fn new(
        outgoing: PollSender<Chunk>,
        incoming: Streaming<Chunk>,
        user: watch::Receiver<()>,
    ) -> Self {
        Self {
            outgoing,
            incoming,
            unread: Bytes::new(),
            _user: user,
        }
    }
}

/// A proxy that cannot reach the worker says nothing certain about it, so it is worth another try.
pub(super) fn io_error(status: Status) -> io::Error {
    let kind = match status.code() {
        Code::Unimplemented | Code::PermissionDenied | Code::Unauthenticated => {
            io::ErrorKind::Other
        }
        _ => io::ErrorKind::ConnectionAborted,
    };
    let text = format!("gRPC status {:?}: {}", status.code(), status.message());
    io::Error::new(kind, text)
}

impl AsyncRead for Tunnel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            match ready!(self.incoming.poll_next_unpin(cx)) {
                Some(chunk) => self.unread = chunk.map_err(io_error)?.data,
                None => return Poll::Ready(Ok(())),
            }
        }
        let len = self.unread.len().min(buf.remaining());
        buf.put_slice(&self.unread.split_to(len));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tunnel {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let (ended, len) = (|_| io::ErrorKind::BrokenPipe, buf.len().min(MAX_CHUNK));
        ready!(self.outgoing.poll_reserve(cx)).map_err(ended)?;
        (self.outgoing.send_item(Chunk::of(&buf[..len]))).map_err(ended)?;
        Poll::Ready(Ok(len))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.outgoing.close();
        Poll::Ready(Ok(()))
    }
}
