//! The server's side of one connection.

use std::net::SocketAddr;

use hyper::server::conn::http2;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use tokio::net::TcpStream;

use super::{
    BANNER, CONNECTION_WINDOW, Stream,
    service::Service,
    wire::{MAX_MESSAGE_BYTES, store_server},
};
use crate::{Challenge, CloseOnFork, HandshakeError, MemoryStore, Role, Trust};

/// Has the client prove the secret.
pub(crate) async fn admit(
    stream: CloseOnFork<TcpStream>,
    trust: &Trust,
) -> Result<Stream, HandshakeError> {
    let encryption = trust.encryption.on(&stream);
    let challenge = Challenge::exchange(stream, Role::Server, BANNER, encryption).await?;
    challenge.prove(&trust.secret, &[]).await
}

pub(crate) async fn serve(store: MemoryStore, peer: SocketAddr, stream: Stream) {
    let service =
        store_server::StoreServer::new(Service(store)).max_decoding_message_size(MAX_MESSAGE_BYTES);
    // A member may block in any number of waits and cancel them all, so the limits that guard a
    // public HTTP/2 server against that are off.
    let served = http2::Builder::new(TokioExecutor::new())
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_concurrent_streams(None)
        .max_pending_accept_reset_streams(usize::MAX)
        .max_local_error_reset_streams(None)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(service));
    if let Err(error) = served.await {
        tracing::debug!(%peer, %error, "a store connection broke");
    }
}
