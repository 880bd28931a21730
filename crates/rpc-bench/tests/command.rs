//! Runs the benchmark briefly, as a user would. The figures of such a run mean nothing.
#![cfg(target_os = "linux")]

use std::io::{BufRead, BufReader};
use std::process::{Command, Output, Stdio};

const BENCH: &str = env!("CARGO_BIN_EXE_rpc-bench");

fn bench(args: &str) -> Output {
    let mut command = Command::new(BENCH);
    command
        .args(["--quick", "--millis", "1"])
        .args(args.split(' '));
    command.output().unwrap()
}

fn report(args: &str) -> String {
    let output = bench(args);
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{complaint}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn every_contender_echoes_small_and_large_payloads() {
    let report = report("--only echo --sizes 8,300KiB");
    for row in [
        "| tarpc",
        "| tonic",
        "| one memcpy",
        "socket, sleeping",
        "socket, spinning",
    ] {
        assert_eq!(report.matches(row).count(), 2, "{row} in\n{report}");
    }
    for (link, rows) in [("\n| shm, ", 10), ("\n| tcp, ", 12)] {
        assert_eq!(report.matches(link).count(), rows, "{link} in\n{report}");
    }
    assert!(report.contains(", 0 not judged"), "{report}");
}

#[test]
fn the_rate_idle_and_crowd_cases_each_judge_tensor_rpc() {
    let report = report("--only rate,idle,crowd --contenders shm-task,tarpc-single");
    let (_, summary) = report.split_once("### Summary").unwrap();
    let verdicts = summary.matches("x: met").count() + summary.matches("x: **missed").count();
    assert_eq!(verdicts, 3, "{report}");
}

#[test]
fn references_are_timed_weighed_and_freed() {
    let report = report("--only references --contenders shm-task");
    assert_eq!(report.matches("\n| shm, ").count(), 8, "{report}");
    let freed = report
        .lines()
        .find(|line| line.contains("holder is killed"));
    assert!(freed.unwrap().ends_with(" met |"), "{report}");
}

#[test]
fn without_pytorch_the_join_and_store_cases_are_timed_and_not_judged_against_it() {
    let report = report("--only join,store");
    assert_eq!(report.matches("| tensor-rpc ").count(), 6, "{report}");
    assert!(report.contains(", 2 not judged"), "{report}");
}

#[test]
fn a_check_with_no_peer_to_compare_with_fails() {
    let output = bench("--only echo --sizes 8 --contenders shm-task --check");
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("add tarpc and tonic"));
}

#[test]
fn a_worker_ends_when_the_benchmark_is_gone() {
    let seat = r#"{"stack":"Socket","driver":"Thread","rank":1,"workers":2}"#;
    let mut worker = Command::new(BENCH)
        .args(["--worker", seat])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut output = BufReader::new(worker.stdout.take().unwrap());
    let mut port = String::new();
    output.read_line(&mut port).unwrap();
    port.trim().parse::<u16>().expect("it is listening");

    drop(worker.stdin.take());
    assert!(worker.wait().unwrap().success());
}
