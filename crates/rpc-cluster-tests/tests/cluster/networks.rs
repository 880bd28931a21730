//! Workers on several hosts: which addresses they use, and what shows on the cable between them.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rpc_core::{CallContext, Encryption, Tensor, function};
use rpc_testkit::{Host, MIB, Process, Worker, scenario};

const WORDS: &str = "weights to hide.";

#[function]
async fn mirror(x: Tensor) -> Tensor {
    x
}

/// Calls its caller back with a tensor of `len` bytes that holds [`WORDS`].
#[function]
async fn call_back(cx: CallContext, len: String) -> Result<()> {
    let len: usize = len.parse()?;
    let x = Tensor::from_vec(WORDS.repeat(len / WORDS.len()).into_bytes(), &[len])?;
    ensure!(cx.call(cx.caller(), mirror(x.clone())).await? == x);
    Ok(())
}

/// Makes `from` open the link, and has calls and bulk transfers go both ways. Gives the link's status.
pub(crate) async fn converse(from: &Process, to: &str) -> String {
    for len in [256, 3 * MIB] {
        from.call(to, "call_back", &len.to_string()).await.unwrap();
    }
    from.link(to).await
}

fn assert_encrypted_tcp(link: &str) {
    assert!(link.contains("transport: Tcp, encrypted: true"), "{link}");
}

/// Hosts at 10.77.0.1 and 10.77.0.2.
fn two_hosts(names: [&str; 2]) -> [Host; 2] {
    let [a, b] = names.map(Host::new);
    a.connect(&["10.77.0.1/24"], &b, &["10.77.0.2/24"]);
    [a, b]
}

/// Starts each worker on the store at its URL, and waits for all to join.
async fn start<const N: usize>(workers: [(Worker, &str); N]) -> [Process; N] {
    let spawn = |(worker, url): (Worker, _)| {
        worker
            .set("WORLD_SIZE", N)
            .set("TENSOR_RPC_STORE", url)
            .spawn()
    };
    let processes = workers.map(spawn);
    for process in &processes {
        process.joined().await.unwrap();
    }
    processes
}

async fn finish(processes: &[Process]) {
    processes.iter().for_each(Process::begin_shutdown);
    for process in processes {
        assert_eq!(process.left().await, [""; 0]);
    }
}

const STORE: &str = "grpc://10.77.0.1:29500";

#[test]
fn links_and_the_store_are_encrypted_between_hosts_unless_that_is_off() {
    scenario(async {
        for (setting, encryption) in [("", Encryption::Auto), ("off", Encryption::Off)] {
            let [a, b] = two_hosts(["", ""]);
            let (_store, mut capture) = (a.store("10.77.0.1:29500", encryption), b.capture());
            let worker = |host: &Host, name| {
                (
                    host.worker(name).set("TENSOR_RPC_ENCRYPTION", setting),
                    STORE,
                )
            };
            let workers = start([worker(&a, "first"), worker(&b, "a-name-to-hide")]).await;
            converse(&workers[1], "first").await;
            assert!(capture.saw("tensor-rpc link") && capture.saw("tensor-rpc store"));
            // A tensor, a function's name, and what a worker tells only the store.
            for text in [WORDS, "call_back", "a-name-to-hide"] {
                assert_eq!(capture.saw(text), encryption == Encryption::Off, "{text}");
            }
            finish(&workers).await;
        }
    });
}

#[test]
fn a_worker_with_encryption_off_is_refused_by_a_store_on_another_host() {
    scenario(async {
        let [a, b] = two_hosts(["", ""]);
        let _store = a.store("10.77.0.1:29500", Encryption::Auto);
        let worker = b.worker("plain").set("TENSOR_RPC_ENCRYPTION", "off");
        let worker = worker.set("WORLD_SIZE", 1).set("TENSOR_RPC_STORE", STORE);
        let failure = worker.spawn().joined().await.unwrap_err();
        failure.assert_names("Encryption", &["10.77.0.1:29500", "TENSOR_RPC_ENCRYPTION"]);
    });
}

#[test]
fn shared_memory_that_only_looks_present_gives_way_to_tcp() {
    scenario(async {
        let [a, b] = two_hosts(["", ""]);
        let _store = a.store("10.77.0.1:29500", Encryption::Auto);
        let workers = [(&a, "first"), (&a, "near"), (&b, "far")];
        let workers = start(workers.map(|(host, name)| (host.worker(name), STORE))).await;
        let link = converse(&workers[0], "near").await;
        assert!(link.contains("transport: SharedMemory"), "{link}");
        let link = converse(&workers[0], "far").await;
        assert_encrypted_tcp(&link);
        assert!(link.contains("not running on this host"), "{link}");
        finish(&workers).await;
    });
}

#[test]
fn a_worker_listens_on_the_address_that_reached_the_store_and_no_other() {
    scenario(async {
        let [a, b] = ["", ""].map(Host::new);
        a.connect(&["10.77.0.1/24"], &b, &["10.88.0.2/24", "10.77.0.2/24"]);
        let _store = a.store("10.77.0.1:29500", Encryption::Auto);
        let workers = start([(a.worker("first"), STORE), (b.worker("second"), STORE)]).await;
        let listeners = workers[1].usage().listeners();
        let ips: Vec<_> = listeners.iter().map(|it| it.ip().to_string()).collect();
        assert_eq!(ips, ["10.77.0.2"]);
        assert_encrypted_tcp(&converse(&workers[0], "second").await);
    });
}

#[test]
fn a_worker_beside_a_store_whose_name_is_loopback_there_is_dialled_as_the_store_was() {
    scenario(async {
        let [a, b] = two_hosts(["127.0.1.1 head", "10.77.0.1 head.example"]);
        let _store = a.store("0.0.0.0:29500", Encryption::Auto);
        let workers = start([
            (a.worker("dialled"), "grpc://head:29500"),
            (a.worker("dialling"), "grpc://head:29500"),
            (b.worker("far"), "grpc://head.example:29500"),
        ])
        .await;
        assert_encrypted_tcp(&converse(&workers[2], "dialled").await);
        assert_encrypted_tcp(&converse(&workers[1], "far").await);
        finish(&workers).await;
    });
}

#[test]
fn env_forms_a_group_when_master_addr_is_loopback_on_its_own_host() {
    scenario(async {
        let [a, b] = two_hosts(["127.0.1.1 head", "10.77.0.1 head"]);
        let workers = [(&a, 0), (&a, 1), (&b, 2)].map(|(host, rank)| {
            let worker = host.worker(&format!("worker{rank}")).set("RANK", rank);
            (
                worker.set("MASTER_ADDR", "head").set("MASTER_PORT", 29500),
                "env://",
            )
        });
        let workers = start(workers).await;
        for name in ["worker0", "worker1"] {
            assert_encrypted_tcp(&converse(&workers[2], name).await);
        }
        finish(&workers).await;
    });
}

#[test]
fn a_worker_behind_one_forwarded_port_calls_and_serves_over_one_encrypted_connection() {
    scenario(async {
        // With the second, as with an SSH tunnel, both workers see only loopback addresses.
        for tunnel in [false, true] {
            let [a, b] = two_hosts(["10.77.0.2 gateway", ""]);
            let _store = a.store("10.77.0.1:29500", Encryption::Auto);
            let (advertised, connections) = match tunnel {
                false => (
                    "gateway:17000",
                    b.forward("10.77.0.2:17000", &b, "127.0.0.1:7000"),
                ),
                true => (
                    "localhost:17000",
                    a.forward("127.0.0.1:17000", &b, "127.0.0.1:7000"),
                ),
            };
            let hidden = b.worker("hidden").set("TENSOR_RPC_BIND", "127.0.0.1:7000");
            let hidden = hidden.set("TENSOR_RPC_ADVERTISE", advertised);
            let workers = start([(a.worker("open"), STORE), (hidden, STORE)]).await;
            workers[0].call("hidden", "call_back", "256").await.unwrap();
            assert_eq!(connections.load(SeqCst), 1);
            assert_eq!(workers[0].usage().accepted(), 0);
            assert_encrypted_tcp(&converse(&workers[0], "hidden").await);
            finish(&workers).await;
        }
    });
}

#[test]
fn a_worker_with_only_ipv6_joins_calls_and_serves() {
    scenario(async {
        let [a, b] = ["", "fd77::1 head"].map(Host::new);
        a.connect(&["10.77.0.1/24", "fd77::1/64"], &b, &["fd77::2/64"]);
        let _store = a.store("[::]:29500", Encryption::Auto);
        let workers = start([
            (a.worker("four"), STORE),
            (a.worker("six"), "grpc://[fd77::1]:29500"),
            (b.worker("only-six"), "grpc://head:29500"),
        ])
        .await;
        assert_encrypted_tcp(&converse(&workers[2], "six").await);
        // It could not dial this one, which has published an IPv4 address.
        assert_encrypted_tcp(&converse(&workers[0], "only-six").await);
        assert_encrypted_tcp(&converse(&workers[2], "four").await);
        finish(&workers).await;
    });
}

#[test]
fn a_silent_address_gives_way_to_the_names_next() {
    scenario(async {
        // The dialler tries the name's addresses in this order, and nobody has the first.
        let [a, b] = two_hosts(["10.77.0.3 far\n10.77.0.2 far", ""]);
        a.run("ip neighbour add 10.77.0.3 lladdr 02:00:00:00:00:09 dev eth0");
        let _store = a.store("10.77.0.1:29500", Encryption::Auto);
        let far = b.worker("far").set("TENSOR_RPC_ADVERTISE", "far");
        let workers = start([(a.worker("first"), STORE), (far, STORE)]).await;
        let began = Instant::now();
        assert_encrypted_tcp(&converse(&workers[0], "far").await);
        let tried_both = began.elapsed() >= Duration::from_secs(2);
        assert!(tried_both, "the resolver changed the order");
    });
}
