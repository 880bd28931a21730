//! The loops that time references, objects and streams beside the plain calls that they are held against.

use std::collections::VecDeque;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{Stream, stream};
use rpc_core::{Agent, RRef, Reply, Tensor, function, object};

use super::Parent;
use crate::protocol::{Operation, Outcome};

const SERVER: u32 = 1;
const ITEM: usize = 1 << 20;
/// How many of those one turn brings.
const ITEMS: usize = 192;
/// The operations take turns, the small ones of this length, so that the machine's slow spells fall on all of them.
const SLICE: Duration = Duration::from_millis(10);

/// How many [`Counted`] values this process has.
pub(super) static LIVE: AtomicU64 = AtomicU64::new(0);

struct Counted(u64);

impl Drop for Counted {
    fn drop(&mut self) {
        LIVE.fetch_sub(1, Relaxed);
    }
}

#[function]
async fn counted() -> Counted {
    LIVE.fetch_add(1, Relaxed);
    Counted(0)
}

#[object]
impl Counted {
    async fn read(&self, x: Tensor) -> Tensor {
        x
    }

    async fn write(&mut self, x: Tensor) -> Tensor {
        self.0 += 1;
        x
    }
}

#[function]
async fn identity(x: Tensor) -> Tensor {
    x
}

/// One of a few tensors that the server keeps. Its first and last bytes tell which.
fn stored(number: usize) -> Tensor {
    static STORED: LazyLock<[Tensor; 4]> = LazyLock::new(|| {
        [0u8, 1, 2, 3].map(|byte| Tensor::from_vec(vec![byte; ITEM], &[ITEM]).expect("it fits"))
    });
    STORED[number % STORED.len()].clone()
}

fn check_stored(item: &Tensor, number: usize) -> Result<()> {
    let bytes = item.as_bytes()?;
    ensure!(
        [bytes[0], bytes[ITEM - 1]] == [number as u8 % 4; 2],
        "a wrong item"
    );
    Ok(())
}

#[function]
async fn item(number: usize) -> Tensor {
    stored(number)
}

#[function]
async fn items() -> impl Stream<Item = Tensor> {
    stream::iter((0..ITEMS).map(stored))
}

/// Each operation has about `span` in all.
pub(super) async fn compare(agent: &Agent, span: Duration, parent: &mut Parent) -> Result<Outcome> {
    let (object, mut outcome) = (agent.remote(SERVER, counted()), Outcome::default());
    for operation in Operation::ALL {
        time(agent, &object, operation).await?;
    }
    parent.checkpoint().await?;
    for _ in 0..span.div_duration_f64(SLICE).ceil() as usize {
        for operation in Operation::ALL {
            (outcome.slices).push((operation, time(agent, &object, operation).await?));
        }
    }
    parent.checkpoint().await?;
    Ok(outcome)
}

/// The mean time of an operation over one slice, so that work which is put off counts too.
async fn time(agent: &Agent, object: &RRef<Counted>, operation: Operation) -> Result<Duration> {
    match operation {
        Operation::Call => time_small(|x| agent.call(SERVER, identity(x))).await,
        Operation::SharedMethod => time_small(|x| object.read(x)).await,
        Operation::ExclusiveMethod => time_small(|x| object.write(x)).await,
        Operation::CreateFetchDrop => {
            time_small(|x| agent.remote(SERVER, identity(x)).fetch()).await
        }
        Operation::Pipelined { depth } => {
            let (start, call) = (Instant::now(), |number| agent.call(SERVER, item(number)));
            let mut window: VecDeque<_> = (0..depth).map(call).collect();
            for number in 0..ITEMS {
                check_stored(
                    &window.pop_front().context("a reply is missing")?.await?,
                    number,
                )?;
                window.extend((number + depth < ITEMS).then(|| call(number + depth)));
            }
            Ok(start.elapsed() / ITEMS as u32)
        }
        Operation::Stream => {
            let start = Instant::now();
            let mut items = agent.call(SERVER, items()).await?;
            for number in 0..ITEMS {
                check_stored(&items.next().await.context("the stream ended")??, number)?;
            }
            Ok(start.elapsed() / ITEMS as u32)
        }
    }
}

async fn time_small(call: impl Fn(Tensor) -> Reply<Tensor>) -> Result<Duration> {
    let (start, mut calls) = (Instant::now(), 0u32);
    while calls % 16 != 0 || calls == 0 || start.elapsed() < SLICE {
        let reply = call(Tensor::scalar(u64::from(calls))).await?;
        ensure!(reply.item::<u64>()? == u64::from(calls), "a wrong reply");
        calls += 1;
    }
    Ok(start.elapsed() / calls)
}

/// Makes `count` values on the server, and holds on to them until it is killed.
pub(super) async fn hoard(agent: &Agent, count: u64, parent: &mut Parent) -> Result<Outcome> {
    agent.remote(SERVER, counted()).made().await?;
    parent.checkpoint().await?;
    let mut held = Vec::new();
    for number in 1..=count {
        held.push(agent.remote(SERVER, counted()));
        if number % 1000 == 0 || number == count {
            held[held.len() - 1].made().await?;
        }
    }
    parent.checkpoint().await?;
    std::mem::forget(held);
    Ok(Outcome::default())
}
