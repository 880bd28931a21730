//! Loopback ports that no parallel test can take.

use std::net::{Ipv4Addr, SocketAddr};
use std::{io, mem};

use rpc_core::store::net::CloseOnFork;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

/// A loopback address that is this process's for as long as it lives.
///
/// A socket stays bound to it without listening. The kernel then never hands the port out, yet a
/// listener that asks for it with `SO_REUSEADDR` gets it, and until one does it refuses connections.
pub fn reserve_port() -> SocketAddr {
    reserve().expect("a free loopback port")
}

fn reserve() -> io::Result<SocketAddr> {
    let (family, kind) = (AddressFamily::INET, SocketType::STREAM);
    let socket =
        CloseOnFork::open(|| Ok(net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?))?;
    net::bind(&socket, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0)))?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    let address = net::getsockname(&socket)?.try_into()?;
    mem::forget(socket);
    Ok(address)
}
