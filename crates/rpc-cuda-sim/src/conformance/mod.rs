//! Checks that must give the same answers on the stand-in and on a real GPU.
//!
//! They state what the stand-in assumes about CUDA. One that fails on a real GPU means that the
//! stand-in is wrong, and that what was tested on it is in doubt.
//!
//! The `cuda-conformance` binary runs them. So can any other, since each check runs in a process of
//! its own, which is the same command executed again:
//!
//! ```no_run
//! use rpc_cuda_sim::conformance;
//!
//! conformance::serve_if_child(); // First thing in `main`.
//! for outcome in conformance::run() {
//!     println!("{outcome}");
//! }
//! ```
#![allow(unsafe_code, reason = "the checks call the driver")]

mod contexts;
mod instructions;
mod ipc;
mod kernels;
mod memory;
mod streams;

use std::ffi::OsString;
use std::time::Duration;
use std::{env, fmt, process};

use cudarc::driver::{result, sys};

use crate::child::{self, PASSED};
use crate::probe::{self, Loaded};
use crate::rig::Gpu;
use crate::{Setup, Sim};

const CHECK: &str = "RPC_CUDA_SIM_CHECK";
const NOT_RUN: i32 = 44;
const LIMIT: Duration = Duration::from_secs(60);

/// A name, and a function that gets device 0 and panics on a wrong answer.
type Check = (&'static str, fn(&Gpu));

macro_rules! checks {
    ($($check:ident),* $(,)?) => {
        pub(super) const CHECKS: &[super::Check] = &[$((stringify!($check), $check)),*];
    };
}
use checks;

fn all() -> impl Iterator<Item = &'static Check> {
    let groups = [
        contexts::CHECKS,
        streams::CHECKS,
        memory::CHECKS,
        kernels::CHECKS,
        instructions::CHECKS,
        ipc::CHECKS,
    ];
    groups.into_iter().flatten()
}

/// How one check ended. It displays as a row of a table.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// What the check states.
    pub name: &'static str,
    /// Whether it ran on the stand-in, so that it says nothing about a GPU.
    pub simulated: bool,
    /// Whether it held.
    pub verdict: Verdict,
}

/// Whether a check held.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It did.
    Passed,
    /// It did not, or there is no GPU. This has the process's output.
    Failed(String),
    /// The host lacks what it needs, such as a second GPU.
    NotRun(String),
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (verdict, detail) = match &self.verdict {
            Verdict::Passed => ("passed", ""),
            Verdict::Failed(why) => ("FAILED", why.as_str()),
            Verdict::NotRun(why) => ("not run", why.as_str()),
        };
        let driver = if self.simulated { "stand-in" } else { "real" };
        write!(
            f,
            "{verdict:<8} {driver:<9} {}",
            self.name.replace('_', " ")
        )?;
        let mut lines = detail.trim().lines();
        lines.try_for_each(|line| write!(f, "\n    {line}"))
    }
}

/// Runs every check on the driver that this process's environment leads to.
pub fn run() -> Vec<Outcome> {
    run_with(Sim::from_env().as_ref(), &[])
}

/// Runs every check on the stand-in.
pub fn run_on(sim: &Sim, setup: &Setup) -> Vec<Outcome> {
    run_with(Some(sim), &sim.env(setup))
}

fn run_with(sim: Option<&Sim>, variables: &[(String, OsString)]) -> Vec<Outcome> {
    let violations = || sim.map_or(0, |sim| sim.violations().len());
    let outcome = |&(name, _): &Check| {
        let (mut command, before) = (child::this_command(), violations());
        command.envs(variables.iter().cloned()).env(CHECK, name);
        let verdict = match child::supervise(&mut command, LIMIT) {
            Ok(ending) => match ending.code {
                Ok(PASSED) if violations() == before => Verdict::Passed,
                Ok(NOT_RUN) => Verdict::NotRun(ending.output),
                Ok(_) => Verdict::Failed(ending.output),
                Err(how) => Verdict::Failed(format!("{how}\n{}", ending.output)),
            },
            Err(error) => Verdict::Failed(format!("cannot start a process: {error}")),
        };
        Outcome {
            name,
            simulated: sim.is_some(),
            verdict,
        }
    };
    all().map(outcome).collect()
}

/// In a process that [`run`] started, runs one check and exits. Elsewhere it does nothing.
pub fn serve_if_child() {
    let Ok(name) = env::var(CHECK) else { return };
    child::die_with_parent();
    let (_, check) = all().find(|check| check.0 == name).expect("a check's name");
    // SAFETY: loading the driver has no precondition.
    if !unsafe { sys::is_culib_present() } {
        eprintln!("there is no CUDA driver");
        process::exit(1);
    }
    let gpu = Gpu::new(0);
    let expected = Sim::from_env().map_or(Loaded::Real, |_| Loaded::StandIn);
    assert_eq!(probe::loaded(), expected, "the wrong driver was loaded");
    warm_up(&gpu);
    check(&gpu);
    process::exit(PASSED);
}

/// A real driver may load its own fill and copy kernels on first use, and wait for a gate to do so.
fn warm_up(gpu: &Gpu) {
    let (stream, memory) = (gpu.stream(), gpu.memory(16));
    stream.fill(memory, 0);
    stream.copy(memory.part(0, 8), memory.part(8, 8));
    assert_eq!(stream.read(memory), [0; 16]);
}

/// Ends the check as not run, unless there is a second GPU. Its context becomes current.
fn second_gpu() -> Gpu {
    if result::device::get_count().expect("a count of devices") < 2 {
        println!("it needs two GPUs");
        process::exit(NOT_RUN);
    }
    let gpu = Gpu::new(1);
    warm_up(&gpu);
    gpu
}
