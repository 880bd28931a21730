//! One behaviour suite for every link. `pair` checks that the link asked for is the one in use.
//!
//! The other modules run on every link too where they use `on_every_link!`.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use futures::future::join_all;
use rpc_core::store::MemoryStore;
use rpc_core::{Agent, CallContext, DType, Tensor, Transport, function};
use rpc_testkit::{
    Direction, Group, KIB, MIB, Usage, Worker, as_between_hosts, event, on_every_link, pair,
    pattern, scenario, until,
};
use serde::{Deserialize, Serialize};

use crate::functions::{
    add, assert_answers, echo, echo_all, exchange, note, proxied_pair, successor,
};

on_every_link!(
    every_dtype_and_shape_arrives,
    sizes_around_every_power_of_two_arrive_intact_and_aligned,
    thousands_of_tensors_travel_in_one_message,
    large_payloads_need_not_be_tensors,
    tensors_travel_at_any_depth_of_any_serde_type,
    both_sides_call_each_other_at_once,
    concurrent_calls_each_get_their_own_reply,
    simultaneous_first_calls_leave_one_connection,
);
as_between_hosts!(
    every_dtype_and_shape_arrives,
    sizes_around_every_power_of_two_arrive_intact_and_aligned,
    thousands_of_tensors_travel_in_one_message,
    large_payloads_need_not_be_tensors,
    tensors_travel_at_any_depth_of_any_serde_type,
    both_sides_call_each_other_at_once,
    concurrent_calls_each_get_their_own_reply,
    simultaneous_first_calls_leave_one_connection
);

#[function]
fn summarize(x: Tensor) -> Result<(String, Vec<usize>, Tensor)> {
    let bytes = Tensor::from_slice(x.as_bytes()?, &[x.numel() * x.dtype().size()])?;
    Ok((format!("{:?}", x.dtype()), x.shape().to_vec(), bytes))
}

async fn every_dtype_and_shape_arrives(transport: Transport) {
    let group = pair(transport).await;
    let shapes: [&[usize]; 6] = [&[], &[0], &[3, 0, 2], &[2, 3], &[1; 12], &[129, 131]];
    for dtype in DType::ALL.iter().copied() {
        for shape in shapes {
            let mut bytes = pattern::bytes(shape.iter().product::<usize>() * dtype.size(), 0);
            if dtype == DType::Bool {
                bytes.iter_mut().for_each(|byte| *byte &= 1);
            }
            let x = Tensor::from_bytes(&bytes, dtype, shape).unwrap();
            let seen = group.call("server", summarize(x.clone())).await.unwrap();
            assert_eq!((seen.0, &seen.1[..]), (format!("{dtype:?}"), shape));
            assert!(seen.2.as_bytes().unwrap() == bytes, "{dtype:?} {shape:?}");
            let back = group.call("server", echo(x.clone())).await.unwrap();
            assert!(back == x, "{dtype:?} {shape:?}");
        }
    }
}

async fn sizes_around_every_power_of_two_arrive_intact_and_aligned(transport: Transport) {
    let group = pair(transport).await;
    for power in 0..=25 {
        for len in [(1 << power) - 1, 1 << power, (1 << power) + 1] {
            let reply = exchange(&group, "server", len, power).await;
            // Within one process a large storage is handed over with the alignment it has.
            if len >= KIB && transport != Transport::Local {
                let address = reply.as_bytes().unwrap().as_ptr().addr();
                assert_eq!(address % 64, 0, "{len} bytes");
            }
        }
    }
    group.finish().await;
}

async fn thousands_of_tensors_travel_in_one_message(transport: Transport) {
    let group = pair(transport).await;
    let lens = [0, 1, 100, 3 * KIB, 17 * KIB];
    let xs: Vec<_> = (0..6000).map(|i| pattern::tensor(lens[i % 5], i)).collect();
    assert!(group.call("server", echo_all(xs.clone())).await.unwrap() == xs);
}

#[function]
fn swap_plain(text: String, numbers: Vec<u64>) -> (Vec<u64>, String) {
    (numbers, text)
}

async fn large_payloads_need_not_be_tensors(transport: Transport) {
    let group = pair(transport).await;
    let numbers: Vec<u64> = (0..50_000).map(|n| n * n * n).collect();
    for repeats in [0, 5 * KIB, 100 * KIB, 3 * MIB] {
        let text = "größe 1234 ".repeat(repeats);
        let call = swap_plain(text.clone(), numbers.clone());
        assert!(group.call("server", call).await.unwrap() == (numbers.clone(), text));
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
enum Node {
    Empty,
    Leaf(Tensor),
    Pair(Box<Node>, Option<Tensor>),
    Named { children: BTreeMap<String, Node> },
    Numbered(BTreeMap<i64, (char, f64, Tensor)>),
    Tagged(Tagged),
    Untagged(Vec<Untagged>),
    Flattened(Flattened),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Tagged {
    Weights { value: Tensor },
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Untagged {
    Number(u64),
    Tensor(Tensor),
    Text(String),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Flattened {
    step: u32,
    #[serde(flatten)]
    rest: BTreeMap<String, Tensor>,
}

#[function]
async fn echo_node(node: Node) -> Node {
    node
}

async fn tensors_travel_at_any_depth_of_any_serde_type(transport: Transport) {
    let group = pair(transport).await;
    let (small, large) = (|i| pattern::tensor(9, i), |i| pattern::tensor(MIB, i));
    let untagged = vec![
        Untagged::Number(0),
        Untagged::Tensor(large(1)),
        Untagged::Text("x".into()),
        Untagged::Tensor(small(2)),
    ];
    let rest = [("bias".to_owned(), small(3))].into();
    let cases = [
        ("empty", Node::Pair(Box::new(Node::Empty), None)),
        (
            "pair",
            Node::Pair(Box::new(Node::Leaf(large(4))), Some(small(5))),
        ),
        (
            "numbered",
            Node::Numbered([(-1, ('é', 0.5, large(6)))].into()),
        ),
        ("tagged", Node::Tagged(Tagged::Weights { value: large(7) })),
        ("untagged", Node::Untagged(untagged)),
        ("flattened", Node::Flattened(Flattened { step: 8, rest })),
    ];
    let children = cases
        .iter()
        .map(|(name, node)| (name.to_string(), node.clone()))
        .collect();
    for (name, node) in cases.into_iter().chain([("all", Node::Named { children })]) {
        let back = group.call("server", echo_node(node.clone())).await;
        assert!(back.expect(name) == node, "{name}");
    }
}

const MIXED: [usize; 6] = [0, 8, 5 * KIB, 40 * KIB, 300 * KIB, 3 * MIB];

#[function]
async fn flood_caller(cx: CallContext, calls: usize) -> Result<()> {
    let send = |seed: usize| {
        let len = MIXED[seed % MIXED.len()];
        let reply = cx.call(
            cx.caller(),
            successor(pattern::tensor(len, seed), len, seed),
        );
        (len, seed, reply)
    };
    let sent: Vec<_> = (0..calls).map(send).collect();
    for (len, seed, reply) in sent {
        ensure!(
            pattern::matches(&reply.await?, len, seed + 1),
            "call {seed}"
        );
    }
    Ok(())
}

async fn both_sides_call_each_other_at_once(transport: Transport) {
    let group = pair(transport).await;
    let theirs = group.call("server", flood_caller(120));
    join_all((0..120).map(|i| exchange(&group, "server", MIXED[i % MIXED.len()], i))).await;
    theirs.await.unwrap();
}

async fn concurrent_calls_each_get_their_own_reply(transport: Transport) {
    let group = pair(transport).await;
    let tasks = (0..8).map(|task| {
        let agent = group.agent.clone();
        tokio::spawn(async move {
            let send = |n| (n, agent.call("server", add(n, task << 32)));
            let sent: Vec<_> = (0..1500).map(send).collect();
            for (n, reply) in sent.into_iter().rev() {
                assert_eq!(reply.await.unwrap(), n + (task << 32));
            }
        })
    });
    for outcome in join_all(tasks).await {
        outcome.unwrap();
    }
    group.finish().await;
}

async fn simultaneous_first_calls_leave_one_connection(transport: Transport) {
    for round in 1..=8 {
        let group = Group::on(transport).workers(["server"]).start().await;
        let theirs = group.call_from("server", "driver", "note", "called");
        group.call("server", note("called".into())).await.unwrap();
        theirs.await.unwrap();
        assert_eq!(event::count("called"), 2 * round);
        assert_eq!(group.link("server").unwrap().transport, transport);
        let connections = || match transport {
            Transport::Local => Usage::own().accepted(),
            _ => Usage::own().accepted() + group.process("server").usage().accepted(),
        };
        let expected = usize::from(transport != Transport::Local);
        until("the spare connection to close", || {
            connections() == expected
        })
        .await;
        assert_answers(&group, "server").await;
    }
}

#[test]
fn dials_that_cross_leave_one_connection_and_lose_no_call() {
    scenario(async {
        let group = proxied_pair().start().await;
        group.proxy.stall();
        let theirs = group.call_from("server", "driver", "note", "called");
        let ours = group.call("server", note("called".into()));
        until("both to dial", || group.proxy.accepted() >= 2).await;
        group.proxy.heal();
        ours.await.unwrap();
        theirs.await.unwrap();
        assert_eq!(event::count("called"), 2);
        until("one connection", || group.proxy.open() == 1).await;
        assert_answers(&group, "server").await;
    });
}

#[test]
fn a_worker_that_cannot_be_dialled_calls_and_serves_over_its_own_connection() {
    scenario(async {
        let closed = rpc_testkit::reserve_port();
        let builder = Group::on(Transport::Tcp).driver(|driver| driver.advertise(closed));
        let group = builder.workers(["server"]).linked().await;
        group.call("server", flood_caller(12)).await.unwrap();
        exchange(&group, "server", 20 * MIB, 0).await;
        group.finish().await;
    });
}

#[test]
fn the_best_link_that_both_sides_allow_is_chosen() {
    scenario(async {
        let far = Worker::named("far")
            .set("TENSOR_RPC_TRANSPORTS", "tcp")
            .proxied();
        let group = Group::builder().workers(["near"]).worker(far).start().await;
        for (name, transport) in [("near", Transport::SharedMemory), ("far", Transport::Tcp)] {
            let reply = exchange(&group, name, MIB, 0).await;
            assert_eq!(group.link(name).unwrap().transport, transport);
            let shared = Usage::is_shared_memory(reply.as_bytes().unwrap());
            assert_eq!(shared, transport == Transport::SharedMemory, "{name}");
        }
        let forwarded =
            [Direction::ToWorker, Direction::ToDriver].map(|d| group.proxy.forwarded(d));
        assert!(
            (2 * MIB..3 * MIB).contains(&forwarded.iter().sum()),
            "{forwarded:?}"
        );
    });
}

#[test]
fn agents_in_one_process_choose_the_local_link() {
    scenario(async {
        let store = Arc::new(MemoryStore::new());
        let join = |name| {
            Agent::builder(name)
                .store(store.clone())
                .world_size(2)
                .join()
        };
        let (left, right) = tokio::try_join!(join("left"), join("right")).unwrap();
        exchange(&left, "right", MIB, 0).await;
        assert_eq!(left.link("right").unwrap().transport, Transport::Local);
        tokio::try_join!(left.shutdown(), right.shutdown()).unwrap();
    });
}
