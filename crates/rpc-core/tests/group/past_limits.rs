//! The table of limits in docs/reliability.md: input just past one is refused with an error that names it,
//! under a cap on memory and on processor time.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use rpc_core::binding::{self, Raw};
use rpc_core::store::{GrpcStore, MemoryStore, Protocol, Secret, Store, StoreClient, StoreServer};
use rpc_core::{
    Agent, Call, CallContext, CallErrorKind, DType, Device, DeviceMap, Tensor, Transport, function,
};
use rpc_testkit::{
    GIB, Group, KIB, MIB, Worker, between_processes, fails, pair, pattern, reserve_port, scenario,
    scenario_within, within,
};
use rustix::process::Resource;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::functions::{add, assert_answers, echo, echo_all};
use crate::limited::cap;

between_processes!(a_call_past_a_limit_is_refused);

const ENTRIES: usize = 1 << 22;

fn cap_memory_and_time() {
    cap(Resource::Data, 512 * MIB);
    cap(Resource::Cpu, 20);
}

#[track_caller]
fn assert_names<T>(outcome: Result<T, impl Display>, what: &str, limit: usize) {
    let error = outcome.err().expect("it was accepted").to_string();
    let mut numbers = error.split(|letter: char| !letter.is_ascii_digit());
    let has_limit = numbers.any(|number| number.parse() == Ok(limit));
    assert!(has_limit && error.contains(what), "{error}");
}

async fn a_call_past_a_limit_is_refused(transport: Transport) {
    cap_memory_and_time();
    let server = Worker::named("server").set("TENSOR_RPC_MAX_MESSAGE_SIZE", "1MiB");
    let group = Group::on(transport).worker(server).linked().await;
    let large = echo(pattern::tensor(MIB + 1, 0));
    assert_names(group.call("server", large).await, "max_message_size", MIB);

    let named = |len| group.call("server", Call::<()>::by_name(&"f".repeat(len), ()));
    fails!(named(KIB).await, CallErrorKind::UnknownFunction);
    assert_names(named(KIB + 1).await, "name", KIB);

    let noted = |len| group.call("server", add(1, 2).metadata("key", "x".repeat(len)));
    noted(16 * KIB - 64).await.unwrap();
    assert_names(noted(16 * KIB).await, "metadata", 16 * KIB);

    let send = |raw| {
        group.call(
            "server",
            binding::call("depth_of", raw, 0).returning::<usize>(),
        )
    };
    let nested = |depth| {
        let mut raw = Raw::default();
        *raw.payload_mut() = [vec![0x91; depth], vec![0x90]].concat();
        raw
    };
    assert_eq!(send(nested(128)).await.unwrap(), 128);
    for depth in [129, MIB / 2] {
        assert_names(send(nested(depth)).await, "nests", 128);
    }
    assert_answers(&group, "server").await;
}

#[test]
fn a_message_may_have_many_tensors_and_references_and_no_more_than_the_limit() {
    scenario(async {
        cap_memory_and_time();
        let (group, x) = (pair(Transport::SharedMemory).await, Tensor::scalar(1u8));
        let many = Vec::from_iter((0..20_000u32).map(Tensor::scalar));
        assert!(group.call("server", echo_all(many.clone())).await.unwrap() == many);

        let send = |raw| group.call("server", binding::call("echo_all", raw, 0));
        let mut raw = Raw::default();
        raw.tensors().resize(ENTRIES + 1, x);
        assert_names(send(raw).await, "tensors", ENTRIES);

        let (mut raw, reference) = (Raw::default(), group.rref(1));
        while raw.push_reference(&reference) < ENTRIES {}
        assert_names(send(raw).await, "references", ENTRIES);
        assert_answers(&group, "server").await;
    });
}

/// Nests calls until one is refused, and gives the depth reached and the error.
#[function]
async fn descend(cx: CallContext, depth: usize) -> (usize, String) {
    let nested = cx.call(cx.info(), descend(depth + 1).no_timeout()).await;
    nested.unwrap_or_else(|error| (depth, error.to_string()))
}

#[test]
#[ignore = "65,535 calls in a row take minutes on a busy machine"]
fn calls_nest_up_to_the_limit_and_the_next_is_refused() {
    scenario_within(Duration::from_mins(20), async {
        // The stacks of threads count too, and a busy machine makes it start many.
        cap(Resource::Data, 2 * GIB);
        cap(Resource::Cpu, 60);
        let group = Group::builder().start().await;
        let (depth, error) = group.call("driver", descend(0).no_timeout()).await.unwrap();
        assert_eq!(depth, 65_535, "{error}");
        assert_names(Err::<(), _>(error), "nested", 65_535);
    });
}

#[test]
fn a_shape_a_map_or_a_group_past_its_limit_is_refused() {
    scenario(async {
        cap_memory_and_time();
        Tensor::zeros(DType::U8, &[1; 64]).unwrap();
        assert_names(Tensor::zeros(DType::U8, &[1; 65]), "dimensions", 64);

        let pair = |index| (Device::new("cuda", index), Device::new("cuda", index));
        DeviceMap::new((0..256).map(pair)).unwrap();
        assert_names(DeviceMap::new((0..257).map(pair)), "pairs", 256);

        let join = |name: usize, group: usize, size| {
            let builder = Agent::builder(&"w".repeat(name)).group("g".repeat(group));
            builder
                .world_size(size)
                .store(Arc::new(MemoryStore::new()))
                .join()
        };
        join(127, 255, 1).await.unwrap();
        assert_names(join(128, 1, 1).await, "name", 127);
        assert_names(join(1, 256, 1).await, "TENSOR_RPC_GROUP", 255);
        assert_names(join(1, 1, 65_537).await, "WORLD_SIZE", 65_536);
    });
}

async fn assert_store_limits(store: &dyn Store, value: usize, keys: usize, request: usize) {
    let (long, large) = ("k".repeat(4 * KIB + 1), vec![0; value + 1]);
    store.set(&long[1..], b"").await.unwrap();
    assert_names(store.set(&long, b"").await, "key's length", 4 * KIB);
    assert_names(store.set("k", &large).await, "value's length", value);
    assert_names(
        store.check(&vec!["k"; keys + 1]).await,
        "number of keys",
        keys,
    );
    let entries = vec![("k", &large[1..]); request / value];
    assert_names(store.multi_set(&entries).await, "operation's size", request);
    assert_eq!(store.num_keys().await.unwrap(), 1);
}

#[test]
fn an_operation_past_a_stores_limit_is_refused() {
    scenario(async {
        cap_memory_and_time();
        let (host, secret, patience) = (
            "127.0.0.1",
            Secret::load().unwrap(),
            Duration::from_secs(60),
        );
        assert_store_limits(&MemoryStore::new(), 64 * MIB, MIB, 256 * MIB).await;

        let server = StoreServer::host(host, 0, Protocol::Grpc((&secret).into()))
            .await
            .unwrap();
        let client = GrpcStore::connect(host, server.local_addr().port(), &secret, patience).await;
        assert_store_limits(&client.unwrap(), 64 * MIB, MIB, 256 * MIB).await;

        let server = StoreServer::host(host, 0, Protocol::Tcp).await.unwrap();
        let client = StoreClient::tcp(host, server.local_addr().port(), patience).await;
        assert_store_limits(&client.unwrap(), 8 * MIB, 128 * KIB, 64 * MIB).await;
    });
}

#[test]
fn silent_connections_past_the_limit_push_out_the_oldest_and_keep_no_member_out() {
    scenario(async {
        cap_memory_and_time();
        let master = reserve_port();
        let server = StoreServer::bind(reserve_port(), &Secret::load().unwrap())
            .await
            .unwrap();
        let worker = |name, rank| {
            let worker = Worker::named(name).ranked(rank, 2, master);
            worker.set("TENSOR_RPC_TRANSPORTS", "tcp,grpc").spawn()
        };
        let (host, guest) = (worker("host", 0), worker("guest", 1));
        let agents_port = host.joined().await.unwrap().unwrap();
        guest.joined().await.unwrap();
        let mut silent = Vec::new();
        for port in [agents_port, master, server.local_addr()] {
            for _ in 0..=128 {
                silent.push(TcpStream::connect(port).await.unwrap());
            }
        }
        let closed = async |stream: &mut TcpStream| stream.read_to_end(&mut Vec::new()).await;
        let oldest = join_all(silent.iter_mut().step_by(129).map(closed));
        // Short of the time after which any silent one is dropped.
        within(Duration::from_secs(8), "the oldest to be dropped", oldest).await;
        for newer in silent.iter().skip(8).step_by(129) {
            // Its greeting, if it has had one, and then no end.
            while newer.try_read(&mut [0; 256]).is_ok_and(|len| len > 0) {}
            let read = newer.try_read(&mut [0]).map_err(|error| error.kind());
            assert_eq!(read, Err(std::io::ErrorKind::WouldBlock));
        }
        guest.call("host", "note", "ran").await.unwrap();
    });
}
