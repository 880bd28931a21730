//! What a `metrics` recorder is told.

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use rpc_core::{Call, CallContext, DType, Tensor, Transport, function};
use rpc_testkit::{Group, MIB, scenario, until};

#[function(name = "metrics.half")]
async fn half(x: Tensor) -> anyhow::Result<Tensor> {
    anyhow::ensure!(x.shape() != [0], "it is empty");
    Ok(Tensor::zeros(DType::U8, &[x.shape()[0] / 2])?)
}

fn bytes(len: usize) -> Tensor {
    Tensor::zeros(DType::U8, &[len]).unwrap()
}

/// The sum of the series of this name that have all these labels.
fn total(recorder: &PrometheusHandle, name: &str, labels: &[(&str, &str)]) -> f64 {
    let has_labels = |line: &&str| {
        let mut pairs = labels.iter().map(|(key, value)| format!("{key}={value:?}"));
        line.starts_with(&format!("tensor_rpc_{name}{{")) && pairs.all(|it| line.contains(&it))
    };
    let value = |line: &str| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
    recorder
        .render()
        .lines()
        .filter(has_labels)
        .map(value)
        .sum()
}

async fn counts_calls_errors_and_bytes(transport: Transport) {
    let recorder = PrometheusBuilder::new().install_recorder().unwrap();
    let group = Group::on(transport).driver(|it| it.metrics(true));
    let group = group.workers(["server"]).linked().await;
    for len in [8, 64 << 10, 16 * MIB] {
        group.call("server", half(bytes(len))).await.unwrap();
    }
    group.call("server", half(bytes(0))).await.unwrap_err();
    group.call("nobody", half(bytes(8))).await.unwrap_err();
    group
        .call("driver", Call::<()>::by_name("absent", ()))
        .await
        .unwrap_err();

    let of = |name, labels: &[_]| total(&recorder, name, labels);
    let made = [
        ("worker", "driver"),
        ("side", "caller"),
        ("function", "metrics.half"),
    ];
    assert_eq!(of("calls_total", &made), 5.0);
    assert_eq!(of("calls_total", &[("peer", "server")]), 4.0);
    assert_eq!(of("call_seconds_count", &made), 5.0);
    assert!(of("call_seconds_sum", &made) > 0.0);
    assert_eq!(of("errors_total", &made), 2.0);
    assert_eq!(
        of("errors_total", &[("kind", "failed"), ("peer", "server")]),
        1.0
    );
    assert_eq!(of("errors_total", &[("kind", "unknown_worker")]), 1.0);
    assert_eq!(
        of(
            "errors_total",
            &[("side", "callee"), ("function", "(unknown)")]
        ),
        1.0
    );

    let (link, sent) = (transport.to_string(), (16 * MIB + (64 << 10)) as f64);
    for (direction, least) in [("sent", sent), ("received", sent / 2.0)] {
        let labels = [
            ("peer", "server"),
            ("link", &link),
            ("direction", direction),
        ];
        let counted = total(&recorder, "link_bytes_total", &labels);
        assert!(
            (least..least + 1024.0).contains(&counted),
            "{direction}: {counted}"
        );
    }
}

#[test]
fn calls_errors_and_bytes_are_counted_over_shared_memory() {
    scenario(counts_calls_errors_and_bytes(Transport::SharedMemory));
}

#[test]
fn calls_errors_and_bytes_are_counted_over_tcp() {
    scenario(counts_calls_errors_and_bytes(Transport::Tcp));
}

#[function(name = "metrics.linger")]
async fn linger(cx: CallContext) {
    until("its caller to let go", || cx.deadline().is_none()).await;
}

#[test]
fn a_call_whose_result_is_given_up_is_no_error() {
    scenario(async {
        let recorder = PrometheusBuilder::new().install_recorder().unwrap();
        let group = Group::builder().driver(|it| it.metrics(true)).start().await;
        group.call("driver", linger()).detach();
        until("both sides", || total(&recorder, "calls_total", &[]) == 2.0).await;
        assert_eq!(total(&recorder, "errors_total", &[]), 0.0);
    });
}

#[test]
fn gauges_follow_memory_and_references() {
    scenario(async {
        let recorder = PrometheusBuilder::new().install_recorder().unwrap();
        let group = Group::on(Transport::Local).driver(|it| it.metrics(true));
        let group = group.workers(["server"]).linked().await;
        let server = group.local("server").unwrap();
        let value = server.remote("driver", half(bytes(8 * MIB)));
        let gauges = || {
            ["shared_values", "references", "pool_used_bytes"].map(|it| total(&recorder, it, &[]))
        };
        until("a value", || gauges() == [1.0, 1.0, (4 * MIB) as f64]).await;
        drop(value);
        until("its end", || gauges() == [0.0; 3]).await;
        assert_eq!(
            total(&recorder, "calls_total", &[("worker", "server")]),
            0.0,
            "its metrics are off"
        );
    });
}
