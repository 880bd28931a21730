//! `TENSOR_RPC_TRACE` and `tensor-rpc trace`.

use std::fs;
use std::path::Path;

use rpc_core::{DType, Tensor};
use rpc_testkit::{Group, MIB, Worker, event, scenario, until};
use serde_json::Value;

use crate::launch::{assert_has, beside, printed};
use crate::work::{hang, nap, refuse, relay};

async fn traced(folder: &Path, names: &[&str]) -> Group {
    let worker = |name| Worker::named(name).set("TENSOR_RPC_TRACE", folder.display());
    let workers = names
        .iter()
        .map(|name| worker(name).set("TENSOR_RPC_HANDLER_THREADS", 1));
    let group = Group::builder().driver(|it| it.trace(folder));
    workers
        .fold(group, |group, worker| group.worker(worker))
        .start()
        .await
}

/// What the command printed, and the timeline's events.
fn merge(folder: &Path, options: &[&str]) -> (String, Vec<Value>) {
    let (code, text) = printed(beside(&["trace"]).arg(folder).args(options));
    assert_eq!(code, Some(0), "{text}");
    let mut timeline: Value =
        serde_json::from_slice(&fs::read(folder.join("timeline.json")).unwrap()).unwrap();
    (
        text,
        serde_json::from_value(timeline["traceEvents"].take()).unwrap(),
    )
}

fn span(event: &Value) -> (f64, f64) {
    let start = event["ts"].as_f64().unwrap();
    (start, start + event["dur"].as_f64().unwrap_or(0.0))
}

fn is_within(inner: &Value, outer: &Value) -> bool {
    let ((start, end), (first, last)) = (span(inner), span(outer));
    let is_same_lane = (&inner["pid"], &inner["tid"]) == (&outer["pid"], &outer["tid"]);
    is_same_lane && first <= start && end <= last + 1e-3
}

fn slices<'a>(events: &'a [Value], side: &str, name: &str) -> Vec<&'a Value> {
    events
        .iter()
        .filter(|it| it["cat"] == side && it["name"] == name)
        .collect()
}

fn millis_in(events: &[Value], call: &Value, phase: &str) -> f64 {
    let phases = slices(events, "phase", phase)
        .into_iter()
        .filter(|it| is_within(it, call));
    phases.map(|it| it["dur"].as_f64().unwrap() / 1e3).sum()
}

fn has_arrow(events: &[Value], from: &Value, to: &Value) -> bool {
    let ends = |kind, slice| {
        events
            .iter()
            .filter(move |it| it["ph"] == kind && is_within(it, slice))
    };
    ends("s", from).any(|start| ends("f", to).any(|end| start["id"] == end["id"]))
}

#[test]
fn a_timeline_has_arrows_and_splits_each_call_into_queue_transfer_and_handler() {
    scenario(async {
        let folder = tempfile::tempdir().unwrap();
        let folder = &folder.path().join("made on demand");
        let group = traced(folder, &["a", "b"]).await;
        let x = Tensor::zeros(DType::F32, &[MIB, 4]).unwrap();
        group.call("a", relay("b".into(), x, 100)).await.unwrap();
        let small = || group.call("a", nap(Tensor::scalar(1u8), 200));
        tokio::try_join!(small(), small()).unwrap();
        group
            .call("b", refuse("say \"no\"\n".into()))
            .await
            .unwrap_err();
        group.finish().await;

        let (text, events) = merge(folder, &[]);
        assert_has(&text, &["5 calls of 3 workers"]);
        assert_has(&text, &["nap", "3", "0"]);
        let names = events.iter().filter(|it| it["name"] == "process_name");
        assert!(names.map(|it| &it["args"]["name"]).eq(["driver", "a", "b"]));

        let [made, served] = ["caller", "callee"].map(|side| slices(&events, side, "relay")[0]);
        let [inner_made, inner_served] =
            ["caller", "callee"].map(|side| slices(&events, side, "nap")[0]);
        assert_eq!(made["args"]["tensors"], "[Tensor(f32[1048576, 4], cpu)]");
        assert_eq!(
            [
                &made["pid"],
                &served["pid"],
                &inner_made["pid"],
                &inner_served["pid"]
            ],
            [1, 2, 2, 3]
        );
        assert!(has_arrow(&events, made, served));
        assert!(has_arrow(&events, served, inner_made));
        assert!(has_arrow(&events, inner_made, inner_served));
        assert!(!has_arrow(&events, made, inner_served));
        let phases = ["queue", "transfer", "handler"].map(|it| millis_in(&events, inner_made, it));
        assert!(
            phases[0] > 0.0 && phases[1] > 0.0 && phases[2] >= 100.0,
            "{phases:?}"
        );
        assert!(
            (phases.iter().sum::<f64>() - inner_made["dur"].as_f64().unwrap() / 1e3).abs() < 1e-3
        );

        // There is one thread for both, so the second waits for the first.
        let rivals = &slices(&events, "callee", "nap")[1..];
        assert_ne!(rivals[0]["tid"], rivals[1]["tid"]);
        let [first, second] = [0, 1].map(|it| millis_in(&events, rivals[it], "queue"));
        assert!(second > first + 50.0, "{first} {second}");
        let failed = slices(&events, "callee", "refuse (failed)")[0];
        assert_eq!(failed["args"]["error"], "the handler failed: say \"no\"\n");
    });
}

#[test]
fn a_killed_worker_leaves_its_unfinished_calls_and_only_the_latest_run_is_merged() {
    scenario(async {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        traced(folder, &["earlier"]).await.finish().await;
        let group = traced(folder, &["server"]).await;
        let _stuck = group.call("server", hang());
        event::seen("hanging").await;
        let is_shown = |side| slices(&merge(folder, &[]).1, side, "hang (unfinished)").len() == 1;
        until("the records", || is_shown("caller") && is_shown("callee")).await;
        let lasted = || span(slices(&merge(folder, &[]).1, "callee", "hang (unfinished)")[0]);
        until(
            "a second of it",
            || matches!(lasted(), (start, end) if end - start > 1e6),
        )
        .await;
        group.process("server").kill();
        assert!(is_shown("callee"));

        fs::write(folder.join("other.trace"), "not ours").unwrap();
        let text = merge(folder, &[]).0;
        assert_has(&text, &["other.trace", "not a worker's trace"]);
        assert_has(&text, &["2 files of other runs", "--all"]);
        assert_has(&merge(folder, &["--all"]).0, &["of 4 workers"]);
    });
}

#[test]
fn a_folder_that_cannot_be_used_is_named() {
    scenario(async {
        let folder = tempfile::tempdir().unwrap();
        let (code, text) = printed(beside(&["trace"]).arg(folder.path()));
        assert!(
            code == Some(1) && text.contains("TENSOR_RPC_TRACE="),
            "{text}"
        );
        let file = folder.path().join("file");
        fs::write(&file, "").unwrap();
        assert_has(
            &printed(beside(&["trace"]).arg(&file)).1,
            &["cannot read the folder"],
        );
        let error = rpc_core::Agent::builder("a")
            .trace(&file)
            .join()
            .await
            .unwrap_err();
        assert_has(
            &error.to_string(),
            &["TENSOR_RPC_TRACE", file.to_str().unwrap()],
        );
    });
}
