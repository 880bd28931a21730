//! A job: scenarios of one cell that run one after another, in one driver process.
//!
//! The driver marks their starts and ends in its output. It stops at the first failure, since the
//! group may be in any state by then, and the rest go to a new driver.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{process, thread};

use rpc_cuda_sim::{Setup, Sim};
use rpc_testkit::{background_fault, supervise};

use super::{Cell, Outcome, Verdict};
use crate::backend::Driver;
use crate::scenarios::{self, Rig, Scenario};

const BEGIN: &str = "scenario begins: ";
const END: &str = "scenario has ended";
/// What the stand-in prints in any process. Its record is read too, but does not say when.
const VIOLATION: &str = "stand-in CUDA driver: violation";

/// Gates must not hold up other streams, nor a kernel's first launch.
const REAL_VARIABLES: [(&str, &str); 2] = [
    ("CUDA_DEVICE_MAX_CONNECTIONS", "32"),
    ("CUDA_MODULE_LOADING", "EAGER"),
];

#[derive(Clone)]
pub(super) struct Job {
    pub(super) cell: Cell,
    pub(super) scenarios: Vec<&'static Scenario>,
}

impl Job {
    /// An outcome for each scenario.
    pub(super) fn run(mut self, base: &Setup, deadline: Option<Instant>) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        while !self.scenarios.is_empty() {
            let sim = (self.cell.driver == Driver::Sim).then(Sim::new);
            let verdicts = self.attempt(sim.as_ref(), base, deadline);
            for (scenario, verdict) in self.scenarios.drain(..verdicts.len()).zip(verdicts) {
                let cell = self.cell;
                if matches!(verdict, Verdict::Failed(_)) {
                    eprintln!("failed: {} ({cell})", scenario.name);
                }
                outcomes.push(Outcome {
                    cell,
                    scenario,
                    verdict,
                });
            }
        }
        outcomes
    }

    /// The verdicts of one driver: at least one, and of the first scenarios.
    pub(super) fn attempt(
        &self,
        sim: Option<&Sim>,
        base: &Setup,
        deadline: Option<Instant>,
    ) -> Vec<Verdict> {
        let left = || deadline.map(|it| it.saturating_duration_since(Instant::now()));
        if left() == Some(Duration::ZERO) {
            return vec![Verdict::OutOfTime; self.scenarios.len()];
        }
        let mut variables = self.cell.variables();
        variables.extend(sim.iter().flat_map(|sim| sim.env(&self.cell.setup(base))));
        let real = REAL_VARIABLES
            .iter()
            .filter(|_| self.cell.driver == Driver::Real);
        let own = real.chain(self.scenarios[0].scope.variables);
        variables.extend(own.map(|&(name, value)| (name.into(), value.into())));

        let names: Vec<_> = self.scenarios.iter().map(|it| it.name).collect();
        let limit = self
            .scenarios
            .iter()
            .map(|it| it.scope.limit(self.cell.driver))
            .sum();
        let ending = supervise(
            &names.join(","),
            &variables,
            left().unwrap_or(limit).min(limit),
        );
        let mut verdicts = verdicts(&ending.output);
        let violations = sim.map(Sim::violations).unwrap_or_default();
        let all_passed = verdicts.iter().all(|it| *it == Verdict::Passed);
        let last = verdicts.last_mut().expect("there is one");
        match last {
            _ if !ending.in_time && left() == Some(Duration::ZERO) => *last = Verdict::OutOfTime,
            Verdict::Failed(output) => *output += &format!("The driver's {}", ending.status),
            _ if all_passed && !violations.is_empty() => {
                *last = Verdict::Failed(violations.join("\n"))
            }
            _ if !ending.passed() => {
                *last = Verdict::Failed(format!("The driver's {}", ending.status))
            }
            _ => {}
        }
        verdicts
    }
}

/// One for each scenario that began, or a failure if none did.
fn verdicts(output: &str) -> Vec<Verdict> {
    let verdict = |part: &str| match part.contains(END)
        && !part.contains(VIOLATION)
        && background_fault(part).is_none()
    {
        true => Verdict::Passed,
        false => Verdict::Failed(part.to_owned()),
    };
    match output.contains(BEGIN) {
        true => output.split(BEGIN).skip(1).map(verdict).collect(),
        false => vec![Verdict::Failed(output.to_owned())],
    }
}

/// The driver's side: runs the scenarios of these names.
pub(crate) async fn drive(names: &str) {
    let rig = Rig::new(Cell::own());
    for name in names.split(',') {
        let scenario = scenarios::all()
            .find(|it| it.name == name)
            .expect("a scenario");
        eprintln!("{BEGIN}{name}");
        let _watchdog = watchdog(scenario.scope.limit(Cell::own().driver));
        (scenario.body)(&rig).await;
        rig.check_afterwards().await;
        eprintln!("{END}");
    }
}

/// Ends the process unless it is dropped in time. A timer would miss a scenario that blocks.
fn watchdog(limit: Duration) -> mpsc::Sender<()> {
    let (leash, dropped) = mpsc::channel();
    thread::spawn(move || {
        if dropped.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
            eprintln!("the scenario was still running after {limit:?}");
            process::exit(1);
        }
    });
    leash
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_violation_a_background_panic_or_a_missing_end_fails_just_that_scenario() {
        let passed = |output: &str| -> Vec<_> {
            verdicts(output)
                .iter()
                .map(|it| *it == Verdict::Passed)
                .collect()
        };
        let panic = "thread 'io' panicked at crates/rpc-cuda/src/lib.rs";
        let middles = ["", VIOLATION, panic, ""].map(|it| format!("{BEGIN}a\n{it}\n{END}\n"));
        let output = format!("{}{BEGIN}b\n", middles.concat());
        assert_eq!(passed(&output), [true, false, false, true, false]);
        assert_eq!(passed("cannot start"), [false]);
    }
}
