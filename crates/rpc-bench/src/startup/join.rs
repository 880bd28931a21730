//! How long a group takes to form, from a cue that all its processes are waiting for.

use std::net::TcpListener;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use rpc_core::{Agent, WorkerId, function};

use super::child::{self, Child};
use super::{Part, median};
use crate::options::Options;
use crate::scoreboard::Scoreboard;
use crate::table::{self, Table};
use crate::target::Verdict;

/// The size at which PyTorch is compared, and from which growth is measured.
const COMPARED: usize = 24;
const LARGEST: usize = 128;
const SPEEDUP: f64 = 4.0;
/// How much the time for each worker may grow between those two sizes.
const GROWTH: f64 = 1.5;

#[function]
async fn greet() {}

/// PyTorch's start-up includes a call from each worker to one of them, so ours is given one too.
pub(super) async fn take_part() -> Result<()> {
    let name = format!("worker{}", std::env::var("RANK")?);
    println!("ready");
    if child::await_cue() {
        let agent = Agent::builder(&name).join().await?;
        agent.call(WorkerId(0), greet()).await?;
        println!("joined");
        tokio::task::spawn_blocking(child::await_cue).await?;
    }
    Ok(())
}

/// In seconds. Rank 0 starts the store within that time.
fn time_ours(size: usize) -> Result<f64> {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let secret = format!("{:x}", fastrand::u128(..));
    let start = |rank: usize| {
        let mut command = child::ours(Part::Joiner)?;
        command.env_clear().envs([
            ("RANK", rank.to_string()),
            ("WORLD_SIZE", size.to_string()),
            ("MASTER_ADDR", "127.0.0.1".to_owned()),
            ("MASTER_PORT", port.to_string()),
            ("TENSOR_RPC_SECRET", secret.clone()),
        ]);
        let mut worker = Child::start(&mut command)?;
        worker.report().map(|_| worker)
    };
    let mut workers = (0..size).map(start).collect::<Result<Vec<_>>>()?;
    let began = Instant::now();
    workers.iter_mut().try_for_each(Child::cue)?;
    (workers.iter_mut()).try_for_each(|worker| worker.report().map(drop))?;
    Ok(began.elapsed().as_secs_f64())
}

/// The median in seconds, under the best of the settings that the script tries.
fn time_pytorch(python: &Path, rounds: u32) -> Result<f64> {
    let arguments = ["join", &COMPARED.to_string(), &rounds.to_string()];
    let mut script = Child::start(&mut child::pytorch(python, &arguments))?;
    Ok(script.report()?.parse()?)
}

pub(crate) fn run(options: &Options, scoreboard: &mut Scoreboard) -> Result<()> {
    let sizes = [2, 8, COMPARED, 64, LARGEST];
    let mut times = sizes.map(|_| Vec::new());
    for _ in 0..2 * options.rounds() - 1 {
        for (size, times) in sizes.into_iter().zip(&mut times) {
            times.push(time_ours(size)?);
        }
    }
    let times = times.map(median);
    let python = options.python.as_deref();
    let theirs = python.map(|python| time_pytorch(python, options.rounds()));
    let theirs = theirs.transpose()?;

    let mut table = Table::new(["", "workers", "ms", "ms for each"]);
    let ours = sizes.into_iter().zip(times).map(|row| ("tensor-rpc", row));
    for (name, (size, time)) in ours.chain(theirs.map(|time| ("PyTorch RPC", (COMPARED, time)))) {
        let [all, each] = [time, time / size as f64].map(|time| table::number(time * 1e3));
        table.push(vec![name.into(), size.to_string(), all, each]);
    }
    println!("### Joining a group\n\n{table}");

    let [_, _, compared, _, largest] = times;
    let growth = (largest / LARGEST as f64) / (compared / COMPARED as f64);
    let verdict = Verdict::of(growth <= GROWTH);
    scoreboard.record(verdict);
    println!(
        "Time for each worker, at {LARGEST} against {COMPARED}: {growth:.2}x (at most {GROWTH}x): {}.",
        verdict.word()
    );
    let what = format!("Joining {COMPARED} workers");
    super::judge(
        &what,
        theirs.map(|time| time / compared),
        SPEEDUP,
        scoreboard,
    );
    Ok(())
}
