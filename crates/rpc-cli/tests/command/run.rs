//! `tensor-rpc run`: the group, its output, its signals and its end.

use std::{env, fs, process::Command};

use nix::sys::signal::Signal;
use rpc_core::{Agent, CallContext, WorkerId, function};
use rpc_testkit::until_blocking;

use crate::launch::{Launch, assert_refused, tensor_rpc};

/// Starts `sleep` as a child of the worker, and prints the ids of both.
const FAMILY: &str = "sleep 600 & echo $$ $!;";

fn shells(options: &[&str], script: &str) -> Launch {
    let command = [&["run"], options, &["--", "sh", "-c", script]].concat();
    Launch::of(&mut tensor_rpc(&command))
}

fn read_families(launch: &mut Launch, workers: usize) -> Vec<String> {
    let lines: Vec<_> = (0..workers).map(|_| launch.line()).collect();
    let pids = lines.iter().flat_map(|line| line.split(' ').skip(1));
    let pids: Vec<_> = pids.map(str::to_owned).collect();
    assert_eq!(pids.len(), 2 * workers, "{lines:?}");
    pids
}

fn assert_all_die(pids: &[String]) {
    for pid in pids {
        let stat = || fs::read_to_string(format!("/proc/{pid}/stat"));
        until_blocking(pid, || stat().map_or(true, |stat| stat.contains(") Z ")));
    }
}

#[function]
async fn own_id(cx: CallContext) -> u32 {
    cx.info().id().0
}

#[tokio::test]
async fn workers_form_a_group_with_no_setting_and_no_place_for_a_secret_file() {
    if env::var_os("TEST_WORKER").is_some() {
        let name = format!("worker{}", env::var("RANK").unwrap());
        let agent = Agent::builder(&name).join().await.unwrap();
        let next = WorkerId((agent.info().id().0 + 1) % 4);
        println!("\nheard {}", agent.call(next, own_id()).await.unwrap());
        return agent.shutdown().await.unwrap();
    }
    let (program, home) = (
        env::current_exe().unwrap(),
        tempfile::NamedTempFile::new().unwrap(),
    );
    let test = "run::workers_form_a_group_with_no_setting_and_no_place_for_a_secret_file";
    let mut command = tensor_rpc(&["run", "-n", " 4", "--"]);
    command.arg(program).args(["--exact", test, "--nocapture"]);
    command
        .env("TEST_WORKER", "1")
        .env_remove("TENSOR_RPC_SECRET");
    let mut ended = Launch::of(command.env("XDG_CONFIG_HOME", home.path())).end();
    assert_eq!(ended.code, Some(0), "{}", ended.stderr);
    ended.lines.retain(|line| line.contains("heard"));
    let heard = ["[0] heard 1", "[1] heard 2", "[2] heard 3", "[3] heard 0"];
    assert_eq!(ended.lines, heard);
}

#[test]
fn workers_get_the_secret_that_status_would_use() {
    let home = tempfile::tempdir().unwrap();
    let mut command = tensor_rpc(&[
        "run",
        "-n",
        "1",
        "--",
        "sh",
        "-c",
        "echo ${TENSOR_RPC_SECRET-file}",
    ]);
    command
        .env_remove("TENSOR_RPC_SECRET")
        .env("XDG_CONFIG_HOME", home.path());
    assert_eq!(Launch::of(&mut command).end().lines, ["[0] file"]);
}

#[test]
fn each_line_carries_its_rank_and_keeps_to_its_stream() {
    let script = "echo w{rank} $LOCAL_RANK/$WORLD_SIZE; echo oops >&2; printf unfinished";
    let ended = shells(&["-n", "2"], script).end();
    let lines = [
        "[0] unfinished",
        "[0] w0 0/2",
        "[1] unfinished",
        "[1] w1 1/2",
    ];
    assert_eq!(ended.lines, lines);
    assert!(ended.stderr.contains("[0] oops\n") && ended.stderr.contains("[1] oops\n"));
    assert_eq!(ended.code, Some(0));
}

#[test]
fn a_flood_of_output_arrives_whole_and_unmixed() {
    let ended = shells(&["-n", "3"], "seq -f \"$RANK:%g\" 50000").end();
    let lines = (0..3).flat_map(|rank| (1..=50000).map(move |n| format!("[{rank}] {rank}:{n}")));
    let mut lines: Vec<_> = lines.collect();
    lines.sort();
    assert!(ended.lines == lines);
}

#[test]
fn the_first_failure_is_reported_and_stops_the_rest() {
    let fails_on_cue = "if [ $RANK = 1 ]; then trap 'exit 7' USR1; else trap '' USR1; fi;";
    let script = format!("trap '' USR1; sleep 600 & {fails_on_cue} echo $$ $!; wait");
    let mut launch = shells(&["-n", "3"], &script);
    let pids = read_families(&mut launch, 3);
    launch.signal(Signal::SIGUSR1);
    let ended = launch.end();
    assert_eq!(ended.code, Some(7));
    let report = ended.stderr.lines().last().unwrap();
    assert!(
        report.contains("rank 1") && report.contains("status: 7"),
        "{report}"
    );
    assert_all_die(&pids);
}

#[test]
fn a_signal_reaches_every_worker() {
    for (signal, name) in [(Signal::SIGTERM, "TERM"), (Signal::SIGINT, "INT")] {
        let script = format!("trap 'echo bye; exit 0' {name}; {FAMILY} wait");
        let mut launch = shells(&["-n", "2", "--grace", "10min"], &script);
        let pids = read_families(&mut launch, 2);
        launch.signal(signal);
        let ended = launch.end();
        assert_eq!(ended.lines, ["[0] bye", "[1] bye"]);
        assert_eq!(ended.code, Some(0));
        assert_all_die(&pids);
    }
}

#[test]
fn workers_that_will_not_end_are_killed_after_the_grace_or_a_second_signal() {
    let (term, hup) = (Signal::SIGTERM, Signal::SIGHUP);
    for (grace, signals) in [("50ms", &[term][..]), ("10min", &[term, hup])] {
        let script = format!("trap '' TERM HUP; {FAMILY} wait");
        let mut launch = shells(&["-n", "2", "--grace", grace], &script);
        let pids = read_families(&mut launch, 2);
        signals.iter().for_each(|&signal| launch.signal(signal));
        let ended = launch.end();
        assert_eq!(ended.code, Some(128 + 9));
        assert!(ended.stderr.contains("SIGKILL"), "{}", ended.stderr);
        assert_all_die(&pids);
    }
}

#[test]
fn no_orphan_is_left_by_workers_that_succeed_or_a_launcher_that_is_killed() {
    let mut launch = shells(&["-n", "2"], FAMILY);
    let pids = read_families(&mut launch, 2);
    assert_eq!(launch.end().code, Some(0));
    assert_all_die(&pids);

    let mut launch = shells(&["-n", "2"], &format!("{FAMILY} wait"));
    let pids = read_families(&mut launch, 2);
    launch.signal(Signal::SIGKILL);
    assert_all_die(&pids);
}

#[test]
fn bad_arguments_are_named() {
    assert_refused(&["run", "-n", "0", "--", "true"], &["--workers", "1 to"]);
    assert_refused(&["run", "-n", "2"], &["PROGRAM"]);
    assert_refused(&["run", "-n2", "--grace", "soon", "true"], &["500ms"]);
    let words = ["cannot start \"./absent\"", "No such file"];
    assert_refused(&["run", "-n", "2", "--", "./absent"], &words);
}

/// Runs `workers` shells with `script`, from a shell that has first run `set_up`.
fn shells_after(set_up: &str, workers: u32, script: &str) -> Launch {
    let line = format!("{set_up}; exec \"$0\" run -n {workers} -- sh -c \"$1\"");
    let program = env!("CARGO_BIN_EXE_tensor-rpc");
    Launch::of(Command::new("sh").args(["-c", &line, program, script]))
}

#[test]
fn under_nohup_a_hangup_ends_neither_the_command_nor_its_workers() {
    let script = "trap '' USR1; sleep 600 & trap 'exit 0' USR1; kill -HUP $$; echo alive; wait";
    let mut launch = shells_after("trap '' HUP", 1, script);
    assert_eq!(launch.line(), "[0] alive");
    launch.signal(Signal::SIGHUP);
    launch.signal(Signal::SIGUSR1);
    assert_eq!(launch.end().code, Some(0));
}

#[test]
fn running_out_of_descriptors_names_the_limit() {
    let ended = shells_after("ulimit -n 40", 40, "sleep 600").end();
    assert_eq!(ended.code, Some(1));
    assert!(ended.stderr.contains("ulimit -n"), "{}", ended.stderr);
}
