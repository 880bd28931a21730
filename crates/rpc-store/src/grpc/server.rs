//! The store server: its port, its connections and its end.

use std::{
    io,
    net::SocketAddr,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use hyper::server::conn::http2;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use parking_lot::Mutex;
use socket2::SockRef;
use tokio::{
    net::{TcpListener, TcpStream},
    time,
};
use tokio_util::{
    sync::CancellationToken,
    task::{AbortOnDropHandle, TaskTracker},
};

use super::{
    BANNER, Stream,
    service::Service,
    wire::{MAX_MESSAGE_BYTES, store_server},
};
use crate::{
    Challenge, CloseOnFork, HandshakeError, MemoryStore, Role, StoreError, StoreUrl, Trust, net,
};

const CLOSE_LIMIT: Duration = Duration::from_secs(5);

/// Serves an in-memory store to clients that prove the secret. Dropping it closes it at once.
pub struct StoreServer {
    shared: Arc<Shared>,
    local_addr: SocketAddr,
    acceptor: AbortOnDropHandle<()>,
}

struct Shared {
    /// Here and not in the acceptor's task, so that the port closes without waiting for that.
    listener: Mutex<Option<CloseOnFork<TcpListener>>>,
    store: MemoryStore,
    trust: Trust,
    clients: TaskTracker,
    dropped: CancellationToken,
}

impl StoreServer {
    /// Serves an empty store on exactly `addr`. Port 0 picks a free port.
    pub async fn bind(addr: SocketAddr, trust: impl Into<Trust>) -> Result<Self, StoreError> {
        let failed = |cause: io::Error| match cause.kind() {
            io::ErrorKind::AddrInUse => StoreError::PortInUse { address: addr },
            _ => StoreError::CannotListen {
                address: addr.to_string(),
                cause,
            },
        };
        let listener = net::listen(addr).map_err(failed)?;
        // Connections inherit this, so those of a vanished host do not stay for ever.
        let socket = SockRef::from(&listener);
        socket.set_keepalive(true).map_err(failed)?;
        let local_addr = listener.local_addr().map_err(failed)?;
        let shared = Arc::new(Shared {
            listener: Mutex::new(Some(listener)),
            store: MemoryStore::new(),
            trust: trust.into(),
            clients: TaskTracker::new(),
            dropped: CancellationToken::new(),
        });
        let acceptor = AbortOnDropHandle::new(tokio::spawn(shared.clone().accept_all()));
        Ok(Self {
            shared,
            local_addr,
            acceptor,
        })
    }

    /// The address it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }

    /// The URL that clients open.
    pub fn url(&self) -> StoreUrl {
        StoreUrl::Grpc {
            host: self.local_addr.ip().to_string(),
            port: self.local_addr.port(),
        }
    }

    /// The served data, without a connection.
    pub fn store(&self) -> MemoryStore {
        self.shared.store.clone()
    }

    /// Frees the port. Clients that are connected carry on.
    pub async fn stop_listening(&self) {
        self.close_port();
    }

    /// Frees the port, waits up to five seconds for the clients to hang up, and closes.
    pub async fn close(self) {
        self.close_port();
        let clients = &self.shared.clients;
        clients.close();
        if time::timeout(CLOSE_LIMIT, clients.wait()).await.is_err() {
            tracing::debug!(clients = clients.len(), "closing a store that is in use");
        }
    }

    fn close_port(&self) {
        self.acceptor.abort();
        if let Some(listener) = self.shared.listener.lock().take() {
            // A program being spawned shares the socket until its `exec`; this stops it there
            // too. Systems that cannot shut a listener down still close it.
            let _ = SockRef::from(&listener).shutdown(std::net::Shutdown::Both);
        }
    }
}

impl Drop for StoreServer {
    fn drop(&mut self) {
        self.close_port();
        self.shared.dropped.cancel();
    }
}

impl std::fmt::Debug for StoreServer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "StoreServer({})", self.local_addr)
    }
}

impl Shared {
    async fn accept_all(self: Arc<Self>) {
        let accept = |cx: &mut Context<'_>| match &*self.listener.lock() {
            Some(listener) => net::poll_accept(listener, cx),
            None => Poll::Pending,
        };
        net::admit_all(accept, |stream| self.clone().admit(stream)).await
    }

    async fn admit(self: Arc<Self>, stream: CloseOnFork<TcpStream>) -> Result<(), HandshakeError> {
        let (peer, encryption) = (stream.peer_addr()?, self.trust.encryption.on(&stream));
        let challenge = Challenge::exchange(stream, Role::Server, BANNER, encryption).await?;
        let stream = challenge.prove(&self.trust.secret, &[]).await?;
        let serving = serve(self.store.clone(), peer, stream);
        self.clients
            .spawn(self.dropped.clone().run_until_cancelled_owned(serving));
        Ok(())
    }
}

async fn serve(store: MemoryStore, peer: SocketAddr, stream: Stream) {
    let service =
        store_server::StoreServer::new(Service(store)).max_decoding_message_size(MAX_MESSAGE_BYTES);
    // A member may block in any number of waits and cancel them all, so the limits that guard a
    // public HTTP/2 server against that are off.
    let served = http2::Builder::new(TokioExecutor::new())
        .max_concurrent_streams(None)
        .max_pending_accept_reset_streams(usize::MAX)
        .max_local_error_reset_streams(None)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(service));
    if let Err(error) = served.await {
        tracing::debug!(%peer, %error, "a store connection broke");
    }
}
