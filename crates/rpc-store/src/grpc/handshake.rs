//! The exchange by which both ends of a connection prove the secret, before HTTP/2 starts.
//!
//! | from   | bytes | what                                       |
//! |--------|-------|--------------------------------------------|
//! | both   | 38    | the banner and a fresh nonce               |
//! | client | 32    | its proof                                  |
//! | server | 32    | its proof, or zeros if the client's failed |
//!
//! Every size is fixed. A proof covers its maker's role and both nonces, so it can be neither
//! replayed nor reflected, and the server shows none to a stranger. The exchange runs over any
//! stream, and the banner's version leaves room for one that is bound to a TLS session.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{Secret, nonce};

/// It ends a line, so that a web server rejects it at once and does not wait for more.
const BANNER: &[u8; 22] = b"tensor-rpc store 1\r\n\r\n";
const CLIENT: &str = "store client";
const SERVER: &str = "store server";

#[derive(Debug, thiserror::Error)]
pub(super) enum HandshakeError {
    #[error("it began with \"{}\"", .0.escape_ascii())]
    Stranger(Vec<u8>),
    #[error("it has a different secret")]
    WrongSecret,
    #[error("it hung up without proving the secret ({0})")]
    HungUp(#[from] io::Error),
}

pub(super) async fn as_client(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    secret: &Secret,
) -> Result<(), HandshakeError> {
    let (client, server) = greet(stream).await?;
    let nonces: &[&[u8]] = &[&client, &server];
    stream.write_all(&secret.prove(CLIENT, nonces)).await?;
    expect_proof(stream, secret, SERVER, nonces).await
}

pub(super) async fn as_server(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    secret: &Secret,
) -> Result<(), HandshakeError> {
    let (server, client) = greet(stream).await?;
    let nonces: &[&[u8]] = &[&client, &server];
    let checked = expect_proof(stream, secret, CLIENT, nonces).await;
    let answer = match checked {
        Ok(()) => secret.prove(SERVER, nonces),
        Err(_) => [0; 32],
    };
    let sent = stream.write_all(&answer).await;
    checked.and(sent.map_err(Into::into))
}

/// Returns our nonce and theirs.
async fn greet(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> Result<([u8; 16], [u8; 16]), HandshakeError> {
    let ours = nonce();
    stream.write_all(&[&BANNER[..], &ours].concat()).await?;

    // Compared as it arrives, so that junk shorter than the banner is not waited on.
    let mut banner = [0; BANNER.len()];
    let mut filled = 0;
    while filled < banner.len() {
        match stream.read(&mut banner[filled..]).await? {
            0 => return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
            read => filled += read,
        }
        if !BANNER.starts_with(&banner[..filled]) {
            return Err(HandshakeError::Stranger(banner[..filled].to_vec()));
        }
    }
    let mut theirs = [0; 16];
    stream.read_exact(&mut theirs).await?;
    Ok((ours, theirs))
}

async fn expect_proof(
    stream: &mut (impl AsyncRead + Unpin),
    secret: &Secret,
    role: &str,
    nonces: &[&[u8]],
) -> Result<(), HandshakeError> {
    let mut proof = [0; 32];
    stream.read_exact(&mut proof).await?;
    match secret.verify(role, nonces, &proof) {
        true => Ok(()),
        false => Err(HandshakeError::WrongSecret),
    }
}
