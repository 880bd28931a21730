//! The bare machine: an echo over one TCP socket, into warm memory on both sides.

use std::io::{self, BufReader, IoSlice, Read, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::Result;
use bytes::Bytes;

use super::memcpy::Memcpy;
use super::{Contender, find_callees, loopback};
use crate::protocol::Seat;
use crate::worker::Parent;

pub(crate) struct Socket<const SPINS: bool> {
    streams: Vec<Stream>,
    warm: Memcpy,
}

/// It tries again at once where a socket that does not block has nothing to give, or no room.
struct Stream(TcpStream);

impl Stream {
    fn new(stream: TcpStream, spins: bool) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(spins)?;
        Ok(Self(stream))
    }

    fn insist(
        &self,
        mut attempt: impl FnMut(&TcpStream) -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            match attempt(&self.0) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
        }
    }

    fn write_all(&self, mut unsent: &mut [IoSlice<'_>]) -> io::Result<()> {
        while !unsent.is_empty() {
            let sent = self.insist(|mut stream| stream.write_vectored(unsent))?;
            IoSlice::advance_slices(&mut unsent, sent);
        }
        Ok(())
    }
}

impl Read for &Stream {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.insist(|mut stream| stream.read(bytes))
    }
}

impl<const SPINS: bool> Contender for Socket<SPINS> {
    type Buffer = Bytes;
    type Error = io::Error;

    async fn join(seat: &Seat, parent: &mut Parent) -> Result<Self> {
        let listener = TcpListener::bind(loopback(0))?;
        let port = listener.local_addr()?.port();
        std::thread::spawn(move || {
            for stream in listener.incoming() {
                std::thread::spawn(|| serve(&Stream::new(stream?, SPINS)?));
            }
        });
        let mut streams = Vec::new();
        for address in find_callees(seat, parent, port).await? {
            streams.push(Stream::new(TcpStream::connect(address)?, SPINS)?);
        }
        let warm = Memcpy::default();
        Ok(Self { streams, warm })
    }

    async fn echo(&self, callee: usize, input: Bytes) -> io::Result<Bytes> {
        let mut stream = &self.streams[callee];
        let header = input.len().to_le_bytes();
        stream.write_all(&mut [IoSlice::new(&header), IoSlice::new(&input)])?;
        let mut read = Ok(());
        let receive = |reply: &mut [u8]| read = stream.read_exact(reply);
        let reply = self.warm.reply(input.len(), receive);
        read.map(|()| reply)
    }
}

/// Reads each message whole before answering, as a function call would.
fn serve(stream: &Stream) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    let mut header = [0; size_of::<usize>()];
    let mut message = Vec::new();
    loop {
        reader.read_exact(&mut header)?;
        message.resize(usize::from_le_bytes(header), 0);
        reader.read_exact(&mut message)?;
        stream.write_all(&mut [IoSlice::new(&message)])?;
    }
}
