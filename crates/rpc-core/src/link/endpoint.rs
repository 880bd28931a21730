//! Where a worker can be reached: its listeners, and the visitors that they let in.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use rpc_store::{CloseOnFork, HandshakeError, Roster, Secret, net};
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::handshake::{self, Credentials};
use super::lanes::{Setup, Stream};
#[cfg(memfd)]
use super::shm;
use super::visitor::{Connection, Visitor};
use super::{Ends, local};
use crate::error::JoinError;
use crate::id::{Transport, WorkerId};
use crate::settings::Settings;

type Door = mpsc::UnboundedSender<Visitor>;

/// The agents of this process that take local links, by process id and incarnation. A forked child
/// inherits the table, and must not find its parent's agents there.
static LOCAL: Mutex<BTreeMap<(u32, [u8; 16]), Door>> = Mutex::new(BTreeMap::new());

/// What a worker publishes in the roster.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Contact {
    /// Whether it listens on the Unix socket that is named after its incarnation.
    #[prost(bool, tag = "1")]
    pub(super) shared_memory: bool,
    #[prost(string, optional, tag = "2")]
    pub(super) tcp: Option<String>,
    #[prost(uint64, tag = "3")]
    pub(crate) max_message_size: u64,
    #[prost(uint64, tag = "4")]
    pub(super) shared_memory_size: u64,
    /// Its device list and maps, as MessagePack.
    #[prost(bytes, tag = "5")]
    pub(crate) devices: Vec<u8>,
}

/// A worker's listeners. Peers can connect at once, and are served once the group is known.
pub(crate) struct Listeners {
    pub(crate) incarnation: [u8; 16],
    pub(crate) contact: Contact,
    pub(crate) address: Option<SocketAddr>,
    tcp: Option<CloseOnFork<TcpListener>>,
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
    /// `route` is this host's address towards the others, for when the settings name none.
    pub(crate) fn bind(settings: &Settings, route: std::net::IpAddr) -> Result<Self, JoinError> {
        let (incarnation, visitors) = (rpc_store::nonce(), mpsc::unbounded_channel());
        let allowed = |transport| settings.transports.contains(transport);
        let wanted = settings.bind.unwrap_or((route, 0).into());
        let failed = |cause| JoinError::Listen {
            address: wanted.to_string(),
            cause,
        };
        let tcp = allowed(Transport::Tcp)
            .then(|| net::listen(wanted))
            .transpose()
            .map_err(failed)?;
        let address = tcp
            .as_ref()
            .map(|tcp| tcp.local_addr())
            .transpose()
            .map_err(failed)?;
        let advertised = address.map(|bound| {
            let named = settings.advertise.unwrap_or(bound);
            let ip = if named.ip().is_unspecified() {
                route
            } else {
                named.ip()
            };
            SocketAddr::new(
                ip,
                if named.port() == 0 {
                    bound.port()
                } else {
                    named.port()
                },
            )
        });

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
            tcp: advertised.map(|address| address.to_string()),
            max_message_size: settings.max_message_size as u64,
            shared_memory_size: settings.shared_memory_size as u64,
            devices: Vec::new(),
        };
        Ok(Self {
            incarnation,
            contact,
            address,
            tcp,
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
        if let Some(listener) = self.tcp {
            let accept = move |cx: &mut Context<'_>| net::poll_accept(&listener, cx);
            tasks.spawn(
                endpoint
                    .clone()
                    .admit_all(accept, Connection::Tcp, door.clone()),
            );
        }
        #[cfg(memfd)]
        if let Some(listener) = self.unix {
            let accept = move |cx: &mut Context<'_>| {
                let accepted = CloseOnFork::poll_accept(|| listener.poll_accept(cx));
                accepted.map_ok(|(stream, _)| (stream, "this host"))
            };
            tasks.spawn(endpoint.clone().admit_all(accept, Connection::Unix, door));
        }
        tasks.spawn(async move {
            let _listed = self.local;
            std::future::pending().await
        });
        (tasks, visitors)
    }
}

/// A worker's means to open links, once it knows its group.
pub(crate) struct Endpoint {
    pub(super) credentials: Credentials,
    pub(super) contacts: Vec<Contact>,
    pub(super) settings: Settings,
    pub(super) runtime: Handle,
}

impl Endpoint {
    /// Call it on the agent's own runtime.
    pub(crate) fn new(settings: Settings, secret: Secret, roster: Roster) -> io::Result<Arc<Self>> {
        let contacts = roster
            .members
            .iter()
            .map(|member| prost::Message::decode(&member.contact[..]));
        let contacts = contacts
            .collect::<Result<_, _>>()
            .map_err(io::Error::other)?;
        let credentials = Credentials { secret, roster };
        Ok(Arc::new(Self {
            credentials,
            contacts,
            settings,
            runtime: Handle::current(),
        }))
    }

    pub(crate) fn contact(&self, worker: WorkerId) -> &Contact {
        &self.contacts[worker.index()]
    }

    pub(crate) fn loopback() -> Ends {
        local::loopback()
    }

    /// For a link on which the other side opens the lanes.
    pub(super) fn setup(&self) -> Setup {
        let max_message_size = self.settings.max_message_size;
        Setup {
            runtime: self.runtime.clone(),
            max_message_size,
            dials: Vec::new(),
        }
    }

    async fn admit_all<S: Stream + 'static, A: std::fmt::Display + Send + 'static>(
        self: Arc<Self>,
        accept: impl FnMut(&mut Context<'_>) -> Poll<io::Result<(S, A)>>,
        wrap: fn(S) -> Connection,
        door: Door,
    ) {
        net::admit_all(accept, |mut stream| {
            let (this, door) = (self.clone(), door.clone());
            async move {
                let peer = this.credentials.as_acceptor(&mut stream).await?;
                let offer = handshake::read(&mut stream).await?;
                // The door is shut only when the agent is stopping.
                let _ = door.send(Visitor {
                    peer,
                    offer,
                    connection: wrap(stream),
                });
                Ok::<_, HandshakeError>(())
            }
        })
        .await
    }
}
