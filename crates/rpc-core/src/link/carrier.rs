//! The interface for links of your own: byte streams to a peer, by any means.

use std::io;
use std::net::IpAddr;

use async_trait::async_trait;
use futures_util::stream::{BoxStream, Stream, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite};

/// A reliable, ordered stream of bytes in both directions.
///
/// It is flushed whenever what was written must leave, and dropping it must end it for the peer too.
pub trait ByteStream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> ByteStream for S {}

/// A way to open byte streams between workers, which [`AgentBuilder::carrier`](crate::AgentBuilder::carrier)
/// turns into a kind of link.
///
/// The agent does the rest: the proof of the secret, encryption, frames, heartbeats and dialling again.
/// A link takes one stream, and one more for each bulk lane. The methods run on the agent's own tokio
/// runtime, and must not block it.
#[async_trait]
pub trait Carrier: Send + Sync + 'static {
    /// Names the link in [`Transport::Custom`](crate::Transport::Custom). Two workers can use it if
    /// each has a carrier of this name.
    fn name(&self) -> &'static str;

    /// Starts listening, once, as the worker joins. `ip` is where it would listen for TCP.
    async fn listen(&self, ip: IpAddr) -> io::Result<Listening>;

    /// Opens a stream to the peer whose [`Listening`] has this address.
    ///
    /// After an error the next kind of link is tried. If none works, the errors' kinds decide what
    /// follows: `ConnectionRefused` says that the peer is dead, those of a lost or unreachable
    /// connection (such as `TimedOut`) have it dialled again, and any other fails the waiting calls.
    async fn connect(&self, address: &str) -> io::Result<Box<dyn ByteStream>>;
}

/// Where a [`Carrier`] listens, and the streams that arrive there.
pub struct Listening {
    pub(super) address: String,
    pub(super) streams: BoxStream<'static, io::Result<Box<dyn ByteStream>>>,
}

impl Listening {
    /// `address` is any text by which [`Carrier::connect`] finds this worker. `streams` is dropped when
    /// the agent stops. They may come from anyone: the agent checks who is at the other end.
    pub fn new<S: ByteStream + 'static>(
        address: impl Into<String>,
        streams: impl Stream<Item = io::Result<S>> + Send + 'static,
    ) -> Self {
        let streams = streams.map(|stream| Ok(Box::new(stream?) as Box<dyn ByteStream>));
        Self {
            address: address.into(),
            streams: streams.fuse().boxed(),
        }
    }
}

impl std::fmt::Debug for Listening {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Listening({:?})", self.address)
    }
}
