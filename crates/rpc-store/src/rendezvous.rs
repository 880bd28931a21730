//! Opening the store that a URL names, and hosting it when that falls to this worker.

use std::{
    net::{IpAddr, Ipv4Addr, UdpSocket},
    sync::Arc,
    time::Duration,
};

use tokio::{net::lookup_host, time};

use crate::{
    GrpcStore, MemoryStore, PrefixStore, Protocol, Secret, Store, StoreClient, StoreError,
    StoreServer, StoreUrl, Trust,
    reminder::Reminder,
    roster, server,
    tcp::TcpBackend,
    url::{host_and_port, is_host, unbracket},
};

/// How long a rank 0 that cannot host the store looks for one that does.
const RIVAL: Duration = Duration::from_secs(2);
const LOOKUP_PAUSE: Duration = Duration::from_millis(100);
/// On a store that serves one job, a trace of that job's secret.
const JOB_SECRET: &str = "tensor-rpc/job-secret";

/// How one worker finds its group's store. The caller fills it in; it reads no variable itself.
#[derive(Clone, Debug)]
pub struct Rendezvous {
    /// The store.
    pub url: StoreUrl,
    /// `MASTER_ADDR`, for `env://`.
    pub master_addr: Option<String>,
    /// `MASTER_PORT`, for `env://`.
    pub master_port: Option<u16>,
    /// `RANK`. Rank 0 hosts the store of `env://` and `tcp://`.
    pub rank: Option<u32>,
    /// Whether a launcher such as torchrun hosts the store of `env://`, in rank 0's place.
    pub launcher_hosts: bool,
    /// How long to keep trying while the store is not up.
    pub timeout: Duration,
}

/// A store that is ready for use.
pub struct OpenStore {
    /// The store.
    pub store: Arc<dyn Store>,
    /// The server, if this worker is the host. Keep it until the group is done.
    pub server: Option<StoreServer>,
    /// Our address that reached the store, or that its host's name led to if we are the host. For
    /// a file, the address of this host's name.
    pub local_ip: IpAddr,
}

impl OpenStore {
    fn as_guest(store: impl Store, local_ip: IpAddr) -> Self {
        Self {
            store: Arc::new(store),
            server: None,
            local_ip,
        }
    }
}

impl Rendezvous {
    /// Connects to the store or, on rank 0 of `env://` and `tcp://`, starts it.
    pub async fn open(&self, trust: impl Into<Trust>) -> Result<OpenStore, StoreError> {
        let (trust, timeout) = (trust.into(), self.timeout);
        match &self.url {
            StoreUrl::Env => {
                let (host, port) = self.master()?;
                if self.rank.is_none() && !self.launcher_hosts {
                    return Err(missing("RANK", "this worker's number, counted from 0"));
                }
                self.open_tcp(host, port, &trust.secret).await
            }
            StoreUrl::Tcp { host, port } => self.open_tcp(host, *port, &trust.secret).await,
            StoreUrl::Grpc { host, port } => {
                let client = GrpcStore::connect(host, *port, &trust, timeout).await?;
                let local_ip = client.local_addr().ip();
                Ok(OpenStore::as_guest(client, local_ip))
            }
            StoreUrl::File { path } => {
                let client = StoreClient::file(path, timeout).await?;
                Ok(OpenStore::as_guest(client, own_address(timeout).await))
            }
            #[cfg(feature = "etcd")]
            StoreUrl::Etcd { members, prefix } => {
                let (client, local_ip) = crate::etcd::connect(members, prefix, timeout).await?;
                Ok(OpenStore::as_guest(client, local_ip))
            }
            #[cfg(not(feature = "etcd"))]
            StoreUrl::Etcd { .. } => Err(StoreError::NoEtcd {
                url: self.url.to_string(),
            }),
        }
    }

    /// Connects to a store that runs, without counting as one of its workers.
    pub async fn look(&self, trust: impl Into<Trust>) -> Result<OpenStore, StoreError> {
        let (host, port) = match &self.url {
            StoreUrl::Env => self.master()?,
            StoreUrl::Tcp { host, port } => (&**host, *port),
            // Its only user would make it, empty it or delete it.
            StoreUrl::File { path }
                if let unused @ (Ok(false) | Err(_)) = crate::file::is_in_use(path) =>
            {
                let cause = unused.map_or_else(
                    |error| error.to_string(),
                    |_| "no worker has it open".to_owned(),
                );
                let cause =
                    format!("{cause}. A Python group's file has .tensor-rpc after its path");
                let path = path.display().to_string();
                return Err(StoreError::File { path, cause });
            }
            _ => return self.open(trust).await,
        };
        let backend = Arc::new(TcpBackend::connect(host, port, self.timeout).await?);
        let local_ip = backend.local_addr.ip();
        Ok(OpenStore::as_guest(StoreClient::new(backend), local_ip))
    }

    /// The store's host as it was named, if it has just one.
    pub fn host(&self) -> Option<&str> {
        match &self.url {
            StoreUrl::Env => self.master_addr.as_deref().map(|h| unbracket(h.trim())),
            StoreUrl::Tcp { host, .. } | StoreUrl::Grpc { host, .. } => Some(host),
            StoreUrl::Etcd { members, .. } if members.len() == 1 => Some(&members[0].0),
            StoreUrl::Etcd { .. } | StoreUrl::File { .. } => None,
        }
    }

    fn master(&self) -> Result<(&str, u16), StoreError> {
        let host = self.host().filter(|host| !host.is_empty());
        let host = host.ok_or(missing(
            "MASTER_ADDR",
            "the name or address of rank 0's host",
        ))?;
        if !is_host(host) {
            return Err(StoreError::BadMasterAddr { text: host.into() });
        }
        let port = self.master_port.filter(|&port| port != 0);
        let port = port.ok_or(missing(
            "MASTER_PORT",
            "a free port (1 to 65535) on rank 0's host",
        ))?;
        Ok((host, port))
    }

    async fn open_tcp(
        &self,
        host: &str,
        port: u16,
        secret: &Secret,
    ) -> Result<OpenStore, StoreError> {
        let launched = self.launcher_hosts && self.url == StoreUrl::Env;
        if launched || self.rank != Some(0) {
            return visit(host, port, secret, launched, self.timeout).await;
        }
        let error = match self.embed(host, port, secret).await {
            Ok(hosted) => return Ok(hosted),
            Err(error) => error,
        };
        // The store may be PyTorch's, one that runs by itself, or another rank 0's. In the last
        // case the roster tells everyone of the clash.
        let patience = match (&self.url, &error) {
            (_, StoreError::Unreachable { .. }) => return Err(error),
            (StoreUrl::Tcp { .. }, StoreError::CannotListen { .. }) => self.timeout,
            _ => self.timeout.min(RIVAL),
        };
        let visited = visit(host, port, secret, false, patience).await;
        let joined = |_: &_| tracing::info!(%host, port, "rank 0 uses a store that runs already");
        visited.inspect(joined).or(Err(error))
    }

    async fn embed(&self, host: &str, port: u16, secret: &Secret) -> Result<OpenStore, StoreError> {
        let engine = MemoryStore::new();
        // As the protocol's clients see it.
        let store = PrefixStore::new("", Arc::new(engine.clone()));
        store.set(JOB_SECRET, &trace_of(secret)).await?;
        roster::reserve_for_one_group(&store, secret).await?;
        self.until_known(host, port).await?;
        let (server, local_ip) = server::on_host(host, port, Protocol::Tcp, engine).await?;
        Ok(OpenStore {
            store: Arc::new(store),
            server: Some(server),
            local_ip,
        })
    }

    /// Waits for the name to resolve: a scheduler may publish it only once its host has started.
    async fn until_known(&self, host: &str, port: u16) -> Result<(), StoreError> {
        let mut cause = "the name service did not answer".to_owned();
        let mut reminder = Reminder::new(self.timeout);
        let looking = async {
            while let Some(error) = lookup_host((host, port)).await.err() {
                cause = error.to_string();
                if reminder.is_due() {
                    tracing::warn!("still waiting for the address of {host:?}: {cause}");
                }
                time::sleep(LOOKUP_PAUSE).await;
            }
        };
        let found = time::timeout(self.timeout, looking).await;
        found.map_err(|_| StoreError::Unreachable {
            address: host_and_port(host, port),
            timeout: self.timeout,
            cause,
        })
    }
}

fn missing(variable: &'static str, meaning: &'static str) -> StoreError {
    StoreError::MissingVariable { variable, meaning }
}

fn trace_of(secret: &Secret) -> Vec<u8> {
    secret.prove("job secret", &[])[..8].to_vec()
}

/// Connects to a store of PyTorch's protocol, which itself asks for no secret. The store of a
/// launcher serves one job too, so there the first worker leaves the trace that rank 0 would.
async fn visit(
    host: &str,
    port: u16,
    secret: &Secret,
    launched: bool,
    timeout: Duration,
) -> Result<OpenStore, StoreError> {
    let backend = Arc::new(TcpBackend::connect(host, port, timeout).await?);
    let client = StoreClient::new(backend.clone());
    let checking = async {
        let ours = trace_of(secret);
        let theirs = match launched {
            true => client.compare_set(JOB_SECRET, b"", &ours).await?,
            false if client.check(&[JOB_SECRET]).await? => client.get(JOB_SECRET).await?,
            false => ours.clone(),
        };
        if theirs != ours {
            let address = host_and_port(host, port);
            return Err(StoreError::WrongSecret { address });
        }
        backend.answer_roll().await
    };
    let checked = time::timeout(timeout.max(RIVAL), checking).await;
    checked.map_err(|_| StoreError::Disconnected {
        address: host_and_port(host, port),
        cause: "it stopped answering".into(),
    })??;
    Ok(OpenStore::as_guest(client, backend.local_addr.ip()))
}

/// The first address of this host's name that others could reach, or else loopback.
async fn own_address(timeout: Duration) -> IpAddr {
    let system = rustix::system::uname();
    let name = system.nodename().to_string_lossy();
    let found = time::timeout(timeout, lookup_host((&*name, 0))).await;
    let mut addresses = found.into_iter().flatten().flatten().map(|at| at.ip());
    let ours = addresses.find(|&ip| !ip.is_loopback() && UdpSocket::bind((ip, 0)).is_ok());
    ours.unwrap_or(Ipv4Addr::LOCALHOST.into())
}
