//! The ways to call: by name, to oneself, blocking, and with state and metadata.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use futures::executor::block_on;
use rpc_core::{
    Call, CallContext, CallErrorKind, Tensor, Transport, WorkerId, WorkerInfo, function,
};
use rpc_testkit::{
    Flavor, Group, MIB, Worker, fails, on_every_link, pair, pattern, reserve_port, scenario,
    scenario_blocking,
};

use crate::functions::{add, bounce, exchange, guest_of, successor, wait_at};

on_every_link!(
    a_function_can_be_called_by_its_name,
    a_worker_can_call_itself,
    handlers_see_their_own_workers_state,
    nested_calls_inherit_metadata,
);

#[function(name = "math.scale")]
fn scale(x: Tensor, by: f32) -> Result<Tensor> {
    let scaled: Vec<f32> = x.to_vec::<f32>()?.iter().map(|v| v * by).collect();
    Ok(Tensor::from_vec(scaled, x.shape())?)
}

/// The caller, the worker that serves, and its process.
#[function]
async fn whoami(cx: CallContext) -> (WorkerInfo, WorkerInfo, u32) {
    (cx.caller().clone(), cx.info().clone(), std::process::id())
}

async fn a_function_can_be_called_by_its_name(transport: Transport) {
    let group = pair(transport).await;
    let x = Tensor::from_vec(vec![1.0f32, 2.0], &[2]).unwrap();
    for call in [
        scale(x.clone(), 2.0),
        Call::by_name("math.scale", (x.clone(), 2.0f32)),
    ] {
        let y = group.call("server", call).await.unwrap();
        assert_eq!(y.as_slice::<f32>().unwrap(), [2.0, 4.0]);
    }
    let renamed = Call::<Tensor>::by_name("scale", (x, 2.0f32));
    fails!(
        group.call("server", renamed).await,
        CallErrorKind::UnknownFunction
    );

    let one = Call::<usize>::by_name("text_len", ("four".to_owned(),));
    assert_eq!(group.call("server", one).await.unwrap(), 4);
    let none = Call::<(WorkerInfo, WorkerInfo, u32)>::by_name("whoami", ());
    assert_eq!(group.call("server", none).await.unwrap().1.name(), "server");
}

#[test]
fn a_worker_is_addressed_by_name_id_or_info() {
    scenario(async {
        let group = Group::builder().workers(["other", "server"]).start().await;
        let info = group.worker("server").unwrap();
        let replies = [
            group.call("server", whoami()),
            group.call(String::from("server"), whoami()),
            group.call(2, whoami()),
            group.call(WorkerId(2), whoami()),
            group.call(&info, whoami()),
        ];
        for reply in replies {
            let (caller, callee, pid) = reply.await.unwrap();
            assert_eq!((caller.name(), caller.id()), ("driver", WorkerId(0)));
            assert_eq!((callee.name(), callee.id()), ("server", WorkerId(2)));
            assert_eq!(pid, group.process("server").pid());
        }
    });
}

async fn a_worker_can_call_itself(transport: Transport) {
    let group = pair(transport).await;
    exchange(&group, "driver", MIB, 0).await;
    assert_eq!(group.link("driver").unwrap().transport, Transport::Local);
    for name in ["driver", "server"] {
        let call = bounce(name.into(), 10, Tensor::scalar(1u8));
        assert_eq!(group.call(name, call).await.unwrap(), 10);
    }
    group.finish().await;
}

struct Counter(AtomicU64);
struct Step(u64);

#[function]
fn count(cx: CallContext) -> Result<u64> {
    let step = cx.state::<Step>()?.0;
    Ok(cx.state::<Counter>()?.0.fetch_add(step, Ordering::Relaxed) + step)
}

#[function]
async fn count_at_caller(cx: CallContext) -> Result<u64> {
    Ok(cx.call(cx.caller(), count()).await?)
}

async fn handlers_see_their_own_workers_state(transport: Transport) {
    let group = Group::on(transport)
        .driver(|driver| driver.state(Counter(AtomicU64::new(100))).state(Step(5)))
        .workers(["server"])
        .linked()
        .await;
    for expected in [105, 110] {
        assert_eq!(
            group.call("server", count_at_caller()).await.unwrap(),
            expected
        );
    }
    let stateless = group.call("server", count()).await;
    fails!(stateless, CallErrorKind::Failed(text) if text.contains("Step"));
}

/// The metadata that is left after `hops` nested calls, each of which sets "hop".
#[function]
async fn metadata_after(cx: CallContext, hops: u32) -> Result<Vec<Option<String>>> {
    if hops == 0 {
        return Ok(["trace", "hop"]
            .map(|key| cx.metadata(key).map(str::to_owned))
            .into());
    }
    let call = metadata_after(hops - 1).metadata("hop", hops.to_string());
    Ok(cx.call(cx.caller(), call).await?)
}

async fn nested_calls_inherit_metadata(transport: Transport) {
    let group = pair(transport).await;
    let call = metadata_after(3).metadata("trace", "größe 7");
    let seen = group.call("server", call).await.unwrap();
    assert_eq!(seen, [Some("größe 7".to_owned()), Some("1".to_owned())]);
    assert_eq!(
        group.call("server", metadata_after(0)).await.unwrap(),
        [None, None]
    );
}

#[test]
fn the_blocking_forms_need_no_runtime() {
    scenario_blocking(|| {
        for transport in [Transport::SharedMemory, Transport::Tcp] {
            let master = reserve_port();
            let server = Worker::named("server").ranked(0, 2, master);
            let server = server.flavor(Flavor::NoRuntime).spawn();
            let agent = guest_of(master)
                .transports([transport])
                .join_blocking()
                .unwrap();
            block_on(server.joined()).unwrap();

            thread::scope(|scope| {
                for thread in 0..4 {
                    let agent = &agent;
                    scope.spawn(move || {
                        for n in 0..200 {
                            let sum = agent.call_blocking("server", add(n, thread));
                            assert_eq!(sum.unwrap(), n + thread);
                        }
                    });
                }
            });
            let reply = agent.call("server", successor(pattern::tensor(MIB, 0), MIB, 0));
            assert!(pattern::matches(&reply.wait().unwrap(), MIB, 1));
            let nested = bounce("driver".into(), 6, Tensor::scalar(1u8));
            assert_eq!(agent.call_blocking("server", nested).unwrap(), 6);
            let stuck = wait_at("shut".into()).timeout(Duration::from_millis(100));
            fails!(
                agent.call_blocking("server", stuck),
                CallErrorKind::TimedOut
            );
            assert_eq!(agent.link("server").unwrap().transport, transport);

            server.begin_shutdown();
            agent.shutdown_blocking().unwrap();
            assert!(block_on(server.left()).is_empty());
        }
    });
}
