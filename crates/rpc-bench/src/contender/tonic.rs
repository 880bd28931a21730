//! tonic, with unary calls on one HTTP/2 connection.

use anyhow::Result;
use bytes::Bytes;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Response, Status};

use self::proto::Payload;
use self::proto::echo_client::EchoClient;
use self::proto::echo_server::{Echo, EchoServer};
use super::{Contender, find_callees, loopback};
use crate::protocol::Seat;
use crate::worker::Parent;

#[allow(unreachable_pub, reason = "generated code")]
mod proto {
    tonic::include_proto!("echo");
}

/// Large enough that flow control never makes a sender wait.
const WINDOW: u32 = 1 << 30;
/// Smaller frames slow down a 4 MiB echo, and larger ones a 16 MiB echo.
const FRAME: u32 = 4 << 20;
/// More calls than any case keeps in flight.
const IN_FLIGHT: u32 = 4096;

struct Service;

#[tonic::async_trait]
impl Echo for Service {
    async fn echo(&self, request: Request<Payload>) -> Result<Response<Payload>, Status> {
        Ok(Response::new(request.into_inner()))
    }
}

pub(crate) struct Tonic(Vec<EchoClient<Channel>>);

impl Contender for Tonic {
    type Buffer = Bytes;
    type Error = Status;

    async fn join(seat: &Seat, parent: &mut Parent) -> Result<Self> {
        let incoming = TcpIncoming::bind(loopback(0))?.with_nodelay(Some(true));
        let port = incoming.local_addr()?.port();
        let server = Server::builder()
            .initial_stream_window_size(WINDOW)
            .initial_connection_window_size(WINDOW)
            .max_frame_size(FRAME)
            .max_concurrent_streams(IN_FLIGHT);
        let service = EchoServer::new(Service).max_decoding_message_size(usize::MAX);
        tokio::spawn(server.serve_with_incoming(service, incoming));

        let mut clients = Vec::new();
        for address in find_callees(seat, parent, port).await? {
            let endpoint = Endpoint::from_shared(format!("http://{address}"))?
                .tcp_nodelay(true)
                .initial_stream_window_size(WINDOW)
                .initial_connection_window_size(WINDOW)
                .max_frame_size(FRAME)
                .buffer_size(IN_FLIGHT as usize);
            let client = EchoClient::new(endpoint.connect().await?);
            clients.push(client.max_decoding_message_size(usize::MAX));
        }
        Ok(Self(clients))
    }

    async fn echo(&self, callee: usize, data: Bytes) -> Result<Bytes, Status> {
        let reply = self.0[callee].clone().echo(Payload { data }).await?;
        Ok(reply.into_inner().data)
    }
}
