//! Where a worker can be reached: its listeners, and the visitors that they let in.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::StreamExt;
use parking_lot::Mutex;
use rpc_store::cipher::Secured;
use rpc_store::{CloseOnFork, Encryption, HandshakeError, Secret, net};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::carrier::{ByteStream, Carrier, Listening};
use super::endpoint::{Contact, Endpoint, Reach};
use super::grpc::{self, Grpc};
use super::handshake;
use super::pipe::Pipe;
use super::route::Route;
#[cfg(memfd)]
use super::shm;
use super::visitor::{Connection, Visitor};
use crate::error::JoinError;
use crate::id::Transport;
use crate::settings::Settings;

type Door = mpsc::UnboundedSender<Visitor>;

/// The agents of this process that take local links, by process id and incarnation. A forked child
/// inherits the table, and must not find its parent's agents there.
static LOCAL: Mutex<BTreeMap<(u32, [u8; 16]), Door>> = Mutex::new(BTreeMap::new());

/// A worker's listeners. Peers can connect at once, and are served once the group is known.
pub(crate) struct Listeners {
    pub(crate) incarnation: [u8; 16],
    pub(crate) contact: Contact,
    pub(crate) address: Option<SocketAddr>,
    pub(crate) reach: Reach,
    /// For TCP links and gRPC links alike.
    port: Option<CloseOnFork<TcpListener>>,
    grpc: Option<grpc::Server>,
    carried: Vec<(Transport, Listening)>,
    #[cfg(memfd)]
    unix: Option<CloseOnFork<tokio::net::UnixListener>>,
    local: Option<LocalEntry>,
    visitors: (Door, mpsc::UnboundedReceiver<Visitor>),
}

struct LocalEntry([u8; 16]);

impl Drop for LocalEntry {
    fn drop(&mut self) {
        LOCAL.lock().remove(&(std::process::id(), self.0));
    }
}

pub(super) fn find_local(incarnation: [u8; 16]) -> Option<Door> {
    LOCAL
        .lock()
        .get(&(std::process::id(), incarnation))
        .cloned()
}

impl Listeners {
    pub(crate) async fn bind(
        settings: &Settings,
        secret: &Secret,
        route: Route,
        custom: &[Arc<dyn Carrier>],
    ) -> Result<Self, JoinError> {
        let (incarnation, visitors) = (secret.marked_nonce(), mpsc::unbounded_channel());
        let allowed = |transport| settings.transports.contains(transport);
        let wanted = settings.bind.unwrap_or((route.ip_to_bind(), 0).into());
        let failed = |cause| JoinError::Listen {
            address: wanted.to_string(),
            cause,
        };
        let port = (allowed(Transport::Tcp) || allowed(Transport::Grpc))
            .then(|| net::listen(wanted))
            .transpose()
            .map_err(failed)?;
        let address = port.as_ref().map(|port| port.local_addr());
        let address = address.transpose().map_err(failed)?;
        let published = address.map(|bound| route.publish(bound, &settings.advertise).to_string());

        let (mut reach, mut addresses) = (Reach::new(settings, route, custom)?, BTreeMap::new());
        if let Some(published) = published.clone().filter(|_| allowed(Transport::Tcp)) {
            addresses.insert(Transport::Tcp.to_string(), published);
        }
        let grpc = published
            .filter(|_| allowed(Transport::Grpc))
            .map(|published| {
                let (carrier, server) = Grpc::new(reach.route.clone(), published);
                reach.carriers.push((Transport::Grpc, Arc::new(carrier)));
                server
            });
        let mut carried = Vec::new();
        for (transport, carrier) in &reach.carriers {
            let listening = carrier.listen(wanted.ip()).await;
            let listening = listening.map_err(|cause| JoinError::Listen {
                address: format!("the carrier \"{transport}\""),
                cause,
            })?;
            addresses.insert(transport.to_string(), listening.address.clone());
            carried.push((*transport, listening));
        }

        #[cfg(memfd)]
        let unix = allowed(Transport::SharedMemory)
            .then(|| shm::unix::listen(incarnation))
            .and_then(|unix| {
                unix.inspect_err(
                    |error| tracing::warn!(%error, "cannot listen for shared-memory links"),
                )
                .ok()
            });
        let local = allowed(Transport::Local).then(|| {
            LOCAL
                .lock()
                .insert((std::process::id(), incarnation), visitors.0.clone());
            LocalEntry(incarnation)
        });
        let contact = Contact {
            shared_memory: cfg_select! { memfd => { unix.is_some() } _ => { false } },
            addresses,
            max_message_size: settings.max_message_size as u64,
            shared_memory_size: settings.shared_memory_size as u64,
            ..Contact::default()
        };
        Ok(Self {
            incarnation,
            contact,
            address,
            reach,
            port,
            grpc,
            carried,
            #[cfg(memfd)]
            unix,
            local,
            visitors,
        })
    }

    /// Lets members in until the returned tasks are ended.
    pub(crate) fn serve(
        self,
        endpoint: &Arc<Endpoint>,
    ) -> (JoinSet<()>, mpsc::UnboundedReceiver<Visitor>) {
        let (mut tasks, (door, visitors)) = (JoinSet::new(), self.visitors);
        let porter = Porter {
            endpoint: endpoint.clone(),
            door,
        };
        if let Some(listener) = self.port {
            let (porter, grpc) = (porter.clone(), self.grpc);
            let accept = move |cx: &mut Context<'_>| net::poll_accept(&listener, cx);
            let admit = move |stream| porter.clone().admit_on_port(stream, grpc.clone());
            tasks.spawn(net::admit_all(accept, admit));
        }
        for (transport, mut listening) in self.carried {
            let porter = porter.clone();
            let accept = move |cx: &mut Context<'_>| match listening.streams.poll_next_unpin(cx) {
                Poll::Ready(Some(stream)) => Poll::Ready(stream.map(|stream| (stream, transport))),
                Poll::Ready(None) | Poll::Pending => Poll::Pending,
            };
            let admit = move |stream| porter.clone().admit(transport, Box::new(stream));
            tasks.spawn(net::admit_all(accept, admit));
        }
        #[cfg(memfd)]
        if let Some(listener) = self.unix {
            let accept = move |cx: &mut Context<'_>| {
                let accepted = CloseOnFork::poll_accept(|| listener.poll_accept(cx));
                accepted.map_ok(|(stream, _)| (stream, "this host"))
            };
            let admit = move |stream| {
                let wrap = |stream| shm::unrelayed(stream).map(Connection::Unix);
                porter.clone().check(stream, shm::ENCRYPTION, wrap)
            };
            tasks.spawn(net::admit_all(accept, admit));
        }
        tasks.spawn(async move {
            let _listed = self.local;
            std::future::pending().await
        });
        (tasks, visitors)
    }
}

/// Checks who is at the other end of a connection, and passes members on.
#[derive(Clone)]
struct Porter {
    endpoint: Arc<Endpoint>,
    door: Door,
}

impl Porter {
    async fn admit_on_port(
        self,
        stream: CloseOnFork<TcpStream>,
        grpc: Option<grpc::Server>,
    ) -> Result<(), HandshakeError> {
        if let Some(grpc) = grpc {
            let mut first = [0];
            stream.peek(&mut first).await?;
            let takes_tcp = self.endpoint.settings.transports.contains(Transport::Tcp);
            if first == [grpc::Server::FIRST_BYTE] || !takes_tcp {
                grpc.admit(stream).await;
                return Ok(());
            }
        }
        self.admit(Transport::Tcp, Box::new(stream)).await
    }

    async fn admit(self, transport: Transport, pipe: Box<dyn Pipe>) -> Result<(), HandshakeError> {
        let encryption = pipe.encryption(self.endpoint.settings.encryption);
        let wrap = move |stream| Ok(Connection::Piped(transport, Box::new(stream)));
        self.check(pipe, encryption, wrap).await
    }

    async fn check<S: ByteStream>(
        self,
        stream: S,
        encryption: Encryption,
        wrap: impl FnOnce(Secured<S>) -> io::Result<Connection>,
    ) -> Result<(), HandshakeError> {
        let credentials = &self.endpoint.credentials;
        let (peer, mut stream) = credentials.as_acceptor(stream, encryption).await?;
        let offer = handshake::read(&mut stream).await?;
        // The door is shut only when the agent is stopping.
        let _ = self.door.send(Visitor {
            peer,
            offer,
            connection: wrap(stream)?,
        });
        Ok(())
    }
}
