//! The bare machine: an echo over one blocking TCP socket, into warm memory on both sides.

use std::io::{self, BufReader, IoSlice, Read, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::Result;
use bytes::Bytes;

use super::memcpy::Memcpy;
use super::{Contender, find_callees, loopback};
use crate::protocol::Seat;
use crate::worker::Parent;

pub(crate) struct Socket {
    streams: Vec<TcpStream>,
    warm: Memcpy,
}

impl Contender for Socket {
    type Buffer = Bytes;
    type Error = io::Error;

    async fn join(seat: &Seat, parent: &mut Parent) -> Result<Self> {
        let listener = TcpListener::bind(loopback(0))?;
        let port = listener.local_addr()?.port();
        std::thread::spawn(move || {
            for stream in listener.incoming() {
                std::thread::spawn(|| serve(stream?));
            }
        });
        let mut streams = Vec::new();
        for address in find_callees(seat, parent, port).await? {
            let stream = TcpStream::connect(address)?;
            stream.set_nodelay(true)?;
            streams.push(stream);
        }
        let warm = Memcpy::default();
        Ok(Self { streams, warm })
    }

    async fn echo(&self, callee: usize, input: Bytes) -> io::Result<Bytes> {
        let mut stream = &self.streams[callee];
        let header = input.len().to_le_bytes();
        let mut unsent = &mut [IoSlice::new(&header), IoSlice::new(&input)][..];
        while !unsent.is_empty() {
            let sent = stream.write_vectored(unsent)?;
            IoSlice::advance_slices(&mut unsent, sent);
        }
        let mut read = Ok(());
        let receive = |reply: &mut [u8]| read = stream.read_exact(reply);
        let reply = self.warm.reply(input.len(), receive);
        read.map(|()| reply)
    }
}

/// Reads each message whole before answering, as a function call would.
fn serve(stream: TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut reader = BufReader::new(&stream);
    let mut header = [0; size_of::<usize>()];
    let mut message = Vec::new();
    loop {
        reader.read_exact(&mut header)?;
        message.resize(usize::from_le_bytes(header), 0);
        reader.read_exact(&mut message)?;
        (&stream).write_all(&message)?;
    }
}
