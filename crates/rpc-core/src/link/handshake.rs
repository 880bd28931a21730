//! What two workers say on a new connection before it becomes a link or a lane.
//!
//! First each proves the secret, and encryption starts if it is due. Only then is anything decoded: the
//! dialler's [`Offer`], and the [`Answer`] to it.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use rpc_store::cipher::Secured;
use rpc_store::{Challenge, Encryption, HandshakeError, Member, Role, Secret};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use tokio::sync::Notify;

use super::ByteStream;
use crate::id::Seat;

/// It changes with the format of anything that follows.
const BANNER: &[u8] = b"tensor-rpc link 3\r\n\r\n";
const MAX_MESSAGE: usize = 64 << 10;
/// The seat that an onlooker gives. It may know nothing of the group but its secret.
pub(super) const ONLOOKER: Seat = Seat(u32::MAX);

/// How long a member of an elastic group waits for the store to tell of a worker that it has met.
pub(crate) const NEWS: Duration = Duration::from_secs(3);

/// Proves who this worker is, and checks who another is.
pub(super) struct Credentials {
    pub(super) secret: Secret,
    pub(super) run: [u8; 16],
    pub(super) own: Seat,
    /// By seat.
    pub(super) members: boxcar::Vec<Member>,
    /// In an elastic group: told when there are more of them.
    pub(super) grown: Option<Notify>,
}

impl Credentials {
    /// With the nonces and roles, this is what a proof covers. So it holds for this run alone.
    fn context(&self, dialler: u32, acceptor: u32) -> Option<[&[u8]; 5]> {
        let members = &self.members;
        let (a, b) = (
            members.get(dialler as usize)?,
            members.get(acceptor as usize)?,
        );
        Some([
            &self.run,
            a.name.as_bytes(),
            &a.incarnation,
            b.name.as_bytes(),
            &b.incarnation,
        ])
    }

    async fn hear_of(&self, seat: u32) {
        while let Some(grown) = self.grown.as_ref().map(Notify::notified)
            && self.members.get(seat as usize).is_none()
        {
            grown.await;
        }
    }

    pub(super) async fn as_dialler<S: ByteStream>(
        &self,
        stream: S,
        encryption: Encryption,
        peer: Seat,
    ) -> Result<Secured<S>, HandshakeError> {
        let context = self
            .context(self.own.0, peer.0)
            .expect("the peer is a member");
        let challenge = introduce(stream, encryption, self.own).await?;
        challenge.prove(&self.secret, &context).await
    }

    pub(super) async fn as_acceptor<S: ByteStream>(
        &self,
        stream: S,
        encryption: Encryption,
    ) -> Result<(Seat, Secured<S>), HandshakeError> {
        let mut challenge = Challenge::exchange(stream, Role::Server, BANNER, encryption).await?;
        let peer = challenge.stream.read_u32_le().await?;
        if peer == ONLOOKER.0 {
            let own = &self.members[self.own.index()].incarnation;
            let stream = challenge
                .prove(&self.secret, &onlooker_context(own))
                .await?;
            return Ok((ONLOOKER, stream));
        }
        // If it stays unknown, it is refused below.
        let _ = tokio::time::timeout(NEWS, self.hear_of(peer)).await;
        let context = self
            .context(peer, self.own.0)
            .ok_or(HandshakeError::WrongSecret)?;
        let stream = challenge.prove(&self.secret, &context).await?;
        Ok((Seat(peer), stream))
    }
}

async fn introduce<S: ByteStream>(
    stream: S,
    encryption: Encryption,
    own: Seat,
) -> Result<Challenge<S>, HandshakeError> {
    let mut challenge = Challenge::exchange(stream, Role::Client, BANNER, encryption).await?;
    challenge.stream.write_u32_le(own.0).await?;
    Ok(challenge)
}

fn onlooker_context(incarnation: &[u8; 16]) -> [&[u8]; 2] {
    [b"onlooker", incarnation]
}

/// Proves the secret to the worker with this incarnation, and to no other.
pub(super) async fn as_onlooker<S: ByteStream>(
    stream: S,
    encryption: Encryption,
    secret: &Secret,
    incarnation: &[u8; 16],
) -> Result<Secured<S>, HandshakeError> {
    let challenge = introduce(stream, encryption, ONLOOKER).await?;
    challenge
        .prove(secret, &onlooker_context(incarnation))
        .await
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Offer {
    /// A random number that names the link.
    #[prost(fixed64, tag = "1")]
    pub(crate) link: u64,
    /// The last link that the dialler had to this worker. It has ended, whatever the acceptor thinks.
    #[prost(fixed64, tag = "2")]
    pub(crate) replaces: u64,
    /// Whether this connection is a bulk lane of `link`, and not the link itself.
    #[prost(bool, tag = "3")]
    pub(crate) lane: bool,
    /// The better transports that the dialler tried, by name, and why each failed.
    #[prost(btree_map = "string, string", tag = "4")]
    pub(super) skipped: BTreeMap<String, String>,
    /// Whether an onlooker wants to know where the other workers are.
    #[prost(bool, tag = "5")]
    pub(crate) directory: bool,
}

impl Offer {
    pub(crate) fn new(replaces: u64) -> Self {
        Self {
            link: u128::from_le_bytes(rpc_store::nonce()) as u64,
            replaces,
            ..Self::default()
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub(crate) enum Verdict {
    /// The acceptor cannot use this transport.
    Failed = 0,
    Accepted = 1,
    /// Both dialled at once, and the other link is the one that stays.
    Crossed = 2,
    /// The acceptor has declared the dialler dead.
    Shunned = 3,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Answer {
    #[prost(enumeration = "Verdict", tag = "1")]
    verdict: i32,
    /// Why it failed.
    #[prost(string, tag = "2")]
    pub(super) reason: String,
}

impl Answer {
    pub(super) fn new(verdict: Verdict, reason: String) -> Self {
        Self {
            verdict: verdict.into(),
            reason,
        }
    }
}

pub(super) async fn write(
    stream: &mut impl ByteStream,
    message: &impl prost::Message,
) -> io::Result<()> {
    let bytes = message.encode_to_vec();
    stream
        .write_all(&[&(bytes.len() as u32).to_le_bytes()[..], &bytes].concat())
        .await?;
    stream.flush().await
}

/// Reads one message and not a byte more, since the link's own records may follow.
pub(super) async fn read<M: prost::Message + Default>(
    stream: &mut impl ByteStream,
) -> io::Result<M> {
    let len = stream.read_u32_le().await? as usize;
    if len > MAX_MESSAGE {
        return Err(io::Error::other("a handshake message is too long"));
    }
    let mut bytes = vec![0; len];
    stream.read_exact(&mut bytes).await?;
    M::decode(&bytes[..]).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_message_past_the_limit_is_refused_before_its_bytes_come() {
        let (mut ours, mut theirs) = tokio::io::duplex(64);
        theirs.write_u32_le((64 << 10) + 1).await.unwrap();
        drop(theirs);
        let error = read::<Offer>(&mut ours).await.unwrap_err();
        assert!(error.to_string().contains("too long"), "{error}");
    }
}
