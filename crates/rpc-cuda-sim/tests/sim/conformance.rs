//! The conformance checks hold on the stand-in, and can fail.

use std::process::Command;

use rpc_cuda_sim::{Peers, Setup, Sim};

use crate::devices;

/// Whether the binary succeeded, and its table.
fn run(command: &mut Command) -> (bool, String) {
    let output = command.output().unwrap();
    let table = String::from_utf8(output.stdout).unwrap();
    print!("{table}");
    (output.status.success(), table)
}

fn binary() -> Command {
    Command::new(env!("CARGO_BIN_EXE_cuda-conformance"))
}

#[test]
fn every_check_passes_and_is_labelled_as_simulated() {
    let (succeeded, table) = run(binary().arg("--stand-in"));
    assert!(succeeded && table.lines().count() > 30);
    assert!(
        table
            .lines()
            .all(|row| row.starts_with("passed   stand-in"))
    );
}

#[test]
fn every_check_passes_when_work_runs_early_and_without_peers() {
    let setup = Setup {
        eager: true,
        peers: Peers::None,
        version: 12000,
        ..devices(2)
    };
    let sim = Sim::new();
    let (succeeded, table) = run(binary().envs(sim.env(&setup)));
    assert!(succeeded && !table.contains("not run"));
}

#[test]
fn refused_ipc_fails_its_checks_and_one_gpu_leaves_some_not_run() {
    let setup = Setup {
        refuse_ipc: true,
        ..devices(1)
    };
    let sim = Sim::new();
    let (succeeded, table) = run(binary().envs(sim.env(&setup)));
    assert!(!succeeded);
    assert!(table.contains("FAILED   stand-in  another process reads and writes"));
    assert!(table.contains("not run  stand-in  devices differ in uuid"));
}
