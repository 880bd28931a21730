//! Python workers on several hosts. Their rank 0 hosts PyTorch's store, and not ours.

use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;

use rpc_testkit::{Host, scenario};

use crate::clocks::with_clocks_off_by;
use crate::programs::{from_pytorch, output_of};

/// `launcher` is a command line that ends by executing its further arguments.
fn worker(host: &Host, launcher: &[String], rank: u32) -> Command {
    let [program, arguments @ ..] = host.entrance();
    let mut command = Command::new(program);
    command
        .args(arguments)
        .args(launcher)
        .arg(from_pytorch("python").get_program())
        .arg(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/cluster/python_worker.py"
        ))
        .envs([("MASTER_ADDR", "head"), ("MASTER_PORT", "29500")])
        .env("RANK", rank.to_string());
    command
}

/// Calls go both ways over TCP, and one times out.
async fn converse(mut caller: Command, callee: Command) {
    caller.arg("calls");
    let (link, _) = tokio::join!(output_of(caller, "torch"), output_of(callee, "torch"));
    assert_eq!(link, "tcp\n");
}

/// <https://github.com/pytorch/pytorch/issues/45196>
#[test]
fn rank_0_is_dialled_though_its_name_is_loopback_there_and_its_clock_a_year_behind() {
    scenario(async {
        let [a, b] = ["127.0.1.1 head", "10.77.0.1 head"].map(Host::new);
        a.connect(&["10.77.0.1/24"], &b, &["10.77.0.2/24"]);
        let ahead = with_clocks_off_by(365).await;
        converse(worker(&b, &ahead, 1), worker(&a, &[], 0)).await;
    });
}

#[test]
fn a_worker_with_only_ipv6_calls_and_serves_through_one_forwarded_port() {
    scenario(async {
        let [a, b] = ["fd77::1 head"; 2].map(Host::new);
        a.connect(&["10.77.0.1/24", "fd77::1/64"], &b, &["fd77::2/64"]);
        let connections = b.forward("[fd77::2]:17000", &b, "[::1]:7000");
        let mut hidden = worker(&b, &[], 1);
        hidden.env("TENSOR_RPC_BIND", "[::1]:7000");
        hidden.env("TENSOR_RPC_ADVERTISE", "[fd77::2]:17000");
        converse(worker(&a, &[], 0), hidden).await;
        assert_eq!(connections.load(SeqCst), 1);
    });
}
