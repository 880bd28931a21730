//! The URLs that name a store.

use std::{fmt, net::Ipv6Addr, str::FromStr};

/// Where a group's store is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StoreUrl {
    /// `env://`: rank 0 hosts it at `MASTER_ADDR` and `MASTER_PORT`.
    Env,
    /// `grpc://HOST:PORT`: a [`StoreServer`](crate::StoreServer) that somebody else runs.
    Grpc {
        /// A host name or an IP address, without brackets.
        host: String,
        /// The TCP port.
        port: u16,
    },
}

/// Why some text is not a [`StoreUrl`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a store URL: {cause}. Write env:// or grpc://HOST:PORT")]
pub struct UrlError {
    text: String,
    cause: &'static str,
}

impl FromStr for StoreUrl {
    type Err = UrlError;

    fn from_str(text: &str) -> Result<Self, UrlError> {
        parse(&text.trim().to_ascii_lowercase()).map_err(|cause| UrlError {
            text: text.to_owned(),
            cause,
        })
    }
}

fn parse(text: &str) -> Result<StoreUrl, &'static str> {
    let (scheme, rest) = text.split_once("://").ok_or("it has no scheme")?;
    match (scheme, rest.trim_end_matches('/')) {
        ("env", "") => Ok(StoreUrl::Env),
        ("env", _) => Err("nothing may follow env://"),
        ("grpc", address) => {
            let (host, port) = address.rsplit_once(':').ok_or("it has no port")?;
            let port = port.parse().ok().filter(|&port| port != 0);
            let port = port.ok_or("the port must be a number from 1 to 65535")?;
            let in_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
            let bare = unbracket(host);
            let valid = match bare == host {
                true => !host.is_empty() && host.chars().all(in_name),
                false => bare.parse::<Ipv6Addr>().is_ok(),
            };
            if !valid {
                return Err("the host must be a name, an IPv4 address or [an IPv6 address]");
            }
            let host = bare.to_owned();
            Ok(StoreUrl::Grpc { host, port })
        }
        _ => Err("its scheme is not supported"),
    }
}

impl fmt::Display for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Env => f.write_str("env://"),
            Self::Grpc { host, port } => write!(f, "grpc://{}", host_and_port(host, *port)),
        }
    }
}

/// Whether `host` asks for loopback by its very name. Another name that merely leads there on this host,
/// as Debian's own name does, may lead other hosts here.
pub fn means_loopback(host: &str) -> bool {
    let host = host.trim_end_matches('.').to_ascii_lowercase();
    match host.parse::<std::net::IpAddr>() {
        Ok(ip) => ip.to_canonical().is_loopback(),
        Err(_) => host == "localhost" || host.ends_with(".localhost"),
    }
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
