//! One HTTP/2 connection to a store, and what becomes of a request's failure on it.

use std::{
    error::Error,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use hyper::{Request, Response, Uri, body::Incoming, client::conn::http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tonic::{Status, body::Body, codegen::Service};

use super::{
    CONNECTION_WINDOW, Stream,
    wire::{self, store_client::StoreClient},
};
use crate::{
    StoreError,
    store::{answer_limit, within},
};

/// The connection closes when its last clone and request are gone.
#[derive(Clone, Debug)]
pub(super) struct Channel {
    sender: http2::SendRequest<Body>,
    address: Arc<str>,
}

impl Channel {
    pub(super) async fn start(stream: Stream, address: &str) -> Result<Self, StoreError> {
        let started = http2::Builder::new(TokioExecutor::new())
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_local_error_reset_streams(None)
            .handshake(TokioIo::new(stream));
        let (sender, connection) = started.await.map_err(|error| lost(address, &error))?;
        tokio::spawn(connection); // its failure reaches every request
        let address = address.into();
        Ok(Self { sender, address })
    }

    pub(super) fn client(&self) -> StoreClient<Self> {
        StoreClient::with_origin(self.clone(), Uri::from_static("http://store"))
            .max_decoding_message_size(wire::MAX_MESSAGE_BYTES)
    }

    /// Awaits the answer to a request that the server ends within `timeout`.
    pub(super) async fn answer<T>(
        &self,
        timeout: Duration,
        request: impl Future<Output = Result<tonic::Response<T>, Status>>,
    ) -> Result<T, StoreError> {
        let limit = answer_limit(timeout);
        match within(limit, request).await {
            Some(Ok(response)) => Ok(response.into_inner()),
            Some(Err(status)) => {
                Err(wire::store_error(&status).unwrap_or_else(|| lost(&self.address, &status)))
            }
            None => Err(self.broken(format!("it gave no answer within {limit:?}"))),
        }
    }

    pub(super) fn broken(&self, cause: impl Into<String>) -> StoreError {
        StoreError::Disconnected {
            address: self.address.to_string(),
            cause: cause.into(),
        }
    }
}

pub(super) fn lost(address: &str, mut error: &dyn Error) -> StoreError {
    while let Some(source) = error.source() {
        error = source;
    }
    StoreError::Disconnected {
        address: address.to_owned(),
        cause: format!("the connection ended ({error})"),
    }
}

impl Service<Request<Body>> for Channel {
    type Response = Response<Incoming>;
    type Error = hyper::Error;
    type Future = BoxFuture<'static, hyper::Result<Self::Response>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        self.sender.poll_ready(cx)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        self.sender.send_request(request).boxed()
    }
}
