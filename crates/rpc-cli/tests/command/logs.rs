//! `TENSOR_RPC_LOG`, in workers that have no subscriber of their own.

use std::env;

use rpc_core::{Agent, Tensor};

use crate::launch::{assert_has, printed, tensor_rpc};
use crate::work::{refuse, relay};

/// w0 calls w1, which calls w2. `levels` has a level for each.
async fn logs(test: &str, levels: &str) -> Option<String> {
    if env::var_os("TEST_WORKER").is_none() {
        let script = format!(
            "set -- {levels}; shift $RANK; TENSOR_RPC_LOG=$1 exec \"$0\" --exact logs::{test} --nocapture"
        );
        let mut command = tensor_rpc(&["run", "-n", "3", "--", "sh", "-c", &script]);
        let (code, text) = printed(
            command
                .arg(env::current_exe().unwrap())
                .env("TEST_WORKER", "1"),
        );
        assert_eq!(code, Some(0), "{text}");
        return Some(text);
    }
    let name = format!("w{}", env::var("RANK").unwrap());
    let agent = Agent::builder(&name).join().await.unwrap();
    if name == "w0" {
        let x = Tensor::from_vec(vec![987_654_321u32, 2], &[2]).unwrap();
        agent.call("w1", relay("w2".into(), x, 0)).await.unwrap();
        agent
            .call("w1", refuse("one\ntwo".into()).detached())
            .await
            .unwrap_err();
    }
    agent.shutdown().await.unwrap();
    None
}

fn field<'a>(text: &'a str, marker: &str, name: &str) -> &'a str {
    let line = text
        .lines()
        .find(|line| line.contains(marker))
        .unwrap_or_else(|| panic!("{marker}: {text}"));
    &line.rsplit_once(&format!(" {name}=")).unwrap().1[..16]
}

#[tokio::test]
async fn spans_follow_a_call_through_nested_ones_and_show_no_contents() {
    let test = "spans_follow_a_call_through_nested_ones_and_show_no_contents";
    let Some(text) = logs(test, "debug Debug DEBUG").await else {
        return;
    };
    let spans = [
        r#"call{worker="w0" to="w1" function="relay""#,
        r#"serve{worker="w1" from="w0" function="relay""#,
        r#"}:call{worker="w1" to="w2" function="nap""#,
        r#"serve{worker="w2" from="w1" function="nap""#,
    ];
    let (traces, ids) = ["trace", "id"]
        .map(|name| spans.map(|span| field(&text, span, name)))
        .into();
    assert_eq!(traces, [ids[0]; 4]);
    assert!(
        ids[0] == ids[1] && ids[1] != ids[2] && ids[2] == ids[3],
        "{ids:?}"
    );
    assert_has(&text, &[spans[3], "napping"]);
    assert_has(&text, &[spans[0], "returned", "Tensor(u32[2], cpu)"]);
    assert!(!text.contains("987654321"));
}

#[tokio::test]
async fn each_line_has_its_worker_and_a_quiet_one_passes_the_trace_on() {
    let test = "each_line_has_its_worker_and_a_quiet_one_passes_the_trace_on";
    let Some(text) = logs(test, "debug info debug").await else {
        return;
    };
    assert_eq!(
        field(&text, "calling", "trace"),
        field(&text, "napping", "trace")
    );
    assert_has(&text, &[r#"worker{name="w1"}"#, "relaying"]);
    assert_has(
        &text,
        &[
            r#"worker{name="w1"}"#,
            "a detached call failed",
            r"one\ntwo",
        ],
    );
    assert!(
        !text.contains("[1] two") && !text.contains(r#"worker="w1""#),
        "{text}"
    );
}
