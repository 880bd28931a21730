//! The store server: its port, its connections and its end.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use parking_lot::Mutex;
use socket2::SockRef;
use tokio::{
    net::{TcpListener, TcpStream, lookup_host},
    time,
};
use tokio_util::{
    sync::CancellationToken,
    task::{AbortOnDropHandle, TaskTracker},
};

use crate::{
    CloseOnFork, HandshakeError, MemoryStore, StoreError, StoreUrl, Trust, grpc, means_loopback,
    net, tcp, url::host_and_port,
};

const CLOSE_LIMIT: Duration = Duration::from_secs(5);

/// What a [`StoreServer`] speaks.
#[derive(Clone, Debug)]
pub enum Protocol {
    /// tensor-rpc's own service, for clients that prove the secret.
    Grpc(Trust),
    /// PyTorch's TCPStore protocol, which is open to anyone and not encrypted.
    Tcp,
}

/// Serves an in-memory store. Dropping it closes it at once.
pub struct StoreServer {
    shared: Arc<Shared>,
    local_addr: SocketAddr,
    acceptor: AbortOnDropHandle<()>,
}

struct Shared {
    /// Here and not in the acceptor's task, so that the port closes without waiting for that.
    listener: Mutex<Option<CloseOnFork<TcpListener>>>,
    store: MemoryStore,
    protocol: Protocol,
    clients: TaskTracker,
    dropped: CancellationToken,
}

impl StoreServer {
    /// Serves an empty `grpc://` store on exactly `addr`. Port 0 picks a free port.
    pub async fn bind(addr: SocketAddr, trust: impl Into<Trust>) -> Result<Self, StoreError> {
        Self::start(addr, Protocol::Grpc(trust.into()), MemoryStore::new())
    }

    /// Serves an empty store on the first of the addresses of `host` that this host has.
    ///
    /// A name other than `localhost` that leads to loopback is how some systems know their own
    /// host, which others know by another address. Then it listens on every interface.
    pub async fn host(host: &str, port: u16, protocol: Protocol) -> Result<Self, StoreError> {
        Ok(on_host(host, port, protocol, MemoryStore::new()).await?.0)
    }

    fn start(addr: SocketAddr, protocol: Protocol, store: MemoryStore) -> Result<Self, StoreError> {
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
            store,
            protocol,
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
        let (host, port) = (self.local_addr.ip().to_string(), self.local_addr.port());
        match self.shared.protocol {
            Protocol::Grpc(_) => StoreUrl::Grpc { host, port },
            Protocol::Tcp => StoreUrl::Tcp { host, port },
        }
    }

    /// The served data, without a connection. Over `tcp://`, clients put a slash before each key.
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

    async fn admit(
        self: Arc<Self>,
        mut stream: CloseOnFork<TcpStream>,
    ) -> Result<(), HandshakeError> {
        let (store, peer) = (self.store.clone(), stream.peer_addr()?);
        match &self.protocol {
            Protocol::Grpc(trust) => {
                self.spawn(grpc::serve(store, peer, grpc::admit(stream, trust).await?));
            }
            Protocol::Tcp => {
                tcp::admit(&mut stream).await?;
                self.spawn(tcp::serve(store, peer, stream));
            }
        }
        Ok(())
    }

    fn spawn(&self, serving: impl Future<Output = ()> + Send + 'static) {
        self.clients
            .spawn(self.dropped.clone().run_until_cancelled_owned(serving));
    }
}

/// Serves `store` as [`StoreServer::host`] does. Also gives the address that the name led to.
pub(crate) async fn on_host(
    host: &str,
    port: u16,
    protocol: Protocol,
    store: MemoryStore,
) -> Result<(StoreServer, IpAddr), StoreError> {
    let unusable = |cause| StoreError::CannotListen {
        address: host_and_port(host, port),
        cause,
    };
    let addresses: Vec<_> = lookup_host((host, port)).await.map_err(unusable)?.collect();
    let mut last = io::Error::other("the name has no address");
    for named in addresses {
        let ip = match named.ip() {
            ip if !ip.is_loopback() || means_loopback(host) => ip,
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let mut address = named;
        address.set_ip(ip);
        match StoreServer::start(address, protocol.clone(), store.clone()) {
            Err(StoreError::CannotListen { cause, .. }) => last = cause,
            started => return Ok((started?, named.ip())),
        }
    }
    Err(unusable(last))
}
