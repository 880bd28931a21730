//! The exchange by which both ends of a connection prove the secret, before anything is decoded.
//!
//! | from   | bytes         | what                                       |
//! |--------|---------------|--------------------------------------------|
//! | both   | banner and 16 | the protocol's banner and a fresh nonce    |
//! | client | 32            | its proof                                  |
//! | server | 32            | its proof, or zeros if the client's failed |
//!
//! Every size is fixed. A proof covers its maker's role, the banner and both nonces, so it can be
//! neither replayed nor reflected, and the server shows none to a stranger.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{Secret, nonce};

const CLIENT: &str = "client";
const SERVER: &str = "server";

/// Why the other end of a connection is not taken for a member.
#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    /// It speaks another protocol, and began with these bytes.
    #[error("it began with \"{}\"", .0.escape_ascii())]
    Stranger(Vec<u8>),
    /// Its proof is wrong, or it says that ours is.
    #[error("it has a different secret")]
    WrongSecret,
    /// The connection ended first.
    #[error("it hung up without proving the secret ({0})")]
    HungUp(#[from] io::Error),
}

/// The nonces of one connection, which its two proofs answer.
#[derive(Debug)]
pub struct Challenge {
    banner: &'static [u8],
    ours: [u8; 16],
    theirs: [u8; 16],
}

impl Challenge {
    /// Swaps nonces with the other end. `banner` names the protocol and its version. It should end in
    /// an empty line, so that a web server rejects it at once and does not wait for more.
    pub async fn exchange(
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
        banner: &'static [u8],
    ) -> Result<Self, HandshakeError> {
        let ours = nonce();
        stream.write_all(&[banner, &ours].concat()).await?;

        // Compared as it arrives, so that junk shorter than the banner is not waited on.
        let (mut seen, mut filled) = (vec![0; banner.len()], 0);
        while filled < seen.len() {
            match stream.read(&mut seen[filled..]).await? {
                0 => return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
                read => filled += read,
            }
            if !banner.starts_with(&seen[..filled]) {
                return Err(HandshakeError::Stranger(seen[..filled].to_vec()));
            }
        }
        let mut theirs = [0; 16];
        stream.read_exact(&mut theirs).await?;
        Ok(Self {
            banner,
            ours,
            theirs,
        })
    }

    /// Proves the secret, and then checks the server's proof. Both must give the same `context`.
    pub async fn as_client(
        self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
        secret: &Secret,
        context: &[&[u8]],
    ) -> Result<(), HandshakeError> {
        let parts = [&[self.banner, &self.ours, &self.theirs], context].concat();
        stream.write_all(&secret.prove(CLIENT, &parts)).await?;
        expect_proof(stream, secret, SERVER, &parts).await
    }

    /// Checks the client's proof, and only then proves the secret.
    pub async fn as_server(
        self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
        secret: &Secret,
        context: &[&[u8]],
    ) -> Result<(), HandshakeError> {
        let parts = [&[self.banner, &self.theirs, &self.ours], context].concat();
        let checked = expect_proof(stream, secret, CLIENT, &parts).await;
        let answer = match checked {
            Ok(()) => secret.prove(SERVER, &parts),
            Err(_) => [0; 32],
        };
        let sent = stream.write_all(&answer).await;
        checked.and(sent.map_err(Into::into))
    }
}

async fn expect_proof(
    stream: &mut (impl AsyncRead + Unpin),
    secret: &Secret,
    role: &str,
    parts: &[&[u8]],
) -> Result<(), HandshakeError> {
    let mut proof = [0; 32];
    stream.read_exact(&mut proof).await?;
    match secret.verify(role, parts, &proof) {
        true => Ok(()),
        false => Err(HandshakeError::WrongSecret),
    }
}
