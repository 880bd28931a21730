//! Each public future is dropped at each of its yields, and leaves nothing behind (invariants 3, 4 and 12).

use std::future::{pending, poll_fn};
use std::net::Ipv4Addr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use anyhow::Result;
use futures::{FutureExt, Stream, stream};
use rpc_core::binding::{ReferenceCounts, reference_counts};
use rpc_core::inspect::{Liveness, Load, Onlooker};
use rpc_core::store::{MemoryStore, Secret, StoreServer};
use rpc_core::{
    Agent, AgentBuilder, CallContext, DType, RRef, Tensor, Transport, function, object,
};
use rpc_testkit::{MIB, Usage, on_every_link, scenario, settled, until, within};
use tokio::sync::Notify;

use crate::functions::{assert_answers, bounce, echo};

/// In the frame, beside it, and by lanes or a parallel copy.
const SIZES: [usize; 3] = [8, MIB, 6 * MIB];
const SHARED_MEMORY: usize = 64 * MIB;
const PATIENCE: Duration = Duration::from_secs(45);

fn zeros(len: usize) -> Tensor {
    Tensor::zeros(DType::U8, &[len]).unwrap()
}

/// Runs a future for so many steps, and gives its output if it ends. A step is a poll, or the wait for
/// the wake-up after one. So it stops at each yield twice: at once, and when what it waits for has come.
async fn run_for<F: Future>(mut steps: usize, mut future: Pin<&mut F>) -> Option<F::Output> {
    poll_fn(|cx| {
        if steps <= 1 {
            return Poll::Ready(None);
        }
        steps -= 2;
        match future.as_mut().poll(cx) {
            Poll::Pending if steps == 0 => Poll::Ready(None),
            polled => polled.map(Some),
        }
    })
    .await
}

/// Drops one future after no step, the next after one more, and so on until one ends.
async fn drop_at_every_yield<F: Future>(mut start: impl FnMut() -> F) -> F::Output {
    let mut steps = 1;
    loop {
        if let Some(output) = run_for(steps, pin!(start())).await {
            return output;
        }
        steps += 1;
    }
}

struct Shelf(Tensor);

#[object]
impl Shelf {
    async fn swap(&mut self, x: Tensor) -> Tensor {
        tokio::task::yield_now().await;
        std::mem::replace(&mut self.0, x)
    }
}

#[function]
fn shelf(x: Tensor) -> Shelf {
    Shelf(x)
}

#[function]
async fn hand_back(reference: RRef<Tensor>, x: Tensor) -> (RRef<Tensor>, Tensor) {
    (reference, x)
}

#[function]
fn three_of(x: Tensor) -> impl Stream<Item = Tensor> {
    stream::iter([x.clone(), x.clone(), x])
}

static HALTED: Notify = Notify::const_new();

/// Waits for one thing of each kind, and after so many steps for its cancellation.
#[function]
async fn halt_after(cx: CallContext, steps: usize, x: Tensor) -> Result<()> {
    let work = pin!(async {
        cx.ready(cx.caller()).await?;
        let x = cx.call(cx.caller(), echo(x)).await?;
        let theirs = cx.remote(cx.caller(), echo(x));
        let ours = cx.rref(theirs.fetch().await?);
        let x = ours.local_mut().await?;
        let mut items = cx.call(cx.caller(), three_of(x.clone())).await?;
        items.next().await.transpose()?;
        Ok(())
    });
    let Some(outcome) = run_for(steps, work).await else {
        HALTED.notify_one();
        return pending().await;
    };
    outcome
}

/// With so little credit, one unanswered call keeps the next from leaving.
fn worker(name: &str, transport: Transport) -> AgentBuilder {
    // An onlooker needs a socket.
    let spare = (transport == Transport::Local).then_some(Transport::Tcp);
    Agent::builder(name)
        .transports([transport].into_iter().chain(spare))
        .call_window(1)
        .shared_memory_size(SHARED_MEMORY)
}

/// Two agents in this process, which therefore has all their descriptors and memory.
struct Pair {
    client: Agent,
    server: Agent,
    store: StoreServer,
}

impl Pair {
    async fn join(transport: Transport) -> Self {
        let secret = Secret::load().unwrap();
        let store = StoreServer::bind((Ipv4Addr::LOCALHOST, 0).into(), &secret).await;
        let store = store.unwrap();
        let join = |name| {
            worker(name, transport)
                .store_url(store.url())
                .world_size(2)
                .join()
        };
        let (client, server) = tokio::try_join!(join("client"), join("server")).unwrap();
        Self {
            client,
            server,
            store,
        }
    }

    /// What is taken of calls, credit, references and memory, if anything.
    async fn leftovers(&self) -> Option<String> {
        for (agent, peer) in [(&self.client, "server"), (&self.server, "client")] {
            let references = (agent.owned_values(), reference_counts(agent));
            if references != (0, ReferenceCounts::default()) {
                return Some(format!("{agent:?} has {references:?}"));
            } else if agent.ready(peer).now_or_never().is_none() {
                return Some(format!("{agent:?} lacks credit"));
            }
        }
        let onlooker = Onlooker::new(Some(self.store.url()), None).unwrap();
        let workers = onlooker.look().await.unwrap().groups.concat();
        assert_eq!(workers.len(), 2);
        workers.into_iter().find_map(|worker| {
            let Liveness::Alive(mut report) = worker.liveness else {
                return Some(format!("{worker:?}"));
            };
            report.load.pool_spare_bytes = 0;
            (report.load != Load::default()).then(|| format!("{report:?}"))
        })
    }

    async fn assert_clean_after(&self, what: &str) {
        let began = tokio::time::Instant::now();
        while let Some(leftovers) = self.leftovers().await {
            assert!(began.elapsed() < PATIENCE, "after {what}: {leftovers}");
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }
}

async fn drop_calls(client: &Agent, len: usize) {
    let call = || client.call("server", echo(zeros(len)));
    drop_at_every_yield(call).await.unwrap();
    // The later ones wait for credit.
    let queued = async || tokio::try_join!(call(), call(), client.ready("server"));
    drop_at_every_yield(queued).await.unwrap();
    let nested = || client.call("server", bounce("client".into(), 2, zeros(len)));
    drop_at_every_yield(nested).await.unwrap();
    let moved = async || {
        let x = client.shared_zeros("server", DType::U8, &[len]).await?;
        client.call("server", echo(x)).await
    };
    drop_at_every_yield(moved).await.unwrap();
    let to_all = || client.everyone().call(|_| echo(zeros(len)));
    drop_at_every_yield(to_all).await.unwrap();
}

async fn drop_references(client: &Agent, len: usize) {
    let remote = || client.remote("server", echo(zeros(len)));
    drop_at_every_yield(|| remote().made()).await.unwrap();
    drop_at_every_yield(|| remote().fetch()).await.unwrap();
    let passed = || client.call("server", hand_back(remote(), zeros(len)));
    drop_at_every_yield(passed).await.unwrap();
    let methods = || {
        let shelf = client.remote("server", shelf(zeros(len)));
        futures::future::try_join(shelf.swap(zeros(len)), shelf.swap(zeros(8)))
    };
    drop_at_every_yield(methods).await.unwrap();
    let borrowed = async || {
        client
            .remote("client", echo(zeros(len)))
            .local_mut()
            .await
            .map(drop)
    };
    drop_at_every_yield(borrowed).await.unwrap();
}

async fn drop_streams(client: &Agent, len: usize) {
    let read = async || {
        let mut items = client.call("server", three_of(zeros(len))).await.unwrap();
        while items.next().await.transpose().unwrap().is_some() {}
    };
    drop_at_every_yield(read).await;
}

async fn cancel_handlers(client: &Agent, len: usize) {
    for steps in 1.. {
        tokio::select! {
            outcome = client.call("server", halt_after(steps, zeros(len))) => return outcome.unwrap(),
            () = HALTED.notified() => {}
        }
    }
}

async fn drop_lookups(Pair { client, server, .. }: &Pair, len: usize) {
    let lookup = async || {
        server.unpublish("x");
        let found = client.lookup::<Tensor>("server", "x");
        server.publish("x", &server.rref(zeros(len)));
        found.await
    };
    drop_at_every_yield(lookup).await.unwrap();
    server.unpublish("x");
}

async fn dropped_futures_leave_nothing_behind(transport: Transport) {
    let pair = Pair::join(transport).await;
    let client = &pair.client;
    // It opens the lanes, which stay.
    client.call("server", echo(zeros(16 * MIB))).await.unwrap();
    assert_eq!(client.link("server").unwrap().transport, transport);
    let descriptors = settled(|| Usage::own().descriptors()).await;

    for len in SIZES {
        let kinds = [
            ("calls", drop_calls(client, len).boxed_local()),
            ("references", drop_references(client, len).boxed_local()),
            ("streams", drop_streams(client, len).boxed_local()),
            ("handlers", cancel_handlers(client, len).boxed_local()),
            ("lookups", drop_lookups(&pair, len).boxed_local()),
        ];
        for (kind, drop_them) in kinds {
            let what = format!("{kind} of {len} bytes");
            within(PATIENCE, &what, drop_them).await;
            pair.assert_clean_after(&what).await;
        }
    }

    until("descriptors to close", || {
        Usage::own().descriptors() <= descriptors
    })
    .await;
    if transport == Transport::SharedMemory {
        for (agent, peer) in [(client, "server"), (&pair.server, "client")] {
            // The answer brings back the blocks that the peer has dropped, so the whole half is free.
            assert_answers(agent, peer).await;
            let all = agent.shared_zeros(peer, DType::U8, &[SHARED_MEMORY]).await;
            assert!(Usage::is_shared_memory(all.unwrap().as_bytes().unwrap()));
        }
    }
    tokio::try_join!(client.shutdown(), pair.server.shutdown()).unwrap();
}

/// Panics unless `work` leaves no more descriptors and threads than there were.
async fn assert_releases_all(work: impl Future<Output = ()>) {
    let taken = || (Usage::own().descriptors(), Usage::own().threads());
    let before = taken();
    work.await;
    until("descriptors and threads to go", || {
        let now = taken();
        now.0 <= before.0 && now.1 <= before.1
    })
    .await;
}

async fn a_group_ends_cleanly_wherever_its_first_dial_and_shutdown_are_dropped(
    transport: Transport,
) {
    assert_releases_all(async {
        for steps in 1.. {
            let Pair { client, server, .. } = &Pair::join(transport).await;
            let has_linked = run_for(steps, pin!(client.ready("server"))).await.is_some();
            assert_answers(client, "server").await;
            let dropped_and_resumed = async {
                let has_ended = run_for(steps, pin!(client.shutdown())).await.is_some();
                client.shutdown().await.map(|()| has_ended)
            };
            let (has_ended, ()) = tokio::try_join!(dropped_and_resumed, server.shutdown()).unwrap();
            if has_linked && has_ended {
                break;
            }
        }
    })
    .await;
}

on_every_link!(
    dropped_futures_leave_nothing_behind,
    a_group_ends_cleanly_wherever_its_first_dial_and_shutdown_are_dropped,
);

/// A join yields once, to the task that does its work. So it is dropped after longer and longer times.
#[test]
fn a_dropped_join_leaves_nothing_behind_and_keeps_nobody_out() {
    scenario(async {
        for is_elastic in [false, true] {
            let (mut patience, mut has_joined) = (Duration::from_micros(100), false);
            while !has_joined {
                let store = Arc::new(MemoryStore::new());
                let builder = || Agent::builder("solo").world_size(1).elastic(is_elastic);
                let join = || builder().store(store.clone()).join();
                assert_releases_all(async {
                    let mut join = pin!(join());
                    has_joined = run_for(2, join.as_mut()).await.is_some() || {
                        std::thread::sleep(patience);
                        join.now_or_never().is_some()
                    };
                })
                .await;
                assert_releases_all(async {
                    let agent = join().await.unwrap();
                    assert_answers(&agent, "solo").await;
                    drop_at_every_yield(|| agent.shutdown_now()).await;
                })
                .await;
                patience *= 2;
            }
        }
    });
}
