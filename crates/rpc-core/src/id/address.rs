//! The address at which peers dial a worker.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

/// A host name or IP address, and a port. Either may be left out, to mean the worker's own.
///
/// ```
/// # use rpc_core::Address;
/// assert_eq!("node3:7000".parse(), Ok(Address::from(("node3", 7000))));
/// assert_eq!("[::1]".parse(), Ok(Address::from(("::1", 0))));
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Address {
    /// Without brackets. Empty if left out.
    pub(crate) host: String,
    /// Zero if left out.
    pub(crate) port: u16,
}

impl From<(&str, u16)> for Address {
    fn from((host, port): (&str, u16)) -> Self {
        let host = host.trim().trim_matches(['[', ']']);
        let any = host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified());
        let host = if any { "" } else { host }.to_owned();
        Self { host, port }
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        let text = address.to_string();
        text.parse().expect("a socket address is an address")
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_ipv6 = |host: &str| {
            let without_scope = host.split('%').next().unwrap_or(host);
            without_scope.parse::<Ipv6Addr>().is_ok()
        };
        let text = text.trim();
        let (host, port) = match text.rsplit_once(':') {
            Some(parts) if !is_ipv6(text) && !text.ends_with(']') => parts,
            _ => (text, "0"),
        };
        let in_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        match port.parse() {
            Ok(port) if host.chars().all(in_name) || is_ipv6(host.trim_matches(['[', ']'])) => {
                Ok((host, port).into())
            }
            _ => Err("expected a host name or an IP address, with or without a port"),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_people_type_them() {
        for (text, clean) in [
            (" node-3.example:7000\n", "node-3.example:7000"),
            ("node3", "node3:0"),
            ("10.1.2.3", "10.1.2.3:0"),
            ("::1", "[::1]:0"),
            ("[fe80::1%2]:80", "[fe80::1%2]:80"),
            ("0.0.0.0:80", ":80"),
            (":80", ":80"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), clean);
        }
        for bad in ["node3:70000", "node3:", "http://node3:80", "a b", "[node3]"] {
            assert!(bad.parse::<Address>().is_err(), "{bad}");
        }
    }
}
