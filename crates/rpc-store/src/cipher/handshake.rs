//! A TLS 1.3 handshake with a throwaway key. It says nothing of who the other end is.

use std::{
    io,
    net::Ipv4Addr,
    sync::{Arc, LazyLock},
};

use aws_lc_rs::{rand::SystemRandom, signature::Ed25519KeyPair};
use rustls::{
    ClientConfig, DigitallySignedStruct, Error, ServerConfig, SignatureScheme,
    client::{
        Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{self, CryptoProvider},
    pki_types::{CertificateDer, ServerName, UnixTime},
    quic::{ClientConnection, Connection, KeyChange, ServerConnection, Space, Version},
    server::AlwaysResolvesServerRawPublicKeys,
    sign::CertifiedKey,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::{Keys, Opener, Sealer};
use crate::Role;

/// The longest of ours, with a post-quantum key share, is a third of this.
const MAX_MESSAGE: usize = 4096;

static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    Arc::new(CryptoProvider {
        cipher_suites: vec![super::suite::fastest()],
        ..crypto::aws_lc_rs::default_provider()
    })
});

static CLIENT: LazyLock<Arc<ClientConfig>> = LazyLock::new(|| {
    let mut config = ClientConfig::builder_with_provider(PROVIDER.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .expect("the suite is one of TLS 1.3")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyKey))
        .with_no_client_auth();
    config.resumption = Resumption::disabled();
    Arc::new(config)
});

static SERVER: LazyLock<Arc<ServerConfig>> = LazyLock::new(|| {
    let key = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new())
        .expect("the operating system provides randomness");
    let key =
        crypto::aws_lc_rs::sign::any_eddsa_type(&key.as_ref().into()).expect("it was just made");
    let public = key.public_key().expect("it has a public half").to_vec();
    let key = Arc::new(CertifiedKey::new(vec![public.into()], key));
    let mut config = ServerConfig::builder_with_provider(PROVIDER.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .expect("the suite is one of TLS 1.3")
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
    config.send_tls13_tickets = 0;
    Arc::new(config)
});

/// Accepts any key, since it is the proof of the secret that says who holds it.
#[derive(Debug)]
struct AnyKey;

impl ServerCertVerifier for AnyKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &PROVIDER.signature_verification_algorithms;
        crypto::verify_tls13_signature_with_raw_key(message, &key[..].into(), signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}

fn failed(cause: impl std::fmt::Display) -> io::Error {
    let text = format!("the TLS handshake failed: {cause}");
    io::Error::new(io::ErrorKind::InvalidData, text)
}

fn start(role: Role) -> Result<Connection, Error> {
    // The name is never checked, and an address is not even sent.
    let (name, version) = (Ipv4Addr::UNSPECIFIED.into(), Version::V1);
    Ok(match role {
        Role::Client => ClientConnection::new(CLIENT.clone(), version, name, Vec::new())?.into(),
        Role::Server => ServerConnection::new(SERVER.clone(), version, Vec::new())?.into(),
    })
}

/// Gives the keys, and the exporter's value, which only the two ends of this handshake share.
///
/// Each run of handshake messages follows its length as two bytes. Nothing beyond them is read.
pub(crate) async fn agree_on_keys(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    role: Role,
) -> io::Result<(Keys, [u8; 32])> {
    let (mut tls, mut space, mut keys) = (start(role).map_err(failed)?, Space::Initial, None);
    loop {
        let mut flight = Vec::new();
        loop {
            let mut messages = Vec::new();
            match tls.write_hs(&mut messages) {
                Some(KeyChange::OneRtt { next, .. }) => keys = Some(next),
                Some(KeyChange::Handshake { .. }) => space = Space::Handshake,
                None if messages.is_empty() => break,
                None => {}
            }
            if !messages.is_empty() {
                flight.extend((messages.len() as u16).to_le_bytes());
                flight.extend(messages);
            }
        }
        stream.write_all(&flight).await?;
        stream.flush().await?;
        if !tls.is_handshaking() {
            break;
        }
        let len = stream.read_u16_le().await?.into();
        if len > MAX_MESSAGE {
            return Err(failed("a message is too long"));
        }
        let mut messages = vec![0; len];
        stream.read_exact(&mut messages).await?;
        tls.read_hs_in_space(&messages, space).map_err(failed)?;
    }
    let secrets = keys.ok_or_else(|| failed("it gave no keys"))?;
    let exported = tls.export_keying_material([0; 32], b"EXPORTER-tensor-rpc-proof", None);
    let keys = (Sealer::new(secrets.clone()), Opener::new(secrets));
    Ok((keys, exported.map_err(failed)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_message_past_the_limit_is_refused_before_its_bytes_come() {
        let (mut ours, mut theirs) = tokio::io::duplex(64);
        theirs.write_u16_le((4 << 10) + 1).await.unwrap();
        drop(theirs);
        let error = agree_on_keys(&mut ours, Role::Server).await.err().unwrap();
        assert!(error.to_string().contains("too long"), "{error}");
    }
}
