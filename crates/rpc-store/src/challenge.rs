//! The exchange by which both ends of a connection prove the secret, before anything is decoded.
//!
//! | from   | bytes         | what                                                         |
//! |--------|---------------|--------------------------------------------------------------|
//! | both   | banner and 49 | a greeting: a fresh nonce, its [`Encryption`], its host mark |
//! | both   |               | a TLS handshake, if the greetings call for encryption        |
//! | client | 32            | its proof                                                    |
//! | server | 32            | its proof, or zeros if the client's failed                   |
//!
//! A proof covers its maker's role, the banner and both greetings, so it can be neither replayed nor
//! reflected, a changed greeting fails it, and the server shows none to a stranger. It also covers
//! the TLS exporter's value, which a relay that holds keys to both ends cannot make equal on both.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{
    Encryption, Secret,
    cipher::{self, Secured},
    nonce,
    trust::host_mark,
};

const NONCE: usize = 16;

type Greeting = [u8; NONCE + 1 + 32];

/// Why the other end of a connection is not taken for a member.
#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    /// It speaks another protocol, and began with these bytes.
    #[error("it began with \"{}\"", .0.escape_ascii())]
    Stranger(Vec<u8>),
    /// Its proof is wrong, or it says that ours is.
    #[error("it has a different secret")]
    WrongSecret,
    /// One end requires encryption, and the other has it off.
    #[error(
        "{}: give all workers and the store the same TENSOR_RPC_ENCRYPTION",
        match *off_here {
            true => "it requires encryption, which is off here",
            false => "it has encryption off, which is required here",
        }
    )]
    Mismatch {
        /// Whether this is the end that has it off.
        off_here: bool,
    },
    /// It is at its limit on open files.
    #[error("it has no descriptor left for another connection; raise `ulimit -n` there")]
    NoDescriptors,
    /// The connection ended or was damaged first.
    #[error("it hung up without proving the secret ({0})")]
    HungUp(#[from] io::Error),
}

impl HandshakeError {
    /// What a listener that has no descriptor left sends in place of its greeting.
    pub(crate) const NO_DESCRIPTORS: &[u8] = b"FULL";

    /// For another end that began with these bytes, and not as expected.
    pub(crate) fn unexpected(bytes: Vec<u8>) -> Self {
        match bytes == Self::NO_DESCRIPTORS {
            true => Self::NoDescriptors,
            false => Self::Stranger(bytes),
        }
    }
}

/// Which end of a connection this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It dialled, and gives its proof first.
    Client,
    /// It accepted, and gives its proof only to a member.
    Server,
}

/// A connection whose ends have greeted each other, and have yet to prove the secret.
#[derive(Debug)]
pub struct Challenge<S> {
    /// The connection, encrypted if it is going to be. Nothing that it brings is to be trusted yet.
    pub stream: Secured<S>,
    role: Role,
    /// The banner, the client's greeting, the server's, and the exporter's value if there is one.
    transcript: Vec<u8>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Challenge<S> {
    /// Greets the other end, and starts encrypting unless both allow otherwise. `banner` names the
    /// protocol and its version. It should end in an empty line, so that a web server rejects it at
    /// once and does not wait for more.
    pub async fn exchange(
        mut stream: S,
        role: Role,
        banner: &[u8],
        encryption: Encryption,
    ) -> Result<Self, HandshakeError> {
        let nonce = nonce();
        let ours = [&nonce[..], &[encryption as u8], &host_mark(&nonce)?].concat();
        stream.write_all(&[banner, &ours].concat()).await?;
        stream.flush().await?;
        let theirs = read_greeting(&mut stream, banner).await?;

        let same_host = theirs[NONCE + 1..] == host_mark(&theirs[..NONCE])?;
        let wish = Encryption::from_byte(theirs[NONCE])
            .ok_or_else(|| HandshakeError::Stranger([banner, &theirs].concat()))?;
        let off_here = encryption == Encryption::Off;
        let encrypts = encryption.agree(wish, same_host);
        let mut transcript = match role {
            Role::Client => [banner, &ours, &theirs].concat(),
            Role::Server => [banner, &theirs, &ours].concat(),
        };
        let mut keys = None;
        if encrypts.ok_or(HandshakeError::Mismatch { off_here })? {
            let (agreed, exported) = cipher::agree_on_keys(&mut stream, role).await?;
            transcript.extend(exported);
            keys = Some(agreed);
        }
        Ok(Self {
            stream: Secured::new(stream, keys),
            role,
            transcript,
        })
    }

    /// Proves the secret, and checks the other end's proof. Both must give the same `context`.
    pub async fn prove(
        mut self,
        secret: &Secret,
        context: &[&[u8]],
    ) -> Result<Secured<S>, HandshakeError> {
        let (stream, mut proof) = (&mut self.stream, [0; 32]);
        let parts = [&[&self.transcript[..]], context].concat();
        let (proven, sent);
        if self.role == Role::Client {
            stream.send(&secret.prove("client", &parts)).await?;
            stream.read_exact(&mut proof).await?;
            (proven, sent) = (secret.verify("server", &parts, &proof), Ok(()));
        } else {
            stream.read_exact(&mut proof).await?;
            proven = secret.verify("client", &parts, &proof);
            let answer = proven.then(|| secret.prove("server", &parts));
            sent = stream.send(&answer.unwrap_or_default()).await;
        }
        if !proven {
            return Err(HandshakeError::WrongSecret);
        }
        sent?;
        Ok(self.stream)
    }
}

async fn read_greeting(
    stream: &mut (impl AsyncRead + Unpin),
    banner: &[u8],
) -> Result<Greeting, HandshakeError> {
    // Compared as it arrives, so that junk shorter than the banner is not waited on.
    let (mut seen, mut filled) = (vec![0; banner.len()], 0);
    while filled < seen.len() {
        match stream.read(&mut seen[filled..]).await? {
            0 => return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
            read => filled += read,
        }
        if !banner.starts_with(&seen[..filled]) {
            return Err(HandshakeError::unexpected(seen[..filled].to_vec()));
        }
    }
    let mut greeting = [0; size_of::<Greeting>()];
    stream.read_exact(&mut greeting).await?;
    Ok(greeting)
}
