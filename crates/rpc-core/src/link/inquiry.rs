//! An onlooker's connection to a worker: one question, one answer, and no link.

use std::io;

use rpc_store::cipher::Secured;
use rpc_store::{Encryption, Member, Secret};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::handshake::{self, Offer};
use super::route::{self, Route};
use super::{ByteStream, Contact, DialError, Endpoint, Visitor, grpc};
use crate::id::{Seat, Transport};

const LONGEST_ANSWER: u32 = 256 << 20;

/// Where a group's workers are.
#[derive(Serialize, Deserialize)]
pub(crate) struct Directory {
    /// It completes their addresses, for whoever is on this worker's host.
    pub(crate) route: Route,
    pub(crate) members: Vec<Member>,
}

impl Endpoint {
    pub(crate) fn directory(&self, is_listed: impl Fn(Seat) -> bool) -> Directory {
        let members = self.credentials.members.iter();
        let listed = members.filter(|&(seat, _)| is_listed(Seat(seat as u32)));
        Directory {
            route: self.reach.route.clone(),
            members: listed.map(|(_, member)| member.clone()).collect(),
        }
    }
}

impl Visitor {
    pub(crate) async fn tell(self, answer: &impl Serialize) -> io::Result<()> {
        let bytes = rmp_serde::to_vec_named(answer).map_err(io::Error::other)?;
        let mut stream = self.into_lane().ok_or(io::ErrorKind::Unsupported)?;
        stream.write_u32_le(bytes.len() as u32).await?;
        stream.write_all(&bytes).await?;
        stream.flush().await?;
        // Hanging up first could lose the answer on the way.
        stream.read(&mut [0]).await.map(drop)
    }
}

/// The incarnations of this host's workers that have the secret, and take links by shared memory.
pub(crate) fn workers_on_this_host(secret: &Secret) -> io::Result<Vec<[u8; 16]>> {
    let all: Vec<[u8; 16]> = cfg_select! { memfd => { super::shm::unix::incarnations()?.into_iter().collect() } _ => { Vec::new() } };
    Ok(all
        .into_iter()
        .filter(|&it| secret.has_marked(it))
        .collect())
}

/// How an onlooker asks.
#[derive(Clone, Copy)]
pub(crate) struct Inquiry<'a> {
    pub(crate) secret: &'a Secret,
    pub(crate) encryption: Encryption,
    pub(crate) wants_directory: bool,
}

impl Inquiry<'_> {
    /// Asks a worker of this host.
    pub(crate) async fn nearby<T: DeserializeOwned>(
        self,
        incarnation: [u8; 16],
    ) -> Result<T, DialError> {
        cfg_select! {
            memfd => {
                let stream = super::shm::unix::connect(incarnation)?;
                self.ask(stream, super::shm::ENCRYPTION, incarnation).await
            }
            _ => { Err(DialError::Absent(format!("{incarnation:x?} has no socket here"))) }
        }
    }

    pub(crate) async fn of<T: DeserializeOwned>(
        self,
        member: &Member,
        route: &Route,
    ) -> Result<T, DialError> {
        let (contact, incarnation) = (Contact::of(member), member.incarnation);
        let mut outcome = Err(DialError::Unusable(
            "it listens on no built-in link".to_owned(),
        ));
        if contact.shared_memory {
            outcome = self.nearby(incarnation).await;
        }
        let address = |transport: Transport| contact.addresses.get(&transport.to_string());
        if let (Err(_), Some(address)) = (&outcome, address(Transport::Tcp)) {
            outcome = async {
                let stream = route::connect(&route.locate(address)?).await?;
                let encryption = self.encryption.on(&stream);
                self.ask(stream, encryption, incarnation).await
            }
            .await;
        }
        if let (Err(_), Some(address)) = (&outcome, address(Transport::Grpc)) {
            let stream = grpc::open(&route.locate(address)?).await?;
            outcome = self.ask(stream, self.encryption.afar(), incarnation).await;
        }
        outcome
    }

    async fn ask<S: ByteStream, T: DeserializeOwned>(
        self,
        stream: S,
        encryption: Encryption,
        incarnation: [u8; 16],
    ) -> Result<T, DialError> {
        let mut stream: Secured<S> =
            handshake::as_onlooker(stream, encryption, self.secret, &incarnation).await?;
        let question = Offer {
            directory: self.wants_directory,
            ..Offer::default()
        };
        handshake::write(&mut stream, &question).await?;
        let (len, mut bytes) = (stream.read_u32_le().await?, Vec::new());
        (stream
            .take(len.min(LONGEST_ANSWER).into())
            .read_to_end(&mut bytes))
        .await?;
        rmp_serde::from_slice(&bytes)
            .map_err(|error| DialError::Unusable(format!("its answer cannot be read: {error}")))
    }
}
