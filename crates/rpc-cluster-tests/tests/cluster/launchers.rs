//! One worker, unchanged, under the real torchrun and mpirun.

use std::{env, process::Command};

use rpc_core::{Agent, CallContext, WorkerId, function};
use rpc_testkit::reserve_port;

use crate::programs::{from_pytorch, output_of};

const WORKER: &str = "TEST_LAUNCHED";

#[function]
async fn id_of_callee(cx: CallContext) -> u32 {
    cx.info().id().0
}

/// In a launched process: joins with no setting of its own, and calls the next worker.
async fn works() -> bool {
    let Ok(crashes) = env::var(WORKER) else {
        return false;
    };
    let attempt = env::var("TORCHELASTIC_RESTART_COUNT").unwrap_or_default();
    let rank = env::var("RANK").or(env::var("OMPI_COMM_WORLD_RANK"));
    let rank: u32 = rank.unwrap().parse().unwrap();
    let crash_at = |place: &str| {
        if rank == 1 && crashes.contains(&format!("{place} {attempt}")) {
            std::process::exit(3);
        }
    };
    crash_at("before");
    let agent = Agent::builder(&format!("w{rank}")).join().await.unwrap();
    crash_at("after");
    assert_eq!(agent.info().id(), WorkerId(rank));
    let next = WorkerId((rank + 1) % agent.workers().len() as u32);
    let heard = agent.call(next, id_of_callee()).await.unwrap();
    agent.shutdown().await.unwrap();
    println!("<{attempt}:{rank} heard {heard}>");
    true
}

/// Has `launcher` run this test as its workers, and returns their reports.
async fn launch(mut launcher: Command, test: &str, crashes: &str, package: &str) -> Vec<String> {
    launcher.arg(env::current_exe().unwrap());
    launcher.args(["--exact", &format!("launchers::{test}"), "--nocapture"]);
    launcher.envs([(WORKER, crashes), ("TENSOR_RPC_SECRET", "the tests'")]);
    let printed = output_of(launcher, package).await;
    let reports = printed.split('<').skip(1);
    let reports = reports.filter_map(|rest| Some(rest.split_once('>')?.0.to_owned()));
    let mut reports: Vec<_> = reports.collect();
    reports.sort();
    reports
}

fn torchrun(options: &str) -> Command {
    let mut command = from_pytorch("torchrun");
    command.args(["--no-python", "--nproc-per-node", "3"]);
    command.args(options.split(' '));
    command
}

#[tokio::test]
async fn torchrun_starts_a_group_on_its_own_store() {
    if works().await {
        return;
    }
    let launcher = torchrun("--standalone --local-addr 127.0.0.1");
    let test = "torchrun_starts_a_group_on_its_own_store";
    let reports = launch(launcher, test, "never", "torch").await;
    assert_eq!(reports, ["0:0 heard 1", "0:1 heard 2", "0:2 heard 0"]);
}

#[tokio::test]
async fn torchrun_restarts_a_group_that_crashed_before_and_after_it_formed() {
    if works().await {
        return;
    }
    let port = reserve_port().port();
    let options = format!("--max-restarts 2 --master-addr 127.0.0.1 --master-port {port}");
    let test = "torchrun_restarts_a_group_that_crashed_before_and_after_it_formed";
    let reports = launch(torchrun(&options), test, "before 0, after 1", "torch").await;
    assert_eq!(reports, ["2:0 heard 1", "2:1 heard 2", "2:2 heard 0"]);
}

#[tokio::test]
async fn mpirun_gives_the_ranks() {
    if works().await {
        return;
    }
    let mut mpirun = Command::new("mpirun");
    mpirun.args(["--allow-run-as-root", "--oversubscribe", "-n", "3"]);
    // It would otherwise insist on finding ssh, and listen on every interface.
    mpirun.args(["--mca", "plm_rsh_agent", "false"]);
    mpirun.args(["--mca", "oob_tcp_if_include", "lo"]);
    let port = format!("MASTER_PORT={}", reserve_port().port());
    mpirun.args(["-x", "MASTER_ADDR=127.0.0.1", "-x", &port]);
    let reports = launch(mpirun, "mpirun_gives_the_ranks", "never", "openmpi-bin").await;
    assert_eq!(reports, [":0 heard 1", ":1 heard 2", ":2 heard 0"]);
}
