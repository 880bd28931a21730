//! The GPU benchmark. torch_rpc.py times PyTorch RPC in the same way, into the same file.
//!
//! On the stand-in it makes the same calls and checks their contents, and records no time.

mod bare;
mod calls;
mod report;

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
pub(crate) use report::report;
use rpc_cuda_sim::{Setup, Sim};
use rpc_testkit::{GIB, KIB, MIB, Worker, background_fault, supervise};
use serde::{Deserialize, Serialize};

use crate::backend::{Driver, Gpus};
use crate::matrix::{Cell, Link, Map};
use crate::scenarios::{Rig, SERVER};

const SIZES: [usize; 7] = [4, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 256 * MIB, GIB];
/// How long the warm passes of one case go on, their checks included.
const BUDGET: Duration = Duration::from_millis(700);

/// What to time.
#[derive(clap::Args, Serialize, Deserialize)]
pub(crate) struct Options {
    /// What to run on: real, or sim to check the benchmark itself
    #[arg(long)]
    driver: Driver,
    /// The link to time. With none, the bare GPU is timed
    #[arg(long)]
    link: Option<Link>,
    /// Leave out larger tensors
    #[arg(long, default_value_t = GIB)]
    largest: usize,
    /// The file that gets a line of JSON for each case
    #[arg(long)]
    results: PathBuf,
}

/// One line of the results.
#[derive(Debug, Serialize, Deserialize)]
struct Figure {
    contender: String,
    /// As [`Link`] names them.
    link: String,
    /// How the tensors travelled.
    path: String,
    case: String,
    bytes: usize,
    /// The first call of its size, in microseconds.
    cold: f64,
    median: f64,
    samples: usize,
}

impl Options {
    /// A scenario's name carries the options to its driver.
    pub(crate) fn from_scenario(name: &str) -> Option<Self> {
        serde_json::from_str(name).ok()
    }

    fn sizes(&self) -> impl Iterator<Item = usize> {
        SIZES.into_iter().filter(|&size| size <= self.largest)
    }

    /// How many buffers take turns. From 1 MiB up they are more than any L2 cache holds.
    fn buffers(&self, bytes: usize) -> usize {
        match self.driver {
            Driver::Real => (256 * MIB / bytes).clamp(4, 256),
            _ => 2,
        }
    }

    /// Runs `pass` once cold and then warm. It gets its number, and gives the times that it took.
    async fn measure(
        &self,
        contender: &str,
        path: impl Fn() -> String,
        case: &str,
        bytes: usize,
        mut pass: impl AsyncFnMut(usize) -> Vec<Duration>,
    ) {
        let cold = pass(0).await[0];
        let (start, mut warm) = (Instant::now(), Vec::new());
        for number in 1.. {
            warm.extend(pass(number).await);
            if number >= 2 && (self.driver != Driver::Real || start.elapsed() > BUDGET) {
                break;
            }
        }
        let path = path();
        println!(
            "done: {contender}, {case}, {} {path}",
            ByteSize(bytes as u64)
        );
        if self.driver != Driver::Real {
            return;
        }
        warm.sort_unstable();
        let micros = |time: Duration| time.as_secs_f64() * 1e6;
        let figure = Figure {
            contender: contender.to_owned(),
            link: self.link.map(Link::name).unwrap_or_default(),
            path,
            case: case.to_owned(),
            bytes,
            cold: micros(cold),
            median: micros(warm[warm.len() / 2]),
            samples: warm.len(),
        };
        let file = File::options()
            .create(true)
            .append(true)
            .open(&self.results);
        writeln!(file.unwrap(), "{}", serde_json::to_string(&figure).unwrap()).unwrap();
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    ensure!(
        options.driver != Driver::Testkit,
        "the benchmark is for rpc-cuda"
    );
    let sim = match options.driver {
        Driver::Real => Gpus::find().map(|_| None)?,
        _ => Some(Sim::new()),
    };
    let cell = Cell {
        driver: options.driver,
        devices: 1,
        map: Map::Identity,
        link: options.link.unwrap_or(Link::Shm),
        peer_access: false,
    };
    let mut variables = cell.variables();
    variables.extend(sim.iter().flat_map(|sim| sim.env(&Setup::default())));
    let ending = supervise(
        &serde_json::to_string(options)?,
        &variables,
        Duration::from_secs(600),
    );
    print!("{}", ending.output);
    sim.inspect(Sim::assert_clean);
    ensure!(
        ending.passed() && background_fault(&ending.output).is_none(),
        "the benchmark failed"
    );
    if options.driver != Driver::Real {
        println!("That was {}, which is never timed.", options.driver);
    }
    Ok(())
}

/// The driver's side.
pub(crate) async fn drive(options: &Options) {
    let group = Rig::new(Cell::own()).pair(Worker::named(SERVER)).await;
    match options.link {
        Some(_) => calls::time(options, &group).await,
        None => bare::time(options, &group).await,
    }
}
