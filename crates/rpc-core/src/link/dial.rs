//! The dialling side of a new link: it tries each transport, best first, by really using it.

use std::io;
use std::sync::Arc;

use rpc_store::cipher::Secured;
use rpc_store::{Encryption, HandshakeError, net};
use tokio::sync::{Mutex, MutexGuard, oneshot};

use super::endpoint::Endpoint;
use super::handshake::{self, Answer, Offer, Verdict};
use super::lanes::{Lane, Setup};
use super::pipe::Pipe;
use super::route::{self, patiently};
use super::visitor::{Connection, Visitor};
use super::{ByteStream, Ends, listeners, local, tcp};
use crate::id::{Seat, Transport};

/// The offer carries why each better transport failed, and a carrier's error may be of any length.
const MAX_REASON: usize = 512;
pub(crate) const NOT_OFFERED: &str = "the two workers do not both offer it (TENSOR_RPC_TRANSPORTS)";

#[derive(Debug)]
pub(crate) enum DialError {
    /// The peer's own dial is the one that counts.
    Crossed,
    /// The peer has declared this worker dead.
    Shunned,
    /// Nothing listens where the peer did.
    Absent(String),
    /// It may work the next time.
    Interrupted(String),
    /// It will not work until something is mended.
    Unusable(String),
}

impl From<io::Error> for DialError {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::*;
        match (error.kind(), error.raw_os_error()) {
            (ConnectionRefused, _) => Self::Absent(error.to_string()),
            (_, Some(libc::EMFILE | libc::ENFILE)) => {
                Self::Unusable(format!("{error}; raise `ulimit -n`"))
            }
            (
                UnexpectedEof | BrokenPipe | ConnectionReset | ConnectionAborted | NotConnected,
                _,
            )
            | (TimedOut | WouldBlock | HostUnreachable | NetworkUnreachable | NetworkDown, _) => {
                Self::Interrupted(error.to_string())
            }
            _ => Self::Unusable(error.to_string()),
        }
    }
}

impl From<HandshakeError> for DialError {
    fn from(error: HandshakeError) -> Self {
        match error {
            HandshakeError::HungUp(error) => error.into(),
            error @ HandshakeError::Mismatch { .. } => Self::Unusable(error.to_string()),
            error => Self::Unusable(format!(
                "what listens there is not this group's worker: {error}"
            )),
        }
    }
}

pub(super) fn accepted(verdict: Verdict, reason: &str) -> Result<(), DialError> {
    match verdict {
        Verdict::Accepted => Ok(()),
        Verdict::Crossed => Err(DialError::Crossed),
        Verdict::Shunned => Err(DialError::Shunned),
        Verdict::Failed => Err(DialError::Unusable(format!(
            "the peer cannot use it: {reason}"
        ))),
    }
}

async fn read_answer(stream: &mut impl ByteStream) -> Result<(), DialError> {
    let answer: Answer = handshake::read(stream).await?;
    accepted(answer.verdict(), &answer.reason)
}

/// One attempt to open a link.
struct Dial<'a> {
    endpoint: &'a Arc<Endpoint>,
    peer: Seat,
    offer: Offer,
    turn: &'a Mutex<()>,
}

/// A new link, with the turn under which it must be put to use.
pub(super) type Opened<'a> = (Ends, MutexGuard<'a, ()>);

impl Endpoint {
    /// Opens a link to `peer`. `turn` is held from the offer on, and not while merely connecting, so
    /// that a dial which gets nowhere does not keep the peer's own dial out. The offer comes back as it
    /// was accepted.
    pub(crate) async fn dial<'a>(
        self: &'a Arc<Self>,
        peer: Seat,
        offer: Offer,
        turn: &'a Mutex<()>,
    ) -> Result<(Opened<'a>, Offer), DialError> {
        let mut dial = Dial {
            endpoint: self,
            peer,
            offer,
            turn,
        };
        let (mut interrupted, mut absent) = (false, false);
        let addresses = &self.contact(peer).addresses;
        let address_for = |transport: &Transport| addresses.get(&transport.to_string());
        for (index, &transport) in self.reach.transports.iter().enumerate() {
            let (place, outcome) = match transport {
                Transport::Local => (String::new(), dial.local().await),
                Transport::SharedMemory => (String::new(), dial.shared_memory().await),
                _ => match address_for(&transport) {
                    None => (String::new(), Ok(None)),
                    Some(address) => {
                        let mut later = self.reach.transports[index + 1..].iter();
                        let alternative = later.any(|it| address_for(it).is_some());
                        let opened = dial.piped(transport, address, alternative).await;
                        (
                            format!("{}: ", self.place(transport, address)),
                            opened.map(Some),
                        )
                    }
                },
            };
            let error = match outcome {
                Ok(Some(opened)) => return Ok((opened, dial.offer)),
                Ok(None) if transport == Transport::Local => continue,
                Ok(None) => {
                    dial.offer
                        .skipped
                        .insert(transport.to_string(), NOT_OFFERED.to_owned());
                    continue;
                }
                Err(error) => error,
            };
            absent = matches!(error, DialError::Absent(_));
            interrupted |= matches!(error, DialError::Interrupted(_));
            match error {
                DialError::Crossed | DialError::Shunned => return Err(error),
                DialError::Absent(reason)
                | DialError::Interrupted(reason)
                | DialError::Unusable(reason) => {
                    dial.offer.skipped.insert(
                        transport.to_string(),
                        (place + &reason).chars().take(MAX_REASON).collect(),
                    );
                }
            }
        }
        let reasons: Vec<_> = dial
            .offer
            .skipped
            .iter()
            .map(|(transport, reason)| format!("{transport}: {reason}"))
            .collect();
        Err(match reasons.join("; ") {
            none if none.is_empty() => {
                DialError::Unusable("local links reach only this process".to_owned())
            }
            reasons if interrupted => DialError::Interrupted(reasons),
            reasons if absent => DialError::Absent(reasons),
            reasons => DialError::Unusable(reasons),
        })
    }

    /// A published address, as an error shows it.
    fn place(&self, transport: Transport, address: &str) -> String {
        match (transport, self.reach.route.locate(address)) {
            (Transport::Tcp | Transport::Grpc, Ok(located)) => located.to_string(),
            _ => address.to_owned(),
        }
    }
}

impl<'a> Dial<'a> {
    fn incarnation(&self) -> [u8; 16] {
        self.endpoint.credentials.members[self.peer.index()].incarnation
    }

    async fn local(&self) -> Result<Option<Opened<'a>>, DialError> {
        #[cfg(test)]
        if crate::simulation::is_on() {
            let opened = super::simulated::dial(self.endpoint, self.peer, &self.offer, self.turn);
            return opened.await.map(Some);
        }
        let Some(door) = listeners::find_local(self.incarnation()) else {
            return Ok(None);
        };
        let turn = self.turn.lock().await;
        let ((ours, theirs), (answer, verdict)) = (local::pair(), oneshot::channel());
        let peer = self.endpoint.credentials.own;
        // If the door is shut the visitor is dropped, and with it the answer.
        let _ = door.send(Visitor {
            peer,
            offer: self.offer.clone(),
            connection: Connection::Local(theirs, answer),
        });
        accepted(
            verdict
                .await
                .map_err(|_| DialError::Absent("its agent has stopped".to_owned()))?,
            "",
        )?;
        Ok(Some((ours, turn)))
    }

    #[cfg(memfd)]
    async fn shared_memory(&self) -> Result<Option<Opened<'a>>, DialError> {
        use super::shm::{self, unix};

        let (contact, incarnation) = (self.endpoint.contact(self.peer), self.incarnation());
        if !contact.shared_memory {
            return Ok(None);
        }
        let connect = move || std::future::ready(unix::connect(incarnation));
        let stream = connect().await.map_err(|error| match error.into() {
            DialError::Absent(_) => DialError::Absent("it is not running on this host".to_owned()),
            error => error,
        })?;
        let half = self
            .endpoint
            .settings
            .shared_memory_size
            .min(contact.shared_memory_size as usize);
        let segment = shm::create_segment(half)?;
        let (stream, turn) = self.make_offer(stream, shm::ENCRYPTION).await?;
        let mut stream = shm::unrelayed(stream)?;
        unix::send_file(&stream, segment.file()).await?;
        read_answer(&mut stream).await?;
        let side = crate::memory::Side::Creator;
        Ok(Some((
            shm::open(stream, segment, side, self.setup(shm::ENCRYPTION, connect))?,
            turn,
        )))
    }

    #[cfg(not(memfd))]
    async fn shared_memory(&self) -> Result<Option<Opened<'a>>, DialError> {
        Ok(None)
    }

    /// A link over TCP or a carrier. If there is an `alternative`, silence soon counts as failure.
    async fn piped(
        &self,
        transport: Transport,
        address: &str,
        alternative: bool,
    ) -> Result<Opened<'a>, DialError> {
        let reach = &self.endpoint.reach;
        if let Some((_, carrier)) = reach.carriers.iter().find(|it| it.0 == transport) {
            let (carrier, address) = (carrier.clone(), Arc::<str>::from(address));
            let connect = move || {
                let (carrier, address) = (carrier.clone(), address.clone());
                async move { carrier.connect(&address).await }
            };
            let stream = patiently(alternative, connect()).await?;
            return self.open(transport, Box::new(stream), connect).await;
        }
        let address = reach.route.locate(address)?;
        let stream = patiently(alternative, route::connect(&address)).await?;
        // A name may lead elsewhere by the time that the lanes are needed.
        let found = stream.peer_addr()?;
        self.open(transport, Box::new(stream), move || net::connect(found))
            .await
    }

    async fn open<S, F>(
        &self,
        transport: Transport,
        pipe: Box<dyn Pipe>,
        connect: impl Fn() -> F + Clone + Send + 'static,
    ) -> Result<Opened<'a>, DialError>
    where
        S: ByteStream + 'static,
        F: Future<Output = io::Result<S>> + Send,
    {
        let encryption = pipe.encryption(self.endpoint.settings.encryption);
        let (mut stream, turn) = self.make_offer(pipe, encryption).await?;
        read_answer(&mut stream).await?;
        let setup = self.setup(encryption, connect);
        Ok((tcp::open(transport, stream, setup)?, turn))
    }

    async fn make_offer<S: ByteStream>(
        &self,
        stream: S,
        encryption: Encryption,
    ) -> Result<(Secured<S>, MutexGuard<'a, ()>), DialError> {
        let credentials = &self.endpoint.credentials;
        let mut stream = credentials
            .as_dialler(stream, encryption, self.peer)
            .await?;
        let turn = self.turn.lock().await;
        handshake::write(&mut stream, &self.offer).await?;
        Ok((stream, turn))
    }

    /// For a link whose lanes go where `connect` does.
    fn setup<S, F>(
        &self,
        encryption: Encryption,
        connect: impl Fn() -> F + Clone + Send + 'static,
    ) -> Setup
    where
        S: ByteStream + 'static,
        F: Future<Output = io::Result<S>> + Send,
    {
        let mut setup = self.endpoint.setup();
        for _ in 0..self.endpoint.settings.bulk_lanes {
            let (endpoint, peer, offer) = (
                self.endpoint.clone(),
                self.peer,
                Offer {
                    lane: true,
                    ..self.offer.clone()
                },
            );
            let connect = connect.clone();
            setup.dials.push(Box::pin(async move {
                let stream = connect().await?;
                let mut stream = endpoint
                    .credentials
                    .as_dialler(stream, encryption, peer)
                    .await
                    .map_err(io::Error::other)?;
                handshake::write(&mut stream, &offer).await?;
                Ok(Box::new(stream) as Lane)
            }));
        }
        setup
    }
}
