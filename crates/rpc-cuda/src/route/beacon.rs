//! How one process shows another that it may still have a segment mapped, with no link between them.
//!
//! A beacon is a socket with a random name in Linux's abstract namespace. It carries nothing. The name
//! goes when the socket is closed or its process dies, and not when that is merely frozen or cut off.

use std::io;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use rpc_core::store::net::CloseOnFork;

use super::note::Nonce;

pub(super) struct Beacon {
    pub(super) name: Nonce,
    _socket: CloseOnFork<UnixDatagram>,
}

impl Beacon {
    pub(super) fn light() -> io::Result<Self> {
        let name = rpc_core::store::nonce();
        let _socket = CloseOnFork::open(|| UnixDatagram::bind_addr(&address(name)?))?;
        Ok(Self { name, _socket })
    }

    /// Whether a beacon of that name is lit where this process can see it.
    pub(super) fn is_lit(name: Nonce) -> io::Result<bool> {
        match UnixDatagram::unbound()?.connect_addr(&address(name)?) {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Ok(false),
            connected => connected.map(|()| true),
        }
    }
}

#[cfg(target_os = "linux")]
fn address(name: Nonce) -> io::Result<SocketAddr> {
    use std::os::linux::net::SocketAddrExt;
    SocketAddr::from_abstract_name(format!(
        "tensor-rpc-cuda-{:032x}",
        u128::from_le_bytes(name)
    ))
}

#[cfg(not(target_os = "linux"))]
fn address(_: Nonce) -> io::Result<SocketAddr> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_beacon_is_seen_until_it_is_dropped() {
        let beacon = Beacon::light().unwrap();
        let name = beacon.name;
        assert!(Beacon::is_lit(name).unwrap() && Beacon::is_lit(name).unwrap());
        drop(beacon);
        assert!(!Beacon::is_lit(name).unwrap());
    }
}
