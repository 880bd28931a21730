//! Our `tcp://` client on PyTorch's server, and PyTorch's client on ours.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
    sync::{LazyLock, Mutex},
};

use futures::future::join_all;
use rpc_store::{Protocol, Rendezvous, Store, StoreClient, StoreServer, StoreUrl};
use rpc_testkit::reserve_port;

use crate::{
    behaviour::{Subject, suite},
    fixture::{LONG, secret},
    programs::{Running, from_pytorch, output_of},
};

fn python(arguments: &[&str]) -> Command {
    let mut command = from_pytorch("python");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/pytorch.py");
    command.arg(script).args(arguments);
    command
}

/// Importing PyTorch takes seconds, so one process hosts every server. It ends with its input.
static SERVERS: LazyLock<Mutex<Running>> = LazyLock::new(|| {
    let mut command = python(&["servers"]);
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    Mutex::new(Running::start(&mut command, "torch"))
});

fn new_server() -> u16 {
    let (mut servers, mut port) = (SERVERS.lock().unwrap(), String::new());
    writeln!(servers.0.stdin.as_ref().unwrap()).unwrap();
    let mut output = BufReader::new(servers.0.stdout.as_mut().unwrap());
    output.read_line(&mut port).unwrap();
    port.trim().parse().expect("PyTorch's server should start")
}

async fn on_its_server() -> Subject {
    let client = StoreClient::tcp("127.0.0.1", new_server(), LONG).await;
    Subject::client(client.unwrap(), 8 << 20, ())
}

suite!(on_its_server);

async fn our_server() -> (StoreServer, u16) {
    let server = StoreServer::host("127.0.0.1", 0, Protocol::Tcp).await;
    let server = server.unwrap();
    let port = server.local_addr().port();
    (server, port)
}

#[tokio::test]
async fn its_client_uses_every_operation_on_our_server_and_shares_keys_with_ours() {
    let (_server, port) = our_server().await;
    let ours = StoreClient::tcp("127.0.0.1", port, LONG).await.unwrap();
    ours.set("from rust", b"hello").await.unwrap();
    output_of(python(&["client", &port.to_string()]), "torch").await;
    assert_eq!(ours.get("from python").await.unwrap(), b"hello");
}

#[tokio::test]
async fn gloo_forms_its_group_on_our_server() {
    let (_server, port) = our_server().await;
    let worker = |rank: u32| {
        let mut command = python(&["gloo"]);
        command.env("RANK", rank.to_string());
        command.env("MASTER_PORT", port.to_string()).envs([
            ("MASTER_ADDR", "127.0.0.1"),
            ("WORLD_SIZE", "3"),
            ("TORCHELASTIC_USE_AGENT_STORE", "True"),
            ("GLOO_SOCKET_IFNAME", "lo"),
        ]);
        output_of(command, "torch")
    };
    for printed in join_all([0, 1, 2].map(worker)).await {
        assert_eq!(printed.lines().last(), Some("6.0"));
    }
}

#[tokio::test]
async fn its_rank_0_counts_our_worker_in_and_meets_it_at_a_barrier() {
    let port = reserve_port().port();
    let rendezvous = Rendezvous {
        url: StoreUrl::Env,
        master_addr: Some("127.0.0.1".into()),
        master_port: Some(port),
        rank: Some(1),
        launcher_hosts: false,
        timeout: LONG,
    };
    let ours = async {
        let store = rendezvous.open(&secret()).await.unwrap().store;
        assert_eq!(store.get("question").await.unwrap(), b"ping");
        store.barrier("halfway", 2, None).await.unwrap();
        store.set("answer", b"pong").await.unwrap();
        // The host may be gone before it has confirmed this.
        let _ = store.set("bye", b"").await;
    };
    let theirs = output_of(python(&["rank_0", &port.to_string()]), "torch");
    assert_eq!(tokio::join!(theirs, ours).0, "pong\n");
}
