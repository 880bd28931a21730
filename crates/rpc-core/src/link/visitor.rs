//! The accepting side of a new link or lane.

use std::io;

use rpc_store::cipher::Secured;
use tokio::sync::oneshot;

use super::handshake::{self, Answer, Offer, Verdict};
use super::pipe::Pipe;
use super::{Endpoint, Ends, Lane, tcp};
use crate::id::{Seat, Transport};
#[cfg(memfd)]
use {super::shm, crate::memory::Side, rpc_store::CloseOnFork, tokio::net::UnixStream};

pub(super) enum Connection {
    /// Our ends of the link, and where the verdict goes.
    Local(Ends, oneshot::Sender<Verdict>),
    #[cfg(memfd)]
    Unix(CloseOnFork<UnixStream>),
    Piped(Transport, Box<Secured<Box<dyn Pipe>>>),
}

/// A member or an onlooker that has proved the secret, and waits for an answer to its offer.
pub(crate) struct Visitor {
    pub(crate) peer: Seat,
    pub(crate) offer: Offer,
    pub(super) connection: Connection,
}

impl Visitor {
    /// Whether it is no member, and only asks how the worker is.
    pub(crate) fn is_onlooker(&self) -> bool {
        self.peer == handshake::ONLOOKER
    }

    pub(crate) fn into_lane(self) -> Option<Lane> {
        match self.connection {
            Connection::Local(..) => None,
            #[cfg(memfd)]
            Connection::Unix(stream) => Some(Box::new(stream)),
            Connection::Piped(_, stream) => Some(stream),
        }
    }

    /// Gives the verdict, and opens the link if that is [`Verdict::Accepted`].
    pub(crate) async fn answer(
        self,
        endpoint: &Endpoint,
        verdict: Verdict,
    ) -> io::Result<Option<Ends>> {
        let (accepted, answer) = (
            verdict == Verdict::Accepted,
            Answer::new(verdict, String::new()),
        );
        match self.connection {
            Connection::Local(ends, dialler) => {
                Ok((dialler.send(verdict).is_ok() && accepted).then_some(ends))
            }
            #[cfg(memfd)]
            Connection::Unix(mut stream) => match shm::unix::receive_file(&stream)
                .await
                .and_then(shm::map_segment)
            {
                Ok(segment) => {
                    handshake::write(&mut stream, &answer).await?;
                    accepted
                        .then(|| shm::open(stream, segment, Side::Guest, endpoint.setup()))
                        .transpose()
                }
                Err(error) => {
                    handshake::write(
                        &mut stream,
                        &Answer::new(Verdict::Failed, error.to_string()),
                    )
                    .await?;
                    Err(error)
                }
            },
            Connection::Piped(transport, mut stream) => {
                handshake::write(&mut stream, &answer).await?;
                accepted
                    .then(|| tcp::open(transport, *stream, endpoint.setup()))
                    .transpose()
            }
        }
    }
}
