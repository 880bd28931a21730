//! The worker processes of one turn, seen from the benchmark.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::lineup::{Entrant, Stack};
use crate::machine;
use crate::protocol::{Job, Outcome, Seat};

/// How many workers there are, and which of them call.
#[derive(Clone, Copy)]
pub(crate) enum Shape {
    /// One worker calls another.
    Pair,
    /// All call each other, on a limited number of cores.
    Crowd { workers: u32, cores: usize },
}

/// What a group did between its start and its finish.
pub(crate) struct Turn {
    pub(crate) elapsed: Duration,
    /// The CPU time of all workers, over the time elapsed.
    pub(crate) cores: f64,
    pub(crate) outcomes: Vec<Outcome>,
}

/// Workers that are killed when it is dropped.
pub(crate) struct Group {
    /// By rank. The callers come first.
    workers: Vec<Worker>,
    callers: usize,
}

impl Group {
    /// Returns when the workers have connected and warmed up.
    pub(crate) fn start(entrant: &Entrant, shape: Shape, job: Job) -> Result<Self> {
        let (workers, callers, cores) = match shape {
            Shape::Pair => (2, 1, None),
            Shape::Crowd { workers, cores } => (workers, workers, Some(cores)),
        };
        let secret: String = std::iter::repeat_with(fastrand::alphanumeric)
            .take(32)
            .collect();
        let spawn = |rank| {
            let seat = Seat {
                stack: entrant.stack,
                driver: entrant.driver,
                rank,
                workers,
                cores,
                job: (rank < callers).then_some(job),
            };
            Worker::spawn(&seat, &secret)
        };
        let mut group = Self {
            workers: (0..workers).map(spawn).collect::<Result<_>>()?,
            callers: callers as usize,
        };
        let ports: Vec<u16> = hear_all(&mut group.workers)?;
        tell_all(&mut group.workers, &ports)?;
        hear_all::<()>(&mut group.workers[..group.callers])?;
        Ok(group)
    }

    /// Lets the callers do their job.
    pub(crate) fn run(&mut self) -> Result<Turn> {
        let (elapsed, cores) = self.meter(|group| group.advance::<()>().map(drop))?;
        Ok(Turn {
            elapsed,
            cores,
            outcomes: self.advance()?,
        })
    }

    /// Returns how long `wait` took, and how many cores the workers used meanwhile.
    pub(crate) fn meter(
        &mut self,
        wait: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<(Duration, f64)> {
        let cpu_time = |group: &Self| {
            group
                .pids()
                .map(machine::cpu_time)
                .sum::<Result<Duration>>()
        };
        let before = cpu_time(self)?;
        let started = Instant::now();
        wait(self)?;
        let elapsed = started.elapsed();
        Ok((
            elapsed,
            (cpu_time(self)? - before).div_duration_f64(elapsed),
        ))
    }

    /// The workers' process ids, by rank.
    pub(crate) fn pids(&self) -> impl Iterator<Item = u32> {
        self.workers.iter().map(|worker| worker.process.id())
    }

    /// How many values the workers that only serve keep for references.
    pub(crate) fn live_values(&mut self) -> Result<u64> {
        let servers = &mut self.workers[self.callers..];
        tell_all(servers, &())?;
        Ok(hear_all::<u64>(servers)?.iter().sum())
    }

    pub(crate) fn kill_callers(&mut self) {
        self.workers.drain(..std::mem::take(&mut self.callers));
    }

    /// Releases the callers from a checkpoint, and returns what they say next.
    fn advance<T: DeserializeOwned>(&mut self) -> Result<Vec<T>> {
        let callers = &mut self.workers[..self.callers];
        tell_all(callers, &())?;
        hear_all(callers)
    }
}

fn tell_all(workers: &mut [Worker], message: &impl Serialize) -> Result<()> {
    let line = serde_json::to_string(message)? + "\n";
    let tell = |worker: &mut Worker| worker.input.write_all(line.as_bytes());
    workers.iter_mut().try_for_each(tell).context(WORKER_GONE)
}

fn hear_all<T: DeserializeOwned>(workers: &mut [Worker]) -> Result<Vec<T>> {
    let hear = |worker: &mut Worker| {
        let mut line = String::new();
        ensure!(worker.output.read_line(&mut line)? > 0, WORKER_GONE);
        serde_json::from_str(&line).with_context(|| format!("a worker printed {line:?}"))
    };
    workers.iter_mut().map(hear).collect()
}

const WORKER_GONE: &str = "a worker ended early; if it gave a reason, that is printed above";

struct Worker {
    process: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
}

impl Worker {
    fn spawn(seat: &Seat, secret: &str) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(["--worker", &serde_json::to_string(seat)?])
            .env("TENSOR_RPC_SECRET", secret)
            .env_remove("TENSOR_RPC_BIND")
            .env_remove("TENSOR_RPC_ADVERTISE")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        if let Stack::TensorRpc(link, _) = seat.stack {
            command.env("TENSOR_RPC_TRANSPORTS", link.name());
        }
        let mut process = command.spawn().context("cannot start a worker")?;
        Ok(Self {
            input: process.stdin.take().expect("it is piped"),
            output: BufReader::new(process.stdout.take().expect("it is piped")),
            process,
        })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // These fail only if the worker has ended already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
