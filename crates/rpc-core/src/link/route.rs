//! Which address a worker listens on and publishes, and how it reaches the published ones.
//!
//! A worker publishes the address that reached the store. On the store's own host that may be a
//! loopback address, though the store's name leads others here. Such a worker publishes only its
//! port, and each peer dials it on the host where that peer found the store.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use rpc_store::{CloseOnFork, net};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

use crate::id::Address;

/// How long an address may stay silent while there is another way to try.
pub(super) const SILENCE: Duration = Duration::from_secs(2);

/// How this worker reached its store.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Route {
    pub(crate) local_ip: IpAddr,
    /// As the user named it. `None` for a store that is not at one host.
    pub(crate) store_host: Option<String>,
}

impl Route {
    fn is_beside_store(&self) -> bool {
        let ip = self.local_ip.to_canonical();
        self.store_host.is_some() && (ip.is_loopback() || ip.is_unspecified())
    }

    /// Where to listen, unless the settings say.
    pub(super) fn ip_to_bind(&self) -> IpAddr {
        match &self.store_host {
            Some(host) if self.local_ip.is_loopback() && !rpc_store::means_loopback(host) => {
                Ipv4Addr::UNSPECIFIED.into()
            }
            _ => self.local_ip,
        }
    }

    /// What to publish for a listener on `bound`, if the user has asked for `wish`.
    pub(super) fn publish(&self, bound: SocketAddr, wish: &Address) -> Address {
        let own = Address::from(
            match bound.ip().is_unspecified() && !self.is_beside_store() {
                true => SocketAddr::new(self.local_ip, bound.port()),
                false => bound,
            },
        );
        Address {
            host: if wish.host.is_empty() {
                own.host
            } else {
                wish.host.clone()
            },
            port: if wish.port == 0 { own.port } else { wish.port },
        }
    }

    /// Completes what a peer has published.
    pub(super) fn locate(&self, published: &str) -> io::Result<Address> {
        let mut address: Address = published.parse().map_err(io::Error::other)?;
        if address.host.is_empty() {
            let own = || self.local_ip.to_string();
            address.host = self.store_host.clone().unwrap_or_else(own);
        }
        Ok(address)
    }
}

/// Connects to the first of the host's addresses that answers.
pub(super) async fn connect(address: &Address) -> io::Result<CloseOnFork<TcpStream>> {
    let all: Vec<_> = lookup_host(address.to_string()).await?.collect();
    let mut failure: Option<io::Error> = None;
    for (index, &one) in all.iter().enumerate() {
        let error = match patiently(index + 1 < all.len(), net::connect(one)).await {
            Ok(stream) => return Ok(stream),
            Err(error) => error,
        };
        // A refusal is taken for the worker's death, so it stands only if every address refused.
        if failure.is_none() || error.kind() != io::ErrorKind::ConnectionRefused {
            failure = Some(error);
        }
    }
    Err(failure.unwrap_or_else(|| io::Error::other("the name has no address")))
}

/// Awaits a connection, but only for [`SILENCE`] if there is an `alternative`.
pub(super) async fn patiently<S>(
    alternative: bool,
    connection: impl Future<Output = io::Result<S>>,
) -> io::Result<S> {
    let silent = |_| {
        Err(io::Error::new(
            io::ErrorKind::TimedOut,
            "it does not answer",
        ))
    };
    match alternative {
        true => timeout(SILENCE, connection).await.unwrap_or_else(silent),
        false => connection.await,
    }
}
