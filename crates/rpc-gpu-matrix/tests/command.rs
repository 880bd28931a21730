//! The matrix on the simulated device type, and the command where there is no GPU.
#![cfg(target_os = "linux")]

use std::process::Command;

use rpc_cuda_sim::{Setup, Sim};

fn gpu_matrix(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpu-matrix"));
    command.args(arguments.split(' '));
    command
}

/// What it printed, if it ended as expected.
fn printed(command: &mut Command, succeeds: bool) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.success(), succeeds, "{text}");
    text
}

#[test]
fn the_matrix_passes_on_the_simulated_device_type() {
    let text = printed(&mut gpu_matrix("run --driver testkit"), true);
    assert!(
        text.contains("(no GPU)") && text.contains(" passed, 0 failed"),
        "{text}"
    );
}

#[test]
fn a_real_run_fails_without_a_gpu_and_refuses_the_stand_in() {
    let sim = Sim::new();
    for arguments in [
        "host",
        "run --driver real",
        "bench --driver real --results /dev/null",
    ] {
        let hidden = printed(gpu_matrix(arguments).env("CUDA_VISIBLE_DEVICES", ""), false);
        assert!(hidden.contains("this needs a GPU"), "{hidden}");
        let simulated = printed(
            gpu_matrix(arguments).envs(sim.env(&Setup::default())),
            false,
        );
        assert!(
            simulated.contains("the driver is the stand-in"),
            "{simulated}"
        );
    }
}

#[test]
fn a_run_that_is_empty_or_cut_short_fails() {
    let empty = printed(
        &mut gpu_matrix("run --driver testkit --only nothing_by_this_name"),
        false,
    );
    assert!(empty.contains("no scenario ran"), "{empty}");
    let short = printed(
        &mut gpu_matrix("run --driver testkit --time-limit 0"),
        false,
    );
    assert!(short.contains("the time ran out"), "{short}");
}

#[test]
fn the_benchmark_runs_on_the_stand_in_and_records_no_time() {
    let folder = tempfile::tempdir().unwrap();
    let results = folder.path().join("figures");
    for (link, last) in [
        ("", "allocate and free"),
        (" --link shm", "send, 4.0 KiB cuda ipc"),
    ] {
        let mut bench = gpu_matrix(&format!(
            "bench --driver sim --largest 4096{link} --results"
        ));
        let text = printed(bench.arg(&results), true);
        assert!(
            text.contains(last) && text.contains("never timed"),
            "{text}"
        );
    }
    assert!(!results.exists());
}
