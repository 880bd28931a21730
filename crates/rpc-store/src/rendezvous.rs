//! Opening the store that a URL names, and hosting it when that falls to this worker.

use std::{io, net::IpAddr, sync::Arc, time::Duration};

use crate::{
    GrpcStore, Store, StoreError, StoreServer, StoreUrl, Trust, roster,
    url::{host_and_port, unbracket},
};

/// How long a rank 0 that cannot host the store looks for one that does.
const RIVAL: Duration = Duration::from_millis(500);

/// How one worker finds its group's store. The caller fills it in; it reads no variable itself.
#[derive(Clone, Debug)]
pub struct Rendezvous {
    /// The store.
    pub url: StoreUrl,
    /// `MASTER_ADDR`, for `env://`.
    pub master_addr: Option<String>,
    /// `MASTER_PORT`, for `env://`.
    pub master_port: Option<u16>,
    /// `RANK`, for `env://`.
    pub rank: Option<u32>,
    /// How long to keep trying while the store is not up.
    pub timeout: Duration,
}

/// A store that is ready for use.
pub struct OpenStore {
    /// The store.
    pub store: Arc<dyn Store>,
    /// The server, if this worker is the host. Keep it until the group is done.
    pub server: Option<StoreServer>,
    /// Our address that reached the store; on the host, the address it listens on.
    pub local_ip: IpAddr,
}

impl Rendezvous {
    /// Connects to the store or, on rank 0 of `env://`, starts it.
    pub async fn open(&self, trust: impl Into<Trust>) -> Result<OpenStore, StoreError> {
        let trust = &trust.into();
        let (host, port) = match &self.url {
            StoreUrl::Grpc { host, port } => (host.as_str(), *port),
            StoreUrl::Env => match self.variables()? {
                (host, port, 0) => {
                    return match embed(host, port, trust).await {
                        // If another rank 0 hosts the store, the roster tells everyone of the clash.
                        Err(error) => connect(host, port, trust, RIVAL).await.or(Err(error)),
                        hosted => hosted,
                    };
                }
                (host, port, _) => (host, port),
            },
        };
        connect(host, port, trust, self.timeout).await
    }

    /// The store's host as the user named it, if it is at one.
    pub fn host(&self) -> Option<&str> {
        match &self.url {
            StoreUrl::Grpc { host, .. } => Some(host),
            StoreUrl::Env => Some(self.variables().ok()?.0),
        }
    }

    fn variables(&self) -> Result<(&str, u16, u32), StoreError> {
        let missing = |variable, meaning| StoreError::MissingVariable { variable, meaning };
        let host = self.master_addr.as_deref().map(|h| unbracket(h.trim()));
        let host = host.filter(|host| !host.is_empty());
        let port = self.master_port.filter(|&port| port != 0);
        Ok((
            host.ok_or(missing(
                "MASTER_ADDR",
                "the name or address of rank 0's host",
            ))?,
            port.ok_or(missing(
                "MASTER_PORT",
                "a free port (1 to 65535) on rank 0's host",
            ))?,
            self.rank
                .ok_or(missing("RANK", "this worker's number, counted from 0"))?,
        ))
    }
}

async fn connect(
    host: &str,
    port: u16,
    trust: &Trust,
    timeout: Duration,
) -> Result<OpenStore, StoreError> {
    let client = GrpcStore::connect(host, port, trust, timeout).await?;
    Ok(OpenStore {
        local_ip: client.local_addr().ip(),
        store: Arc::new(client),
        server: None,
    })
}

async fn embed(host: &str, port: u16, trust: &Trust) -> Result<OpenStore, StoreError> {
    let server = bind(host, port, trust).await?;
    let store = server.store();
    roster::reserve_for_one_group(&store, &trust.secret).await?;
    Ok(OpenStore {
        store: Arc::new(store),
        local_ip: server.local_addr().ip(),
        server: Some(server),
    })
}

/// Binds the first of the name's addresses that this host has. Clients try them all.
async fn bind(host: &str, port: u16, trust: &Trust) -> Result<StoreServer, StoreError> {
    let unusable = |cause| StoreError::CannotListen {
        address: host_and_port(host, port),
        cause,
    };
    let mut last = io::Error::other("the name has no address");
    let addresses = tokio::net::lookup_host((host, port)).await;
    for address in addresses.map_err(unusable)? {
        match StoreServer::bind(address, trust).await {
            Err(StoreError::CannotListen { cause, .. }) => last = cause,
            bound => return bound,
        }
    }
    Err(unusable(last))
}
