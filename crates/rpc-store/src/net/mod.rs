//! TCP sockets that a forked child does not keep open.

mod close_on_fork;
mod fork;
mod gate;

use std::{
    future::poll_fn,
    io,
    net::SocketAddr,
    task::{Context, Poll, ready},
};

use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};

pub use self::{close_on_fork::CloseOnFork, gate::admit_all};

const BACKLOG: i32 = 4096;

type Accepted = (CloseOnFork<TcpStream>, SocketAddr);

fn socket_for(addr: SocketAddr) -> io::Result<CloseOnFork<Socket>> {
    let socket = CloseOnFork::open(|| Socket::new(Domain::for_address(addr), Type::STREAM, None))?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// Listens on exactly `addr`, even if connections of an earlier listener linger there.
/// Call it inside a tokio runtime.
pub fn listen(addr: SocketAddr) -> io::Result<CloseOnFork<TcpListener>> {
    let socket = socket_for(addr)?;
    socket.set_reuse_address(true)?;
    socket.bind(&addr.into())?;
    socket.listen(BACKLOG)?;
    socket.try_map(|socket| TcpListener::from_std(socket.into()))
}

/// Accepts a connection, with Nagle's algorithm off. Cancel-safe; one task per listener.
pub async fn accept(listener: &TcpListener) -> io::Result<Accepted> {
    poll_fn(|cx| poll_accept(listener, cx)).await
}

/// [`accept`], as a poll.
pub fn poll_accept(listener: &TcpListener, cx: &mut Context<'_>) -> Poll<io::Result<Accepted>> {
    let (stream, peer) = ready!(CloseOnFork::poll_accept(|| listener.poll_accept(cx)))?;
    stream.set_nodelay(true)?;
    Poll::Ready(Ok((stream, peer)))
}

/// Connects to `addr`, with Nagle's algorithm off. Cancel-safe.
pub async fn connect(addr: SocketAddr) -> io::Result<CloseOnFork<TcpStream>> {
    let socket = socket_for(addr)?;
    // The port that the system picks for this end may be one that a listener is about to bind.
    socket.set_reuse_address(true)?;
    match socket.connect(&addr.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
        _ => {}
    }
    let stream = socket.try_map(|socket| TcpStream::from_std(socket.into()))?;
    stream.writable().await?;
    if let Some(error) = stream.take_error()? {
        return Err(error);
    }
    // Dialling a free local port can be given that same port, and TCP then joins it to itself.
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    stream.set_nodelay(true)?;
    Ok(stream)
}
