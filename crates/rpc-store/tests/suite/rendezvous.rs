//! Store URLs, and groups that meet through `env://`.

use std::{env, net::Ipv4Addr, process::Stdio};

use rpc_store::{Rendezvous, RosterError, StoreError, StoreUrl};

use crate::fixture::{
    LONG, assert_mentions, claim, form, group, join, promptly, rerun, reserve_port, secret, serve,
};

fn through_env(port: u16, rank: u32) -> Rendezvous {
    Rendezvous {
        url: StoreUrl::Env,
        master_addr: Some(" 127.0.0.1\n".into()),
        master_port: Some(port),
        rank: Some(rank),
        timeout: LONG,
    }
}

#[test]
fn urls_parse_as_people_type_them() {
    for (typed, clean) in [
        (" ENV://\n", "env://"),
        ("Grpc://Node-1.local:29500/", "grpc://node-1.local:29500"),
        ("grpc://[::1]:1", "grpc://[::1]:1"),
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
    if let Ok(place) = env::var("TEST_PORT_AND_RANK") {
        let (port, rank) = place.split_once(' ').unwrap();
        let (port, rank) = (port.parse().unwrap(), rank.parse().unwrap());
        let open = through_env(port, rank).open(&secret()).await.unwrap();
        let joined = join(&*open.store, claim(&format!("w{rank}"), Some(rank), 64)).await;
        let roster = joined.unwrap();
        assert_eq!(roster.own_id, rank);
        eprint!("{:?} {:?}", roster.run, roster.members[63].incarnation);
        if let Some(server) = open.server {
            server.close().await;
        }
        return;
    }
    let (_held, port) = reserve_port();
    let start = |rank| {
        let mut worker = rerun("rendezvous::sixty_four_processes_that_start_at_once_all_join");
        worker.env("TEST_PORT_AND_RANK", format!("{port} {rank}"));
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
