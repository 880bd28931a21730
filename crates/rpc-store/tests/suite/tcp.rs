//! The port of a `tcp://` store: junk, limits, strangers and the server's end.

use rpc_store::{GrpcStore, Protocol, Store, StoreClient, StoreServer};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::fixture::{
    LONG, SHORT, any_port, assert_loss_is_prompt, assert_mentions, promptly, reserve_port, secret,
    serve, until,
};

const GREETING: &[u8] = &[0, 0xCE, 0xF7, 0x85, 0x3C];
const SET: u8 = 1;
const GET: u8 = 3;
const ADD: u8 = 4;
const WAIT: u8 = 6;
const MULTI_GET: u8 = 10;
const BARRIER: u8 = 18;

pub(crate) async fn serve_tcp() -> StoreServer {
    let hosted = StoreServer::host("127.0.0.1", 0, Protocol::Tcp).await;
    hosted.unwrap()
}

pub(crate) async fn connect_tcp(server: &StoreServer) -> StoreClient {
    let port = server.local_addr().port();
    StoreClient::tcp("127.0.0.1", port, LONG).await.unwrap()
}

fn string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_le_bytes(), bytes].concat()
}

/// Sends `bytes`, and waits for the server to hang up, which it may do before they are all sent.
async fn assert_hangs_up_on(server: &StoreServer, bytes: &[u8]) {
    let mut stream = TcpStream::connect(server.local_addr()).await.unwrap();
    let _ = stream.write_all(bytes).await;
    let _ = promptly(stream.read_to_end(&mut Vec::new())).await;
}

#[tokio::test]
async fn junk_or_a_huge_length_costs_only_its_own_connection_and_at_once() {
    let server = serve_tcp().await;
    let member = connect_tcp(&server).await;
    member.set("text", b"x").await.unwrap();
    let (key, past) = (string(b"/k"), |limit: u64| (limit + 1).to_le_bytes());
    let junk: [&[&[u8]]; 10] = [
        &[b"GET / HTTP/1.1\r\nHost: store\r\n\r\n"],
        &[b"x"],
        &[&[0, 0xCE, 0]],
        &[GREETING, &[99]],
        &[GREETING, &[GET], &u64::MAX.to_le_bytes()],
        &[GREETING, &[GET], &past(8 << 10)],
        &[GREETING, &[GET], &string(&[0xFF])],
        &[GREETING, &[SET], &key, &past(8 << 20)],
        &[GREETING, &[WAIT], &past(128 << 10)],
        &[GREETING, &[ADD], &string(b"/text"), &[0; 8]],
    ];
    for parts in junk {
        assert_hangs_up_on(&server, &parts.concat()).await;
        member.add("served", 1).await.unwrap();
    }
    let newcomer = connect_tcp(&server).await;
    assert_eq!(newcomer.get("served").await.unwrap(), b"10");
    assert_eq!(newcomer.list_keys().await.unwrap(), ["served", "text"]);
}

#[tokio::test]
async fn one_connection_cannot_pile_up_waits() {
    let server = serve_tcp().await;
    let wait = [&[WAIT][..], &1u64.to_le_bytes(), &string(&[b'k'; 8000])].concat();
    assert_hangs_up_on(&server, &[GREETING, &wait.repeat(9000)].concat()).await;
    until(async || server.store().num_waiters() == 0).await;
}

#[tokio::test]
async fn a_client_that_reads_no_replies_holds_up_nobody() {
    let server = serve_tcp().await;
    let member = connect_tcp(&server).await;
    member.set("big", &vec![1; 1 << 20]).await.unwrap();
    let gets = [&[GET][..], &string(b"/big")].concat().repeat(1000);
    let last = [&[SET][..], &string(b"/reached"), &string(b"")].concat();
    let mut deaf = TcpStream::connect(server.local_addr()).await.unwrap();
    let requests = [GREETING, &gets, &last].concat();
    deaf.write_all(&requests).await.unwrap();
    deaf.read_u8().await.unwrap();
    assert!(!promptly(member.check(&["reached"])).await.unwrap());
}

#[tokio::test]
async fn a_wait_that_is_dropped_or_whose_client_leaves_is_gone_from_the_server() {
    let server = serve_tcp().await;
    let client = connect_tcp(&server).await;
    let standing = |count| {
        let engine = server.store();
        until(async move || engine.num_waiters() == count)
    };
    tokio::select! {
        _ = client.get("a") => panic!("nobody sets it"),
        _ = client.queue_pop("b", true) => panic!("nobody pushes"),
        () = standing(2) => {}
    }
    standing(0).await;

    let mut raw = TcpStream::connect(server.local_addr()).await.unwrap();
    let wait = [GREETING, &[WAIT], &1u64.to_le_bytes(), &string(b"/k")];
    raw.write_all(&wait.concat()).await.unwrap();
    standing(1).await;
    drop(raw);
    standing(0).await;
}

#[tokio::test]
async fn a_store_of_the_other_protocol_is_named_at_once() {
    let (tcp, grpc) = (serve_tcp().await, serve().await);
    let (tcp, grpc) = (tcp.local_addr().port(), grpc.local_addr().port());
    let as_tcp = promptly(StoreClient::tcp("127.0.0.1", grpc, LONG)).await;
    let words = [&*format!("127.0.0.1:{grpc}"), "tensor-rpc store", "URL"];
    assert_mentions(&as_tcp.unwrap_err(), &words);
    let as_grpc = promptly(GrpcStore::connect("127.0.0.1", tcp, &secret(), LONG)).await;
    assert_mentions(&as_grpc.unwrap_err(), &["tcp://", "URL"]);
}

#[tokio::test]
async fn a_closed_port_is_unreachable_with_its_cause() {
    let (_held, port) = reserve_port();
    let error = StoreClient::tcp("127.0.0.1", port, SHORT * 10).await;
    let words = [&*format!("127.0.0.1:{port}"), "refused", "is running"];
    assert_mentions(&error.unwrap_err(), &words);
}

#[tokio::test]
async fn a_reply_with_a_huge_length_is_an_error() {
    let listener = TcpListener::bind(any_port()).await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let lying = async {
        let (mut stream, mut hello) = (listener.accept().await.unwrap().0, [0; 10]);
        stream.read_exact(&mut hello).await.unwrap();
        stream.write_all(&hello[6..]).await.unwrap();
        stream.read_u8().await.unwrap();
        stream.write_all(&[0xFF; 8]).await.unwrap();
        stream
    };
    let asking = async {
        StoreClient::tcp("127.0.0.1", port, LONG)
            .await?
            .get("k")
            .await
    };
    let (_stream, answer) = promptly(async { tokio::join!(lying, asking) }).await;
    assert_mentions(&answer.unwrap_err(), &["over the limit"]);
}

/// A client of `server`, seen as one that hangs up on `command`, as PyTorch's do on what they cannot serve.
async fn connect_without(command: u8, server: &StoreServer) -> StoreClient {
    let listener = TcpListener::bind(any_port()).await.unwrap();
    let (port, server) = (listener.local_addr().unwrap().port(), server.local_addr());
    let relay = async move |mut near: TcpStream| {
        let mut far = TcpStream::connect(server).await.unwrap();
        let ((mut requests, mut to_client), (mut replies, mut to_server)) =
            (near.split(), far.split());
        let forward = async {
            let mut batch = [0; 4096];
            while let Ok(len @ 1..) = requests.read(&mut batch).await
                && batch[0] != command
            {
                to_server.write_all(&batch[..len]).await.unwrap();
            }
        };
        tokio::select! {
            () = forward => {}
            _ = tokio::io::copy(&mut replies, &mut to_client) => {}
        }
    };
    tokio::spawn(async move {
        while let Ok((near, _)) = listener.accept().await {
            tokio::spawn(async move { relay(near).await });
        }
    });
    StoreClient::tcp("127.0.0.1", port, LONG).await.unwrap()
}

#[tokio::test]
async fn clients_meet_at_a_barrier_of_a_server_that_has_no_such_command() {
    let server = serve_tcp().await;
    let (a, b) = (
        connect_without(BARRIER, &server).await,
        connect_tcp(&server).await,
    );
    tokio::try_join!(a.barrier("met", 2, None), b.barrier("met", 2, None)).unwrap();
    assert_eq!(a.get("met").await.unwrap(), b"2");
    assert_eq!(a.num_keys().await.unwrap(), 1);
}

#[tokio::test]
async fn pytorchs_server_without_libuv_is_named() {
    let server = serve_tcp().await;
    let client = connect_without(MULTI_GET, &server).await;
    assert_mentions(&client.get("k").await.unwrap_err(), &["USE_LIBUV=0"]);
}

#[tokio::test]
async fn a_closing_host_lets_a_reader_finish() {
    let server = serve_tcp().await;
    server.store().set("/k", b"v").await.unwrap();
    let reader = connect_tcp(&server).await;
    let mut closing = Box::pin(server.close());
    assert!(futures::poll!(&mut closing).is_pending());
    assert_eq!(reader.get("k").await.unwrap(), b"v");
    drop(reader);
    promptly(closing).await;
}

#[tokio::test]
async fn losing_the_server_fails_blocked_and_later_operations_at_once() {
    let server = serve_tcp().await;
    let client = connect_tcp(&server).await;
    assert_loss_is_prompt(server, client).await;
}
