//! Store URLs, and groups that meet through them.

use std::{env, net::Ipv4Addr, process::Stdio};

use rpc_store::{
    Protocol, Rendezvous, RosterError, Secret, StoreError, StoreServer, StoreUrl, means_loopback,
};

use crate::fixture::{
    LONG, SHORT, assert_mentions, claim, form, group, join, promptly, rerun, reserve_port, secret,
    serve,
};

fn through_env(port: u16, rank: u32) -> Rendezvous {
    Rendezvous {
        url: StoreUrl::Env,
        master_addr: Some(" 127.0.0.1\n".into()),
        master_port: Some(port),
        rank: Some(rank),
        launcher_hosts: false,
        timeout: LONG,
    }
}

#[test]
fn urls_parse_as_people_type_them() {
    for (typed, clean) in [
        (" ENV://\n", "env://"),
        ("Grpc://Node-1.local:29500/", "grpc://node-1.local:29500"),
        ("grpc://[::1]:1", "grpc://[::1]:1"),
        ("TCP://Node:1\n", "tcp://node:1"),
        (" File:///Shared/My Job ", "file:///Shared/My Job"),
        ("etcd://A:1, b:2/", "etcd://a:1,b:2/tensor-rpc"),
        ("ETCD://a:1/Jobs/7", "etcd://a:1/Jobs/7"),
    ] {
        assert_eq!(typed.parse::<StoreUrl>().unwrap().to_string(), clean);
    }
    for (bad, cause) in [
        ("node:1", "no scheme"),
        ("ftp://node:1", "not supported"),
        ("env://node", "nothing may follow"),
        ("grpc://node", "no port"),
        ("grpc://node:0", "1 to 65535"),
        ("grpc://node:65536", "1 to 65535"),
        ("grpc://:1", "the host"),
        ("grpc://::1:1", "the host"),
        ("tcp://[::1]", "no port"),
        ("tcp://node:1?rank=0", "RANK"),
        ("file://job", "absolute"),
        ("file:///tmp/", "not a folder"),
        ("etcd://a:1,b", "no port"),
    ] {
        assert_mentions(&bad.parse::<StoreUrl>().unwrap_err(), &[bad, cause]);
    }
}

#[tokio::test]
async fn a_missing_variable_is_named() {
    let (_held, port) = reserve_port();
    let mut lacking = [0; 3].map(|rank| through_env(port, rank));
    lacking[0].master_addr = Some(" ".into());
    lacking[1].master_port = None;
    lacking[2].rank = None;
    for (rendezvous, name) in lacking.iter().zip(["MASTER_ADDR", "MASTER_PORT", "RANK"]) {
        let error = rendezvous.open(&secret()).await.err().unwrap();
        assert!(matches!(error, StoreError::MissingVariable { variable, .. } if variable == name));
    }
}

#[tokio::test]
async fn a_master_addr_with_more_than_a_host_is_refused_with_the_fix() {
    let (_held, port) = reserve_port();
    for text in ["127.0.0.1:29500", "[::1]:29500", "tcp://localhost", "a b"] {
        let mut rendezvous = through_env(port, 1);
        rendezvous.master_addr = Some(text.into());
        let error = promptly(rendezvous.open(&secret())).await.err().unwrap();
        assert_mentions(&error, &["MASTER_ADDR", text, "MASTER_PORT"]);
    }
}

#[tokio::test]
async fn only_a_host_named_as_loopback_keeps_the_store_on_loopback() {
    for host in [
        "localhost",
        "LocalHost.",
        "localhost.localdomain",
        "127.1",
        "::1",
    ] {
        assert!(means_loopback(host), "{host}");
    }
    for host in ["node1", "localhostile", "127.example", "0.0.0.0"] {
        assert!(!means_loopback(host), "{host}");
    }
    for host in ["localhost", "127.0.1.1"] {
        let server = StoreServer::host(host, 0, Protocol::Tcp).await.unwrap();
        assert!(server.local_addr().ip().is_loopback());
    }
}

#[tokio::test]
async fn a_secret_that_is_not_the_jobs_is_refused_at_once() {
    let ((_held, port), other) = (reserve_port(), Secret::new("another").unwrap());
    let assert_refused = async |stranger: Rendezvous| {
        let error = promptly(stranger.open(&other)).await.err().unwrap();
        assert!(matches!(error, StoreError::WrongSecret { .. }));
        assert_mentions(&error, &[&format!("127.0.0.1:{port}"), "TENSOR_RPC_SECRET"]);
    };
    let host = through_env(port, 0).open(&secret()).await.unwrap();
    assert_refused(through_env(port, 1)).await;
    drop(host);

    let launcher = StoreServer::host("127.0.0.1", port, Protocol::Tcp).await;
    let _launcher = launcher.unwrap();
    let launched = |rank| Rendezvous {
        launcher_hosts: true,
        ..through_env(port, rank)
    };
    launched(1).open(&secret()).await.unwrap();
    assert_refused(launched(0)).await;
}

#[tokio::test]
async fn rank_0_leaves_the_port_to_a_launcher_that_is_late() {
    let (_held, port) = reserve_port();
    let mut launched = through_env(port, 0);
    (launched.launcher_hosts, launched.timeout) = (true, SHORT);
    let error = launched.open(&secret()).await.err().unwrap();
    assert!(matches!(error, StoreError::Unreachable { .. }));
}

#[tokio::test]
async fn rank_0_names_a_port_that_another_program_holds() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    let mut host = through_env(address.port(), 0);
    host.timeout = SHORT;
    let error = promptly(host.open(&secret())).await.err().unwrap();
    assert_mentions(&error, &[&address.to_string(), "in use", "MASTER_PORT"]);
}

#[cfg(not(feature = "etcd"))]
#[tokio::test]
async fn an_etcd_url_names_the_missing_feature() {
    let (_held, port) = reserve_port();
    let mut rendezvous = through_env(port, 0);
    rendezvous.url = format!("etcd://127.0.0.1:{port}").parse().unwrap();
    let error = rendezvous.open(&secret()).await.err().unwrap();
    assert_mentions(&error, &["feature \"etcd\""]);
}

#[tokio::test]
async fn a_worker_waits_for_rank_0_which_binds_only_the_given_address() {
    let ((_held, port), secret) = (reserve_port(), secret());
    let (guest, host) = (through_env(port, 1), through_env(port, 0));
    let (guest, host) = tokio::try_join!(guest.open(&secret), host.open(&secret)).unwrap();
    let bound = host.server.as_ref().unwrap().local_addr();
    assert_eq!(bound, (Ipv4Addr::LOCALHOST, port).into());
    assert_eq!([host.local_ip, guest.local_ip], [Ipv4Addr::LOCALHOST; 2]);
    assert!(guest.server.is_none());
    guest.store.set("k", b"v").await.unwrap();
    assert_eq!(host.store.get("k").await.unwrap(), b"v");
}

#[tokio::test]
async fn a_grpc_url_is_never_hosted_even_by_rank_0() {
    let server = serve().await;
    let mut rendezvous = through_env(server.local_addr().port(), 0);
    rendezvous.url = server.url();
    let open = rendezvous.open(&secret()).await.unwrap();
    assert!(open.server.is_none());
}

#[tokio::test]
async fn an_embedded_store_refuses_a_surplus_worker_at_once() {
    let (_held, port) = reserve_port();
    let host = through_env(port, 0).open(&secret()).await.unwrap();
    form(&*host.store, &group(2)).await;
    let guest = through_env(port, 1).open(&secret()).await.unwrap();
    let late = async |name, id| promptly(join(&*guest.store, claim(name, id, 2))).await;
    let namesake = late("w1", None).await;
    assert!(matches!(namesake, Err(RosterError::NameClash { .. })));
    let error = late("extra", Some(1)).await.unwrap_err();
    assert_mentions(&error, &["same id", "\"w1\"", "\"extra\""]);
    let error = late("extra", None).await.unwrap_err();
    assert_mentions(&error, &["no room for \"extra\"", "\"w0\"", "\"w1\""]);
}

#[tokio::test]
async fn rank_0_stays_until_a_late_worker_has_heard_of_a_clash() {
    let ((_held, port), secret) = (reserve_port(), secret());
    let worker = async |name, rank| {
        let open = through_env(port, rank).open(&secret).await.unwrap();
        join(&*open.store, claim(name, Some(rank), 3)).await
    };
    let guests = async { (worker("twin", 1).await, worker("late", 2).await) };
    let all = async { tokio::join!(worker("twin", 0), guests) };
    let (host, (twin, late)) = promptly(all).await;
    for joined in [host, twin, late] {
        assert!(matches!(joined, Err(RosterError::NameClash { .. })));
    }
}

#[tokio::test]
async fn sixty_four_processes_that_start_at_once_all_join() {
    if let Ok(place) = env::var("TEST_RANK_AND_URL") {
        let (rank, url) = place.split_once(' ').unwrap();
        let rank = rank.parse().unwrap();
        let mut rendezvous = through_env(0, rank);
        rendezvous.url = url.parse().unwrap();
        let open = rendezvous.open(&secret()).await.unwrap();
        let joined = join(&*open.store, claim(&format!("w{rank}"), Some(rank), 64)).await;
        let roster = joined.unwrap();
        assert_eq!(roster.own_id, rank);
        eprint!("{:?} {:?}", roster.run, roster.members[63].incarnation);
        if let Some(server) = open.server {
            server.close().await;
        }
        return;
    }
    let ((_held, port), folder) = (reserve_port(), tempfile::tempdir().unwrap());
    start_sixty_four(&format!("tcp://127.0.0.1:{port}"));
    start_sixty_four(&format!("file://{}/store", folder.path().display()));
}

fn start_sixty_four(url: &str) {
    let start = |rank| {
        let mut worker = rerun("rendezvous::sixty_four_processes_that_start_at_once_all_join");
        worker.env("TEST_RANK_AND_URL", format!("{rank} {url}"));
        worker.stdout(Stdio::null()).stderr(Stdio::piped()).spawn()
    };
    let workers: Vec<_> = (0..64).rev().map(|rank| start(rank).unwrap()).collect();
    let outputs = workers.into_iter().map(|w| w.wait_with_output().unwrap());
    let outputs: Vec<_> = outputs.collect();
    for output in &outputs {
        assert!(
            output.status.success() && !output.stderr.is_empty(),
            "{output:?}"
        );
        assert_eq!(output.stderr, outputs[0].stderr);
    }
}
