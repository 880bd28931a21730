//! Unix sockets in the abstract namespace, which leave no file behind, and passing a descriptor.

use std::collections::BTreeSet;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rpc_store::CloseOnFork;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SocketAddrUnix, SocketFlags, SocketType,
};
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};

use crate::link::socket::NO_SIGNAL;

const PREFIX: &str = "tensor-rpc/";
const BACKLOG: i32 = 4096;
const ONE_DESCRIPTOR: usize = rustix::cmsg_space!(ScmRights(1));

/// A new socket, and the address of the worker with this incarnation.
fn socket(incarnation: [u8; 16]) -> io::Result<(CloseOnFork<OwnedFd>, SocketAddrUnix)> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let make = || {
        Ok(net::socket_with(
            AddressFamily::UNIX,
            SocketType::STREAM,
            flags,
            None,
        )?)
    };
    let name = format!("{PREFIX}{:032x}", u128::from_be_bytes(incarnation));
    Ok((
        CloseOnFork::open(make)?,
        SocketAddrUnix::new_abstract_name(name.as_bytes())?,
    ))
}

pub(in crate::link) fn listen(incarnation: [u8; 16]) -> io::Result<CloseOnFork<UnixListener>> {
    let (socket, address) = socket(incarnation)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, BACKLOG)?;
    socket.try_map(|socket| UnixListener::from_std(socket.into()))
}

/// The incarnations that have a socket on this host, whoever they belong to.
pub(in crate::link) fn incarnations() -> io::Result<BTreeSet<[u8; 16]>> {
    let table = std::fs::read("/proc/net/unix")?;
    let incarnation = |line: &str| {
        let name = line.split_once(" @")?.1.strip_prefix(PREFIX)?;
        Some(u128::from_str_radix(name, 16).ok()?.to_be_bytes())
    };
    Ok((String::from_utf8_lossy(&table).lines())
        .filter_map(incarnation)
        .collect())
}

pub(in crate::link) fn connect(incarnation: [u8; 16]) -> io::Result<CloseOnFork<UnixStream>> {
    let (socket, address) = socket(incarnation)?;
    net::connect(&socket, &address)?;
    socket.try_map(|socket| UnixStream::from_std(socket.into()))
}

pub(in crate::link) async fn send_file(
    stream: &UnixStream,
    file: BorrowedFd<'_>,
) -> io::Result<()> {
    let send = || {
        let (files, mut space) = ([file], [MaybeUninit::uninit(); ONE_DESCRIPTOR]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        Ok(net::sendmsg(
            stream,
            &[IoSlice::new(&[0])],
            &mut control,
            NO_SIGNAL,
        )?)
    };
    stream.async_io(Interest::WRITABLE, send).await.map(drop)
}

pub(in crate::link) async fn receive_file(stream: &UnixStream) -> io::Result<OwnedFd> {
    let receive = || {
        let mut space = [MaybeUninit::uninit(); ONE_DESCRIPTOR];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        net::recvmsg(
            stream,
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        file.ok_or_else(|| io::Error::other("the segment did not arrive (see `ulimit -n`)"))
    };
    stream.async_io(Interest::READABLE, receive).await
}
