//! `etcd://` on real etcd servers.

use std::{
    net::SocketAddr,
    process::{Command, Stdio},
};

use rpc_core::Agent;
use rpc_store::{MAX_CONTACT_BYTES, Store, StoreClient, StoreError};
use rpc_testkit::{reserve_port, until};
use tempfile::TempDir;

use crate::{
    behaviour::{Subject, suite},
    fixture::{LONG, SHORT, assert_mentions, form, group, join, secret},
    programs::Running,
};

struct Member {
    address: SocketAddr,
    _process: Running,
    _data: TempDir,
}

fn start_cluster(size: usize) -> Vec<Member> {
    let peer = |n| (format!("m{n}"), format!("http://{}", reserve_port()));
    let peers: Vec<_> = (0..size).map(peer).collect();
    let all = peers.iter().map(|(name, url)| format!("{name}={url}"));
    let all = all.collect::<Vec<_>>().join(",");
    let start = |(name, peer): &(String, String)| {
        // In memory, since etcd waits for the disk at each write.
        let (address, data) = (reserve_port(), tempfile::tempdir_in("/dev/shm").unwrap());
        let mut etcd = Command::new("etcd");
        etcd.arg("--data-dir").arg(data.path().join("data"));
        etcd.args([
            format!("--name={name}"),
            format!("--initial-cluster={all}"),
            format!("--listen-peer-urls={peer}"),
            format!("--initial-advertise-peer-urls={peer}"),
            format!("--listen-client-urls=http://{address}"),
            format!("--advertise-client-urls=http://{address}"),
        ]);
        if size == 1 {
            etcd.args(["--heartbeat-interval=10", "--election-timeout=100"]);
        }
        Member {
            address,
            _process: Running::start(etcd.stderr(Stdio::null()), "etcd-server"),
            _data: data,
        }
    };
    peers.iter().map(start).collect()
}

fn pair(address: SocketAddr) -> (String, u16) {
    (address.ip().to_string(), address.port())
}

async fn connect(members: &[Member], prefix: &str) -> StoreClient {
    let members: Vec<_> = members.iter().map(|member| pair(member.address)).collect();
    StoreClient::etcd(&members, prefix, LONG).await.unwrap()
}

async fn on_one_member() -> Subject {
    let cluster = start_cluster(1);
    Subject::client(connect(&cluster, "job").await, 1 << 20, cluster)
}

suite!(on_one_member);

#[tokio::test]
async fn clients_of_one_prefix_add_atomically_and_see_no_other_prefix() {
    let cluster = start_cluster(1);
    let add = async |_| {
        let client = connect(&cluster, "a").await;
        [client.add("n", 1).await, client.add("n", 1).await].map(Result::unwrap)
    };
    let mut sums = futures::future::join_all((0..16).map(add)).await.concat();
    sums.sort_unstable();
    assert_eq!(sums, Vec::from_iter(1..=32));
    assert_eq!(connect(&cluster, "ab").await.num_keys().await.unwrap(), 0);
}

#[tokio::test]
async fn a_write_up_to_the_limits_of_etcd_passes_and_one_past_them_is_refused() {
    let cluster = start_cluster(1);
    let store = connect(&cluster, "job").await;
    let keys: Vec<_> = (0..129).map(|n| n.to_string()).collect();
    let set = async |count, size| {
        let value = vec![1; size];
        let entries = keys[..count].iter().map(|key| (&**key, &*value));
        store.multi_set(&entries.collect::<Vec<_>>()).await
    };
    set(128, 1).await.unwrap();
    set(2, 639 << 10).await.unwrap();
    for refused in [set(129, 1).await, set(2, 640 << 10).await] {
        let is_too_large = matches!(refused, Err(StoreError::TooLarge { .. }));
        assert!(is_too_large, "{refused:?}");
    }
}

#[tokio::test]
async fn a_group_whose_records_outgrow_a_value_does_not_form() {
    let cluster = start_cluster(1);
    let (store, mut claims) = (connect(&cluster, "job").await, group(5));
    for claim in &mut claims {
        claim.contact = vec![0; MAX_CONTACT_BYTES];
    }
    let joins = claims.into_iter().map(|it| Box::pin(join(&store, it)));
    let (first, ..) = futures::future::select_all(joins).await;
    assert_mentions(&first.unwrap_err(), &["over the store's limit"]);
}

#[tokio::test]
async fn a_read_of_many_keys_outlasts_compactions() {
    let cluster = start_cluster(1);
    let store = connect(&cluster, "job").await;
    let keys: Vec<_> = (0..1000).map(|n| n.to_string()).collect();
    let keys: Vec<_> = keys.iter().map(String::as_str).collect();
    let compacting = async {
        let admin = etcd_client::Client::connect([cluster[0].address.to_string()], None);
        let mut admin = admin.await.unwrap();
        for _ in 0..100 {
            let written = admin.put("other", "", None).await.unwrap();
            let revision = written.header().unwrap().revision();
            admin.compact(revision, None).await.unwrap();
        }
    };
    let (found, ()) = tokio::join!(store.check(&keys), compacting);
    assert!(!found.unwrap());
}

#[tokio::test]
async fn agents_join_by_a_url_whose_first_member_is_down() {
    let cluster = start_cluster(1);
    let url = format!("etcd://{},{}/job", reserve_port(), cluster[0].address);
    let join = |name| {
        let builder = Agent::builder(name).world_size(2).secret(secret());
        builder.store_url(url.parse().unwrap()).join()
    };
    let (a, b) = tokio::try_join!(join("a"), join("b")).unwrap();
    assert_eq!(a.workers().len(), 2);
    tokio::try_join!(a.shutdown(), b.shutdown()).unwrap();
}

#[tokio::test]
async fn the_store_and_a_wait_on_it_outlive_the_member_that_they_began_on() {
    let mut cluster = start_cluster(3);
    let first = connect(&cluster[..1], "job").await;
    first.set("early", b"kept").await.unwrap();
    // Nothing answers at the second address yet, so the client begins on the first member.
    let relay = reserve_port();
    let members = [pair(cluster[0].address), pair(relay)];
    let client = StoreClient::etcd(&members, "job", LONG).await.unwrap();
    let waiter = client.clone();
    let waiting = tokio::spawn(async move { waiter.get("late").await });
    until("the wait", || client.num_waiters() == 1).await;

    cluster.remove(0);
    tokio::spawn(forward(relay, cluster[0].address));
    // A write during the election may time out with its effect unknown, so it is repeated.
    let other = connect(&cluster, "job").await;
    let writing = async { while other.set("late", b"seen").await.is_err() {} };
    rpc_testkit::within(LONG, "a new leader", writing).await;
    assert_eq!(waiting.await.unwrap().unwrap(), b"seen");
    assert_eq!(client.get("early").await.unwrap(), b"kept");
    form(&client, &group(3)).await;
}

async fn forward(from: SocketAddr, to: SocketAddr) {
    let listener = tokio::net::TcpListener::bind(from).await.unwrap();
    while let Ok((mut near, _)) = listener.accept().await {
        let mut far = tokio::net::TcpStream::connect(to).await.unwrap();
        tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
    }
}

#[tokio::test]
async fn a_cluster_that_is_not_there_is_named() {
    let absent = reserve_port();
    let error = StoreClient::etcd(&[pair(absent)], "job", SHORT * 10).await;
    let error = error.unwrap_err();
    assert!(matches!(error, StoreError::Unreachable { .. }));
    assert_mentions(&error, &[&absent.to_string(), "refused"]);
}
