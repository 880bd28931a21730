//! Opening a tunnel to a worker, or to the proxy in front of it.

use std::io;

use hyper::client::conn::http2;
use hyper::http::uri::PathAndQuery;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tonic::client::Grpc;
use tonic_prost::ProstCodec;

use super::tunnel::{self, MAX_MESSAGE, Tunnel, Users};
use super::{MAX_FRAME, METHOD, WINDOW};
use crate::id::Address;
use crate::link::{ByteStream, route};

pub(in crate::link) async fn open(address: &Address) -> io::Result<impl ByteStream + use<>> {
    let broke = |error| io::Error::new(io::ErrorKind::ConnectionAborted, error);
    let (mut sender, connection) = http2::Builder::new(TokioExecutor::new())
        .initial_stream_window_size(WINDOW)
        .initial_connection_window_size(WINDOW)
        .max_frame_size(MAX_FRAME)
        .handshake(TokioIo::new(route::connect(address).await?))
        .await
        .map_err(broke)?;
    let users = Users::default();
    let user = users.add();
    tokio::spawn(users.drive(connection));

    // A proxy that stands for several workers tells them apart by this name.
    let origin = format!("http://{address}")
        .parse()
        .map_err(io::Error::other)?;
    let channel = tower::service_fn(move |request| sender.send_request(request));
    let mut client = Grpc::with_origin(channel, origin).max_decoding_message_size(MAX_MESSAGE);
    let ((outgoing, chunks), method) = (tunnel::outlet(), PathAndQuery::from_static(METHOD));
    let call = client.streaming(tonic::Request::new(chunks), method, ProstCodec::default());
    let incoming = call.await.map_err(tunnel::io_error)?.into_inner();
    Ok(Tunnel::new(outgoing, incoming, user))
}
