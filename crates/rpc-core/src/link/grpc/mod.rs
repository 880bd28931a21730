//! The gRPC link: a [`Carrier`] whose streams are calls of one method, for networks that pass only HTTP/2.
//!
//! ```proto
//! package tensor_rpc;
//! service Link { rpc Carry(stream Chunk) returns (stream Chunk); }
//! message Chunk { bytes data = 1; bytes padding = 2; }
//! ```
//!
//! The chunks hold what a TCP connection would, so the proof and the encryption pass through proxies.
//! Each stream has a connection of its own, so that frames do not queue behind a bulk lane.

mod client;
mod server;
#[cfg(test)]
mod tests;
mod tunnel;

use std::io;
use std::net::IpAddr;

use async_trait::async_trait;
use futures_util::stream::poll_fn;
use parking_lot::Mutex;
use tokio::sync::mpsc;

pub(super) use self::client::open;
pub(super) use self::server::Server;
use self::tunnel::Tunnel;
use super::carrier::{ByteStream, Carrier, Listening};
use super::route::Route;

const METHOD: &str = "/tensor_rpc.Link/Carry";
/// HTTP/2's window, for a stream and for its connection.
const WINDOW: u32 = 4 << 20;
const MAX_FRAME: u32 = 256 << 10;

pub(super) struct Grpc {
    route: Route,
    published: String,
    arrivals: Mutex<Option<mpsc::UnboundedReceiver<Tunnel>>>,
}

impl Grpc {
    /// It shares the worker's one TCP port, whose listener hands HTTP/2 connections to the server.
    pub(super) fn new(route: Route, published: String) -> (Self, Server) {
        let (door, arrivals) = mpsc::unbounded_channel();
        let carrier = Self {
            route,
            published,
            arrivals: Mutex::new(Some(arrivals)),
        };
        (carrier, Server { door })
    }
}

#[async_trait]
impl Carrier for Grpc {
    fn name(&self) -> &'static str {
        "grpc"
    }

    async fn listen(&self, _: IpAddr) -> io::Result<Listening> {
        let mut arrivals = self.arrivals.lock().take().expect("it listens once");
        let streams = poll_fn(move |cx| arrivals.poll_recv(cx).map(|tunnel| tunnel.map(Ok)));
        Ok(Listening::new(&self.published, streams))
    }

    async fn connect(&self, address: &str) -> io::Result<Box<dyn ByteStream>> {
        Ok(Box::new(open(&self.route.locate(address)?).await?))
    }
}
