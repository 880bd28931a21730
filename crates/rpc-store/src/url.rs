//! The URLs that name a store.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr},
    path::PathBuf,
    str::FromStr,
};

const DEFAULT_ETCD_PREFIX: &str = "tensor-rpc";

/// Where a group's store is. A host is a name or an IP address, without brackets.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each URL shows what its fields mean")]
pub enum StoreUrl {
    /// `env://`: as `tcp://`, at `MASTER_ADDR` and `MASTER_PORT`.
    Env,
    /// `tcp://HOST:PORT`: PyTorch's TCPStore protocol. Rank 0 hosts it, unless it runs already.
    Tcp { host: String, port: u16 },
    /// `grpc://HOST:PORT`: a [`StoreServer`](crate::StoreServer) that somebody else runs.
    Grpc { host: String, port: u16 },
    /// `file:///PATH`: a file that every worker can reach and lock.
    File { path: PathBuf },
    /// `etcd://HOST:PORT,HOST:PORT/PREFIX`: an etcd cluster. Opening it needs the `etcd` feature.
    Etcd {
        members: Vec<(String, u16)>,
        prefix: String,
    },
}

/// Why some text is not a [`StoreUrl`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{text:?} is not a store URL: {cause}. Write env://, tcp://HOST:PORT, grpc://HOST:PORT, \
     file:///PATH or etcd://HOST:PORT"
)]
pub struct UrlError {
    text: String,
    cause: &'static str,
}

impl FromStr for StoreUrl {
    type Err = UrlError;

    fn from_str(text: &str) -> Result<Self, UrlError> {
        parse(text.trim()).map_err(|cause| UrlError {
            text: text.to_owned(),
            cause,
        })
    }
}

fn parse(text: &str) -> Result<StoreUrl, &'static str> {
    let (scheme, rest) = text.split_once("://").ok_or("it has no scheme")?;
    if rest.contains('?') {
        return Err("it takes no query; give the rank and size as RANK and WORLD_SIZE");
    }
    let bare = rest.trim_end_matches('/');
    match &*scheme.to_ascii_lowercase() {
        "env" if bare.is_empty() => Ok(StoreUrl::Env),
        "env" => Err("nothing may follow env://"),
        "tcp" => address(bare).map(|(host, port)| StoreUrl::Tcp { host, port }),
        "grpc" => address(bare).map(|(host, port)| StoreUrl::Grpc { host, port }),
        "file" if !rest.starts_with('/') => Err("the path must be absolute, with a third slash"),
        "file" if rest.ends_with('/') => Err("the path must name a file, not a folder"),
        "file" => Ok(StoreUrl::File { path: rest.into() }),
        "etcd" => {
            let (members, prefix) = bare.split_once('/').unwrap_or((bare, DEFAULT_ETCD_PREFIX));
            let members = members.split(',').map(|member| address(member.trim()));
            let (members, prefix) = (members.collect::<Result<_, _>>()?, prefix.to_owned());
            Ok(StoreUrl::Etcd { members, prefix })
        }
        _ => Err("its scheme is not supported"),
    }
}

fn address(text: &str) -> Result<(String, u16), &'static str> {
    let split = text.rsplit_once(':').filter(|_| !text.ends_with(']'));
    let (host, port) = split.ok_or("it has no port")?;
    let port = port.parse().ok().filter(|&port| port != 0);
    let port = port.ok_or("the port must be a number from 1 to 65535")?;
    let bare = unbracket(host);
    match is_host(bare) && bare.contains(':') == (bare != host) {
        true => Ok((bare.to_ascii_lowercase(), port)),
        false => Err("the host must be a name, an IPv4 address or [an IPv6 address]"),
    }
}

impl fmt::Display for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Env => f.write_str("env://"),
            Self::Tcp { host, port } => write!(f, "tcp://{}", host_and_port(host, *port)),
            Self::Grpc { host, port } => write!(f, "grpc://{}", host_and_port(host, *port)),
            Self::File { path } => write!(f, "file://{}", path.display()),
            Self::Etcd { members, prefix } => {
                let members = members
                    .iter()
                    .map(|(host, port)| host_and_port(host, *port));
                let members: Vec<_> = members.collect();
                write!(f, "etcd://{}/{prefix}", members.join(","))
            }
        }
    }
}

/// Whether `text` has the form of a host name or an IP address.
pub(crate) fn is_host(text: &str) -> bool {
    let in_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    let without_zone = text.split_once('%').map_or(text, |(address, _)| address);
    (!text.is_empty() && text.chars().all(in_name)) || without_zone.parse::<Ipv6Addr>().is_ok()
}

/// Whether whoever names `host` asks for loopback: it is such an address, or a form of `localhost`.
///
/// Any other name may lead to loopback on its own host and yet be reachable from others, as Debian
/// puts a host's name at 127.0.1.1.
pub fn means_loopback(host: &str) -> bool {
    let host = host.trim_end_matches('.').to_ascii_lowercase();
    if let Ok(address) = host.parse::<IpAddr>() {
        return address.to_canonical().is_loopback();
    }
    let usual = [
        "localhost",
        "localhost4",
        "localhost6",
        "ip6-localhost",
        "ip6-loopback",
    ];
    // The resolver also takes short addresses, such as 127.1.
    let numeric = host.chars().all(|c| c.is_ascii_digit() || c == '.');
    (numeric && host.starts_with("127."))
        || usual.contains(&host.split('.').next().unwrap_or_default())
        || host.ends_with(".localhost")
}

/// Takes the brackets off an IPv6 address.
pub(crate) fn unbracket(host: &str) -> &str {
    let inside = host.strip_prefix('[').and_then(|h| h.strip_suffix(']'));
    inside.unwrap_or(host)
}

/// An address as messages show it.
pub(crate) fn host_and_port(host: &str, port: u16) -> String {
    match host.contains(':') {
        true => format!("[{}]:{port}", host.escape_debug()),
        false => format!("{}:{port}", host.escape_debug()),
    }
}
