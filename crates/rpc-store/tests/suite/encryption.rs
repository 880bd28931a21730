//! Encrypted connections: what arrives, and what someone in between can and cannot do.

use std::io::IoSlice;

use rpc_store::{
    Challenge, Encryption, GrpcStore, HandshakeError, Role, Store, StoreError, StoreServer,
    cipher::{Opener, Sealer, Secured},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream, copy_bidirectional, duplex},
    net::{TcpListener, TcpStream},
};

use crate::fixture::{LONG, any_port, assert_mentions, promptly, secret, trust};

const BANNER: &[u8] = b"test\r\n\r\n";

async fn meet(
    stream: DuplexStream,
    role: Role,
    encryption: Encryption,
) -> Result<Secured<DuplexStream>, HandshakeError> {
    let challenge = Challenge::exchange(stream, role, BANNER, encryption).await?;
    challenge.prove(&secret(), &[]).await
}

async fn encrypted_pair() -> (Secured<DuplexStream>, Secured<DuplexStream>) {
    let (a, b) = duplex(1000);
    let client = meet(a, Role::Client, Encryption::Always);
    tokio::try_join!(client, meet(b, Role::Server, Encryption::Auto)).unwrap()
}

async fn one_direction() -> (Sealer, Opener) {
    let (client, server) = encrypted_pair().await;
    let keys = |end: Secured<_>| end.into_parts().1.unwrap();
    (keys(client).0, keys(server).1)
}

fn seal(sealer: &mut Sealer, text: &[u8]) -> Vec<u8> {
    assert_eq!(sealer.seal(&[IoSlice::new(text)]), text.len());
    let record = sealer.unsent().to_vec();
    sealer.sent(record.len());
    record
}

fn open(opener: &mut Opener, record: &[u8]) -> Option<Vec<u8>> {
    opener.room()[..record.len()].copy_from_slice(record);
    opener.received(record.len());
    let text = opener.plain().ok()?.to_vec();
    opener.consume(text.len());
    Some(text)
}

#[tokio::test]
async fn writes_of_any_size_arrive_through_a_narrow_pipe() {
    let (mut client, mut server) = encrypted_pair().await;
    for len in (0..20).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]) {
        let bytes = &Vec::from_iter(0..251).repeat(len / 251 + 1)[..len];
        let mut arrived = vec![0; len];
        tokio::try_join!(client.send(bytes), server.read_exact(&mut arrived)).unwrap();
        assert!(arrived == bytes, "{len} bytes");
        std::mem::swap(&mut client, &mut server);
    }
}

#[tokio::test]
async fn both_ends_change_keys_in_step() {
    let (mut sealer, mut opener) = one_direction().await;
    for number in 0..140_000u32 {
        let text = number.to_le_bytes();
        assert_eq!(open(&mut opener, &seal(&mut sealer, &text)).unwrap(), text);
    }
}

#[tokio::test]
async fn a_record_with_any_byte_changed_is_refused_at_once_and_for_good() {
    for at in 0..4 + b"text".len() + 16 {
        let (mut sealer, mut opener) = one_direction().await;
        let mut record = seal(&mut sealer, b"text");
        record[at] ^= 0x40;
        assert_eq!(open(&mut opener, &record), None, "byte {at}");
        assert_eq!(open(&mut opener, &seal(&mut sealer, b"next")), None);
    }
}

#[tokio::test]
async fn a_record_that_is_repeated_skipped_or_reflected_is_refused() {
    let (mut sealer, mut opener) = one_direction().await;
    let record = seal(&mut sealer, b"once");
    assert_eq!(open(&mut opener, &record).unwrap(), b"once");
    assert_eq!(open(&mut opener, &record), None);

    let (mut sealer, mut opener) = one_direction().await;
    seal(&mut sealer, b"skipped");
    assert_eq!(open(&mut opener, &seal(&mut sealer, b"next")), None);

    let (mut sealer, mut own) = encrypted_pair().await.0.into_parts().1.unwrap();
    assert_eq!(open(&mut own, &seal(&mut sealer, b"mine")), None);
}

#[tokio::test]
async fn ends_that_require_and_refuse_encryption_both_say_so() {
    let (a, b) = duplex(1000);
    let client = meet(a, Role::Client, Encryption::Off);
    let (client, server) = tokio::join!(client, meet(b, Role::Server, Encryption::Always));
    assert_mentions(&client.unwrap_err(), &["off here", "TENSOR_RPC_ENCRYPTION"]);
    assert_mentions(&server.unwrap_err(), &["required here"]);
}

const GREETING: usize = BANNER.len() + 49;

#[tokio::test]
async fn a_relay_cannot_talk_an_end_out_of_encrypting() {
    // The server allows plaintext, and is told that the client does too.
    let ((a, mut near), (mut far, b)) = (duplex(1000), duplex(1000));
    let relay = async move {
        let mut greeting = [0; GREETING];
        near.read_exact(&mut greeting).await?;
        greeting[BANNER.len() + 16] = Encryption::Auto as u8;
        far.write_all(&greeting).await?;
        copy_bidirectional(&mut near, &mut far).await
    };
    let client = meet(a, Role::Client, Encryption::Always);
    let server = meet(b, Role::Server, Encryption::Auto);
    let (client, server, _) = promptly(async { tokio::join!(client, server, relay) }).await;
    assert!(client.is_err());
    assert!(matches!(server, Err(HandshakeError::WrongSecret)));
}

/// Runs a handshake of its own with the end behind `outer`, after the real greetings have passed.
async fn intercept(mut outer: DuplexStream, role: Role) -> Secured<DuplexStream> {
    let (inner, mut splice) = duplex(1000);
    tokio::spawn(async move {
        let mut greeting = [0; GREETING];
        splice.read_exact(&mut greeting).await?;
        splice.write_all(&greeting).await?;
        copy_bidirectional(&mut splice, &mut outer).await
    });
    let challenge = Challenge::exchange(inner, role, BANNER, Encryption::Always);
    challenge.await.unwrap().stream
}

#[tokio::test]
async fn a_relay_with_keys_to_both_ends_fails_the_proof() {
    let ((a, mut near), (mut far, b)) = (duplex(1000), duplex(1000));
    // It changes neither greeting, so only the exporter tells its two connections apart.
    let relay = async move {
        let mut greeting = [0; GREETING];
        near.read_exact(&mut greeting).await?;
        far.write_all(&greeting).await?;
        far.read_exact(&mut greeting).await?;
        near.write_all(&greeting).await?;
        let (mut near, mut far) =
            tokio::join!(intercept(near, Role::Server), intercept(far, Role::Client));
        copy_bidirectional(&mut near, &mut far).await
    };
    let client = meet(a, Role::Client, Encryption::Always);
    let server = meet(b, Role::Server, Encryption::Always);
    let (client, server, _) = promptly(async { tokio::join!(client, server, relay) }).await;
    assert!(matches!(client, Err(HandshakeError::WrongSecret)));
    assert!(matches!(server, Err(HandshakeError::WrongSecret)));
}

#[tokio::test]
async fn a_stores_values_cross_in_the_clear_only_if_both_ends_allow_it() {
    for (encryption, in_the_clear) in [(Encryption::Auto, true), (Encryption::Always, false)] {
        let server = StoreServer::bind(any_port(), trust(encryption)).await;
        let (server, tap) = (
            server.unwrap(),
            TcpListener::bind(any_port()).await.unwrap(),
        );
        let (value, port) = (b"a value to hide", tap.local_addr().unwrap().port());
        let watch = async {
            let (mut from_client, mut to_client) = tap.accept().await?.0.into_split();
            let store = TcpStream::connect(server.local_addr()).await?;
            let (mut from_store, mut to_store) = store.into_split();
            tokio::spawn(async move { tokio::io::copy(&mut from_store, &mut to_client).await });
            let mut seen = Vec::new();
            while let Ok(len @ 1..) = from_client.read_buf(&mut seen).await {
                to_store.write_all(&seen[seen.len() - len..]).await?;
            }
            std::io::Result::Ok(seen)
        };
        let write = async {
            let client = GrpcStore::connect("127.0.0.1", port, &secret(), LONG).await;
            client.unwrap().set("k", value).await.unwrap();
        };
        let (seen, ()) = promptly(async { tokio::join!(watch, write) }).await;
        assert_eq!(server.store().get("k").await.unwrap(), value);
        let showed = seen.unwrap().windows(value.len()).any(|it| it == value);
        assert_eq!(showed, in_the_clear);
    }
}

#[tokio::test]
async fn a_store_that_requires_encryption_refuses_at_once_with_the_fix() {
    let server = StoreServer::bind(any_port(), trust(Encryption::Always)).await;
    let address = server.as_ref().unwrap().local_addr();
    let dialling = GrpcStore::connect("127.0.0.1", address.port(), trust(Encryption::Off), LONG);
    let error = promptly(dialling).await.unwrap_err();
    assert!(matches!(error, StoreError::Encryption { .. }));
    assert_mentions(&error, &[&address.to_string(), "TENSOR_RPC_ENCRYPTION"]);
}
