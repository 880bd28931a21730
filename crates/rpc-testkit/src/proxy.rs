//! A TCP proxy that counts, records, holds, throttles, corrupts and cuts connections.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;

/// One of the two streams between the driver and a worker, whichever of them dialled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    /// What the driver sends.
    ToWorker,
    /// What the worker sends.
    ToDriver,
}

impl Direction {
    fn reversed(self) -> Self {
        match self {
            Self::ToWorker => Self::ToDriver,
            Self::ToDriver => Self::ToWorker,
        }
    }
}

/// Forwards connections on the driver's runtime. A fault applies to all of them, old and new.
#[derive(Clone, Default)]
pub struct Proxy {
    state: Arc<Mutex<State>>,
    /// How many bytes each stream may carry before it is held.
    allowance: watch::Sender<Option<usize>>,
}

type Edit = dyn FnMut(&mut [u8]) -> bool + Send;

#[derive(Default)]
struct State {
    connections: Vec<JoinHandle<io::Result<()>>>,
    accepted: usize,
    held: usize,
    forwarded: [usize; 2],
    bytes_per_second: Option<usize>,
    damage: Option<(Direction, Box<Edit>)>,
    recording: Option<[Vec<u8>; 2]>,
}

impl Proxy {
    /// Listens on a new loopback address, and forwards what arrives there to `target`, which
    /// counts as direction `inward`.
    pub fn front(&self, target: SocketAddr, inward: Direction) -> SocketAddr {
        let listen = || {
            let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            listener.set_nonblocking(true)?;
            io::Result::Ok((listener.local_addr()?, TcpListener::from_std(listener)?))
        };
        let (address, listener) = listen().expect("a loopback listener");
        let proxy = self.clone();
        tokio::spawn(async move {
            while let Ok((dialler, _)) = listener.accept().await {
                let mut state = proxy.state.lock();
                state.accepted += 1;
                let connection = tokio::spawn(proxy.clone().connect(dialler, target, inward));
                state.connections.push(connection);
            }
        });
        address
    }

    /// Closes every open connection. New ones are still accepted.
    pub async fn cut(&self) {
        let connections = mem::take(&mut self.state.lock().connections);
        connections.iter().for_each(JoinHandle::abort);
        futures::future::join_all(connections).await;
    }

    /// Holds each stream once it would exceed `bytes` since it opened, so that a large transfer
    /// stops while a quiet connection goes on.
    pub fn hold_after(&self, bytes: usize) {
        self.allowance.send_replace(Some(bytes));
    }

    /// Holds every stream, and closes none.
    pub fn stall(&self) {
        self.hold_after(0);
    }

    /// Limits each stream's rate.
    pub fn throttle(&self, bytes_per_second: usize) {
        self.state.lock().bytes_per_second = Some(bytes_per_second);
    }

    /// Overwrites `range` with `0xFF` in the next read in `direction` that reaches into it.
    pub fn corrupt(&self, direction: Direction, range: Range<usize>) {
        self.rewrite(direction, move |chunk| {
            let hit = range.start..range.end.min(chunk.len());
            let is_hit = !hit.is_empty();
            hit.for_each(|at| chunk[at] = 0xFF);
            is_hit
        });
    }

    /// Lets `edit` change each read in `direction`, until it returns true.
    pub fn rewrite(
        &self,
        direction: Direction,
        edit: impl FnMut(&mut [u8]) -> bool + Send + 'static,
    ) {
        self.state.lock().damage = Some((direction, Box::new(edit)));
    }

    /// Ends every fault, and lets the held streams go on.
    pub fn heal(&self) {
        let mut state = self.state.lock();
        (state.bytes_per_second, state.damage, state.held) = (None, None, 0);
        self.allowance.send_replace(None);
    }

    /// Starts a new recording of all forwarded bytes.
    pub fn record(&self) {
        self.state.lock().recording = Some(Default::default());
    }

    /// The bytes forwarded in `direction` since [`record`](Self::record).
    pub fn recorded(&self, direction: Direction) -> Vec<u8> {
        self.state.lock().recording.as_ref().expect("a recording")[direction as usize].clone()
    }

    /// Whether `bytes` occur in the recording, in either direction.
    pub fn saw(&self, bytes: &[u8]) -> bool {
        let state = self.state.lock();
        let mut streams = state.recording.as_ref().expect("a recording").iter();
        streams.any(|stream| stream.windows(bytes.len()).any(|window| window == bytes))
    }

    /// How many bytes have been forwarded in `direction`.
    pub fn forwarded(&self, direction: Direction) -> usize {
        self.state.lock().forwarded[direction as usize]
    }

    /// How many connections have been accepted, open or not.
    pub fn accepted(&self) -> usize {
        self.state.lock().accepted
    }

    /// How many connections are open.
    pub fn open(&self) -> usize {
        let state = self.state.lock();
        state
            .connections
            .iter()
            .filter(|c| !c.is_finished())
            .count()
    }

    /// How many streams have been held since the last [`heal`](Self::heal).
    pub fn held(&self) -> usize {
        self.state.lock().held
    }

    async fn connect(
        self,
        mut dialler: TcpStream,
        target: SocketAddr,
        inward: Direction,
    ) -> io::Result<()> {
        let mut listener = TcpStream::connect(target).await?;
        dialler.set_nodelay(true)?;
        listener.set_nodelay(true)?;
        let (from_dialler, to_dialler) = dialler.split();
        let (from_listener, to_listener) = listener.split();
        tokio::try_join!(
            self.pump(inward, from_dialler, to_listener),
            self.pump(inward.reversed(), from_listener, to_dialler),
        )?;
        Ok(())
    }

    async fn pump(
        &self,
        direction: Direction,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
    ) -> io::Result<()> {
        let mut allowance = self.allowance.subscribe();
        let mut buffer = vec![0; 64 << 10];
        let mut carried = 0;
        loop {
            let len = from.read(&mut buffer).await?;
            carried += len;
            let allowed = |limit: &Option<usize>| limit.is_none_or(|limit| carried < limit);
            if !allowed(&allowance.borrow()) {
                self.state.lock().held += 1;
                allowance
                    .wait_for(allowed)
                    .await
                    .map_err(io::Error::other)?;
            }
            if len == 0 {
                return to.shutdown().await;
            }
            let pause = self.state.lock().pass(direction, &mut buffer[..len]);
            to.write_all(&buffer[..len]).await?;
            if let Some(pause) = pause {
                tokio::time::sleep(pause).await;
            }
        }
    }
}

impl State {
    /// Damages, records and counts `chunk`, and gives the pause that must follow it.
    fn pass(&mut self, direction: Direction, chunk: &mut [u8]) -> Option<Duration> {
        let len = chunk.len();
        self.damage
            .take_if(|(way, edit)| *way == direction && edit(chunk));
        if let Some(recording) = &mut self.recording {
            recording[direction as usize].extend_from_slice(chunk);
        }
        self.forwarded[direction as usize] += len;
        let rate = self.bytes_per_second?;
        Some(Duration::from_secs_f64(len as f64 / rate as f64))
    }
}
