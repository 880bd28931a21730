//! Serving an HTTP/2 connection, whose calls become tunnels.

use std::convert::Infallible;
use std::sync::Arc;

use futures_util::StreamExt;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rpc_store::CloseOnFork;
use tokio::net::TcpStream;
use tokio::sync::{Notify, mpsc};
use tonic::server::Grpc;
use tonic::{Request, Response, Status, Streaming};
use tonic_prost::ProstCodec;

use super::tunnel::{self, Chunk, MAX_MESSAGE, Tunnel, Users};
use super::{MAX_FRAME, METHOD, WINDOW};

#[derive(Clone)]
pub(in crate::link) struct Server {
    pub(super) door: mpsc::UnboundedSender<Tunnel>,
}

impl Server {
    /// The first byte of HTTP/2's preface.
    pub(in crate::link) const FIRST_BYTE: u8 = b'P';

    /// Returns at the first call, and then serves on in a task. Until then the connection counts as an
    /// unproven one. From then on its tunnels do, and it lasts only as long as they.
    pub(in crate::link) async fn admit(self, stream: CloseOnFork<TcpStream>) {
        let (users, called) = (Users::default(), Arc::new(Notify::new()));
        let (counted, notice) = (users.clone(), called.clone());
        let service = service_fn(move |request| {
            notice.notify_one();
            self.clone().answer(request, counted.clone())
        });
        let mut connection = Box::pin(
            http2::Builder::new(TokioExecutor::new())
                .initial_stream_window_size(WINDOW)
                .initial_connection_window_size(WINDOW)
                .max_frame_size(MAX_FRAME)
                .serve_connection(TokioIo::new(stream), service),
        );
        tokio::select! {
            _ = &mut connection => {}
            () = called.notified() => drop(tokio::spawn(users.drive(connection))),
        }
    }

    async fn answer(
        self,
        request: hyper::Request<Incoming>,
        users: Users,
    ) -> Result<hyper::Response<tonic::body::Body>, Infallible> {
        if request.uri().path() != METHOD {
            return Ok(Status::unimplemented("this is a tensor-rpc worker").into_http());
        }
        let carry = tower::service_fn(|request: Request<Streaming<Chunk>>| {
            let (outgoing, chunks) = tunnel::outlet();
            let tunnel = Tunnel::new(outgoing, request.into_inner(), users.add());
            std::future::ready(match self.door.send(tunnel) {
                Ok(()) => Ok(Response::new(chunks.map(Ok))),
                Err(_) => Err(Status::unavailable("the worker is stopping")),
            })
        });
        let mut grpc = Grpc::new(ProstCodec::default()).max_decoding_message_size(MAX_MESSAGE);
        Ok(grpc.streaming(carry, request).await)
    }
}
