//! The gRPC store's port: who gets in, what a client is told, and how the server ends.

use std::{io::ErrorKind, time::Duration};

use futures::future::join_all;
use rpc_store::{Encryption, GrpcStore, Secret, Store, StoreError, StoreServer};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::fixture::{
    LONG, SHORT, any_port, assert_loss_is_prompt, assert_mentions, connect, promptly, reserve_port,
    secret, serve, trust,
};

const BANNER: &[u8] = b"tensor-rpc store 2\r\n\r\n";
const GREETING_BYTES: usize = BANNER.len() + 49;

async fn raw(server: &StoreServer) -> TcpStream {
    TcpStream::connect(server.local_addr()).await.unwrap()
}

/// All that arrives before the other side closes or resets the connection.
async fn drain(stream: &mut TcpStream) -> Vec<u8> {
    let mut received = Vec::new();
    if let Err(error) = stream.read_to_end(&mut received).await {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
    received
}

/// What a client makes of a port that sends `script` and then listens.
async fn meet(script: &[u8], timeout: Duration) -> (StoreError, String) {
    let listener = TcpListener::bind(any_port()).await.unwrap();
    let address = listener.local_addr().unwrap();
    let acting = async {
        let (mut stream, _) = listener.accept().await.unwrap();
        stream.write_all(script).await.unwrap();
        drain(&mut stream).await;
    };
    let dialling = GrpcStore::connect("127.0.0.1", address.port(), trust(Encryption::Off), timeout);
    let (dialled, ()) = promptly(async { tokio::join!(dialling, acting) }).await;
    (dialled.unwrap_err(), address.to_string())
}

#[tokio::test]
async fn a_wrong_secret_is_refused_at_once_with_the_fix() {
    let (server, other) = (serve().await, Secret::new("another").unwrap());
    let address = server.local_addr();
    let dialling = GrpcStore::connect("127.0.0.1", address.port(), &other, LONG);
    let error = promptly(dialling).await.unwrap_err();
    assert!(matches!(error, StoreError::WrongSecret { .. }));
    assert_mentions(&error, &[&address.to_string(), "TENSOR_RPC_SECRET"]);
    connect(&server).await.set("k", b"v").await.unwrap();
}

#[tokio::test]
async fn junk_costs_only_its_own_connection() {
    let server = serve().await;
    let member = connect(&server).await;
    let http = b"GET / HTTP/1.1\r\nHost: store\r\n\r\n";
    let http2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
    for junk in [&http[..], http2, &[0xff; 8], b"x"] {
        let mut stream = raw(&server).await;
        stream.write_all(junk).await.unwrap();
        assert!(promptly(drain(&mut stream)).await.len() <= GREETING_BYTES);
        member.add("served", 1).await.unwrap();
    }
    assert_eq!(connect(&server).await.get("served").await.unwrap(), b"4");
}

#[tokio::test]
async fn a_proof_holds_for_one_connection_and_one_role() {
    let server = StoreServer::bind(any_port(), trust(Encryption::Off)).await;
    let (server, ours) = (server.unwrap(), [Encryption::Off as u8; 49]);
    let greet = async || {
        let (mut stream, mut theirs) = (raw(&server).await, [0; GREETING_BYTES]);
        stream.write_all(&[BANNER, &ours].concat()).await.unwrap();
        stream.read_exact(&mut theirs).await.unwrap();
        (stream, theirs[BANNER.len()..].to_vec())
    };
    let prove = |role, theirs: &[u8]| secret().prove(role, &[&[BANNER, &ours, theirs].concat()]);

    let (mut first, theirs) = greet().await;
    let (proof, mut answer) = (prove("client", &theirs), [0; 32]);
    first.write_all(&proof).await.unwrap();
    first.read_exact(&mut answer).await.unwrap();
    assert_eq!(answer, prove("server", &theirs));

    let (mut repeated, _) = greet().await;
    repeated.write_all(&proof).await.unwrap();
    assert_eq!(promptly(drain(&mut repeated)).await, [0; 32]);

    let (mut swapped, theirs) = greet().await;
    let proof = prove("server", &theirs);
    swapped.write_all(&proof).await.unwrap();
    assert_eq!(promptly(drain(&mut swapped)).await, [0; 32]);
}

#[tokio::test]
async fn a_server_that_cannot_prove_the_secret_is_not_trusted() {
    let (error, _) = meet(&[BANNER, &[Encryption::Off as u8; 49 + 32]].concat(), LONG).await;
    assert!(matches!(error, StoreError::WrongSecret { .. }));
}

#[tokio::test]
async fn another_service_at_the_address_is_named_at_once() {
    let (error, address) = meet(b"HTTP/1.1 400 Bad Request\r\n\r\n", LONG).await;
    assert!(matches!(error, StoreError::NotAStore { .. }));
    assert_mentions(&error, &[&address, "HTTP/1.1 400", "MASTER_PORT"]);
}

#[tokio::test]
async fn a_silent_or_closed_port_is_unreachable_with_its_cause() {
    let (error, address) = meet(b"", SHORT * 10).await;
    assert_mentions(&error, &[&address, "does not answer as a store"]);

    let (_held, port) = reserve_port();
    let dialled = GrpcStore::connect("127.0.0.1", port, &secret(), SHORT * 10).await;
    let error = dialled.unwrap_err();
    assert!(matches!(error, StoreError::Unreachable { .. }));
    assert_mentions(&error, &[&format!("127.0.0.1:{port}"), "refused"]);
}

#[tokio::test]
async fn a_port_in_use_is_named() {
    let server = serve().await;
    let second = StoreServer::bind(server.local_addr(), &secret()).await;
    let error = second.unwrap_err();
    assert!(matches!(error, StoreError::PortInUse { .. }));
    assert_mentions(&error, &[&server.local_addr().to_string(), "MASTER_PORT"]);
}

#[tokio::test]
async fn a_burst_of_small_requests_whose_replies_lie_unread_keeps_the_connection() {
    const REQUESTS: i64 = 11_000;
    let server = serve().await;
    let client = connect(&server).await;
    let mut sums: Vec<_> = (0..REQUESTS).map(|_| client.add("n", 1)).collect();
    for sum in &mut sums {
        assert!(futures::poll!(sum).is_pending());
    }
    while client.add("n", 0).await.unwrap() < REQUESTS {}
    for sum in sums {
        sum.await.unwrap();
    }
}

#[tokio::test]
async fn silent_connections_are_capped_and_lock_nobody_out() {
    let server = serve().await;
    let mut silent = Vec::new();
    for _ in 0..140 {
        silent.push(raw(&server).await);
    }
    promptly(join_all(silent[..12].iter_mut().map(drain))).await;
    let member = promptly(connect(&server)).await;
    member.set("k", b"v").await.unwrap();
}

#[tokio::test]
async fn a_silent_connection_is_dropped_in_time() {
    let server = serve().await;
    let mut silent = raw(&server).await;
    silent.read_exact(&mut [0; GREETING_BYTES]).await.unwrap();
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(11)).await;
    tokio::time::resume();
    assert_eq!(promptly(drain(&mut silent)).await, b"");
}

#[tokio::test]
async fn stop_listening_frees_the_port_and_keeps_the_clients() {
    let server = serve().await;
    let client = connect(&server).await;
    server.stop_listening().await;
    let successor = StoreServer::bind(server.local_addr(), &secret()).await;
    let successor = successor.unwrap();
    client.set("k", b"v").await.unwrap();
    assert!(server.store().check(&["k"]).await.unwrap());
    assert!(!connect(&successor).await.check(&["k"]).await.unwrap());
}

#[tokio::test]
async fn a_closing_host_lets_a_reader_finish_and_ignores_silent_connections() {
    let server = serve().await;
    server.store().set("k", b"v").await.unwrap();
    let (reader, _silent) = (connect(&server).await, raw(&server).await);
    let mut closing = Box::pin(server.close());
    assert!(futures::poll!(&mut closing).is_pending());
    assert_eq!(reader.get("k").await.unwrap(), b"v");
    drop(reader);
    let closed = tokio::time::timeout(Duration::from_secs(4), closing).await;
    closed.expect("it should not have run to its limit");
}

#[tokio::test]
async fn close_does_not_wait_for_ever() {
    let server = serve().await;
    let client = connect(&server).await;
    tokio::time::pause();
    promptly(server.close()).await;
    tokio::time::resume();
    promptly(client.get("k")).await.unwrap_err();
}

#[tokio::test]
async fn losing_the_server_fails_blocked_and_later_operations_at_once() {
    let server = serve().await;
    let client = connect(&server).await;
    assert_loss_is_prompt(server, client).await;
}
