//! Bad input gives a typed error that names the cause, and the agent stays usable.
//!
//! A wrong secret is in `trust`, and a name clash in `roster`.

use std::net::SocketAddr;
use std::time::Duration;

use rpc_core::{Call, CallErrorKind, Tensor, Transport, function};
use rpc_testkit::{
    Group, MIB, Worker, event, fails, on_every_link, pair, pattern, reserve_port, scenario, within,
};
use serde::{Deserialize, Serialize, Serializer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::errors::assert_describes;
use crate::functions::{Gate, add, assert_answers, exchange, refuse};

on_every_link!(
    an_unknown_worker_or_function_is_named,
    arguments_of_another_type_are_refused_before_the_function_runs,
    a_result_of_another_type_is_an_error,
    a_value_that_cannot_be_encoded_is_an_error,
    a_handlers_error_or_panic_reaches_the_caller,
);

async fn an_unknown_worker_or_function_is_named(transport: Transport) {
    let group = pair(transport).await;
    let error = fails!(
        group.call("nobody", add(1, 2)).await,
        CallErrorKind::UnknownWorker
    );
    assert_describes(&error, "nobody", "add", false);
    let error = fails!(
        group.call(77, add(1, 2)).await,
        CallErrorKind::UnknownWorker
    );
    assert!(error.to_string().contains("77"), "{error}");
    assert!(group.worker("nobody").is_none());

    let call = Call::<()>::by_name("missing", (pattern::tensor(MIB, 0),));
    let error = fails!(
        group.call("server", call).await,
        CallErrorKind::UnknownFunction
    );
    assert_describes(&error, "server", "missing", false);
    assert_answers(&group, "server").await;
    group.finish().await;
}

#[derive(Serialize, Deserialize)]
struct Options {
    rate: f32,
}

#[derive(Serialize)]
struct NewerOptions {
    rate: f32,
    momentum: f32,
}

#[derive(Serialize)]
struct OlderOptions {}

#[function]
fn train(_x: Tensor, _options: Options) {
    event::record("trained");
}

async fn arguments_of_another_type_are_refused_before_the_function_runs(transport: Transport) {
    let group = pair(transport).await;
    let (x, options) = (|| pattern::tensor(MIB, 0), || Options { rate: 0.1 });
    let newer = NewerOptions {
        rate: 0.1,
        momentum: 0.9,
    };
    let cases: [(Call<()>, &str); 7] = [
        (Call::by_name("train", ()), ""),
        (Call::by_name("train", (x(),)), ""),
        (Call::by_name("train", (x(), options(), 3)), ""),
        (Call::by_name("train", (0, options())), ""),
        (Call::by_name("train", (options(), x())), ""),
        (Call::by_name("train", (x(), newer)), "momentum"),
        (Call::by_name("train", (x(), OlderOptions {})), "rate"),
    ];
    for (call, cause) in cases {
        let outcome = group.call("server", call).await;
        let error = fails!(outcome, CallErrorKind::BadArguments(text) if text.contains(cause));
        assert_describes(&error, "server", "train", false);
    }
    assert_eq!(event::count("trained"), 0);
    group.call("server", train(x(), options())).await.unwrap();
    assert_eq!(event::count("trained"), 1);
}

async fn a_result_of_another_type_is_an_error(transport: Transport) {
    let group = pair(transport).await;
    let call = Call::<Tensor>::by_name("add", (1, 2));
    let error = fails!(group.call("server", call).await, CallErrorKind::BadReply(_));
    assert_describes(&error, "server", "add", true);
    assert_answers(&group, "server").await;
}

#[derive(Deserialize)]
struct Unwritable;

impl Serialize for Unwritable {
    fn serialize<S: Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
        Err(serde::ser::Error::custom("it is a live handle"))
    }
}

#[function]
fn unwritable_result() -> (Tensor, Unwritable) {
    (pattern::tensor(MIB, 0), Unwritable)
}

async fn a_value_that_cannot_be_encoded_is_an_error(transport: Transport) {
    let group = pair(transport).await;
    let call = Call::<()>::by_name("train", (pattern::tensor(MIB, 0), Unwritable));
    let outcome = group.call("server", call).await;
    let error = fails!(outcome, CallErrorKind::Encode(text) if text.contains("live handle"));
    assert_describes(&error, "server", "train", false);

    let error = group
        .call("server", unwritable_result())
        .await
        .err()
        .unwrap();
    assert!(error.to_string().contains("live handle"), "{error}");
    assert_describes(&error, "server", "unwritable_result", true);
    exchange(&group, "server", MIB, 0).await;
}

#[function]
fn panic_plainly() {
    panic!("index {} is out of range", 7);
}

#[function]
async fn panic_async(after_waiting: bool) {
    if after_waiting {
        tokio::task::yield_now().await;
    }
    panic!("index 7 is out of range");
}

async fn a_handlers_error_or_panic_reaches_the_caller(transport: Transport) {
    let group = pair(transport).await;
    let bystander = Gate("gate").hold(&group, "server").await;
    fails!(
        group.call("server", refuse()).await,
        CallErrorKind::Failed(text) if text.contains("cannot save") && text.contains("disk is full")
    );
    for (call, name) in [
        (panic_plainly(), "panic_plainly"),
        (panic_async(false), "panic_async"),
        (panic_async(true), "panic_async"),
    ] {
        let outcome = group.call("server", call).await;
        let error = fails!(outcome, CallErrorKind::Panicked(text) if text.contains("index 7"));
        assert_describes(&error, "server", name, true);
    }
    Gate("gate").open();
    bystander.await.unwrap();
    group.finish().await;
}

fn loner() -> Worker {
    Worker::named("loner").ranked(0, 1, reserve_port())
}

#[test]
fn a_missing_variable_is_named() {
    scenario(async {
        for variable in ["RANK", "MASTER_ADDR", "MASTER_PORT"] {
            let failure = loner().unset(variable).spawn().joined().await.unwrap_err();
            assert!(failure.message.contains(variable), "{failure:?}");
        }
    });
}

#[test]
fn a_malformed_variable_is_named() {
    scenario(async {
        for (variable, value) in [
            ("RANK", "first"),
            ("RANK", "-1"),
            ("WORLD_SIZE", "2.5"),
            ("MASTER_PORT", "70000"),
            ("TENSOR_RPC_STORE", "carrier://pigeon"),
            ("TENSOR_RPC_TRANSPORTS", "tcp,pigeon"),
            ("TENSOR_RPC_BIND", "127.0.0.1:port"),
            ("TENSOR_RPC_CALL_TIMEOUT", "soon"),
            ("TENSOR_RPC_HEARTBEAT_TIMEOUT", "-3"),
            ("TENSOR_RPC_CALL_WINDOW", "lots"),
            ("TENSOR_RPC_MAX_MESSAGE_SIZE", "64 parsecs"),
            ("TENSOR_RPC_HANDLER_THREADS", "0"),
        ] {
            let failure = loner().set(variable, value).spawn().joined().await;
            failure
                .expect_err(variable)
                .assert_names("Setting", &[variable]);
        }
    });
}

#[test]
fn variables_may_have_spaces_and_any_letter_case() {
    scenario(async {
        let server = Worker::named("server")
            .set("RANK", " 1\n")
            .set("TENSOR_RPC_TRANSPORTS", " Local , TCP\n")
            .set("TENSOR_RPC_CALL_WINDOW", "64 mib ")
            .set("TENSOR_RPC_CALL_TIMEOUT", " 30S");
        let group = Group::builder().worker(server).start().await;
        assert_answers(&group, "server").await;
        assert_eq!(group.link("server").unwrap().transport, Transport::Tcp);
    });
}

/// Sends `bytes` to `address`, and waits until the other side hangs up.
pub(crate) async fn assert_hangs_up_on(address: SocketAddr, bytes: &[u8]) {
    let mut stream = TcpStream::connect(address).await.unwrap();
    // The hang-up may come as a reset, and before all is written.
    let _ = stream.write_all(bytes).await;
    let mut answer = Vec::new();
    let limit = Duration::from_secs(30);
    let _ = within(limit, "a hang-up", stream.read_to_end(&mut answer)).await;
}

#[test]
fn junk_on_a_workers_or_the_stores_port_costs_only_that_connection() {
    scenario(async {
        let master = reserve_port();
        let host = Worker::named("host").ranked(0, 2, master);
        let guest = Worker::named("guest").ranked(1, 2, master);
        let [host, guest] = [host, guest].map(|w| w.set("TENSOR_RPC_TRANSPORTS", "tcp").spawn());
        let address = host.joined().await.unwrap().unwrap();
        guest.joined().await.unwrap();
        let bystander = guest.call("host", "wait_at", "gate");
        Gate("gate").reached(1).await;

        let http = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".to_vec();
        for junk in [
            http,
            vec![0xFF; 4096],
            vec![0; 4096],
            pattern::bytes(MIB, 0),
        ] {
            tokio::join!(
                assert_hangs_up_on(address, &junk),
                assert_hangs_up_on(master, &junk)
            );
        }
        assert!(host.usage().peak_resident() < 64 * MIB);
        Gate("gate").open();
        bystander.await.unwrap();
    });
}

/// A server that answers every connection with an HTTP error.
async fn web_server() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        let mut open = Vec::new();
        while let Ok((mut stream, _)) = listener.accept().await {
            let _ = stream
                .write_all(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n")
                .await;
            open.push(stream);
        }
    });
    address
}

#[test]
fn junk_from_a_workers_address_is_an_error_that_names_the_address() {
    scenario(async {
        let address = web_server().await;
        let lost = Worker::named("lost").set("TENSOR_RPC_ADVERTISE", address);
        let group = Group::on(Transport::Tcp)
            .worker(lost)
            .workers(["server"])
            .start()
            .await;
        let error = fails!(
            group.call("lost", add(1, 2)).await,
            CallErrorKind::Unreachable(text) if text.contains(&address.to_string())
        );
        assert_describes(&error, "lost", "add", false);
        assert_answers(&group, "server").await;
    });
}

#[test]
fn junk_from_the_stores_address_is_an_error_that_names_the_address() {
    scenario(async {
        let address = web_server().await;
        let worker = Worker::named("guest").ranked(1, 2, address);
        let failure = worker
            .set("TENSOR_RPC_JOIN_TIMEOUT", "1s")
            .spawn()
            .joined()
            .await;
        failure
            .unwrap_err()
            .assert_names("Store", &[&address.to_string()]);
    });
}
