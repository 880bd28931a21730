//! Invariant 1: a call ends once, in a reply or a typed error, and never runs twice.

use std::time::Duration;
use std::{fmt, io};

use rpc_core::{CallContext, CallError, CallErrorKind, Transport, function};
use rpc_testkit::{Group, Worker, event, fails, pair, pattern, scenario, settled};

use crate::functions::{Gate, assert_recovers, note_with, proxied_pair, refuse, wait_at};

/// Panics unless `error` names its peer and function, and says whether the function may have run.
#[track_caller]
pub(crate) fn assert_describes(error: &CallError, peer: &str, function: &str, may_have_run: bool) {
    let facts = (error.peer(), error.function(), error.may_have_run());
    assert_eq!(facts, (peer, function, may_have_run), "{error}");
    let text = error.to_string();
    assert!(text.contains(peer) && text.contains(function), "{text}");
}

#[test]
fn a_crash_a_cut_a_timeout_and_a_failing_handler_are_four_different_errors() {
    scenario(async {
        let builder = Group::on(Transport::Tcp).workers(["doomed"]);
        let group = builder
            .worker(Worker::named("server").proxied())
            .linked()
            .await;

        let error = fails!(
            group.call("server", refuse()).await,
            CallErrorKind::Failed(_)
        );
        assert_describes(&error, "server", "refuse", true);

        let call = wait_at("shut".into()).timeout(Duration::from_millis(500));
        let error = fails!(group.call("server", call).await, CallErrorKind::TimedOut);
        assert_describes(&error, "server", "wait_at", true);

        let reply = Gate("cut").hold(&group, "server").await;
        group.proxy.cut().await;
        let error = fails!(reply.await, CallErrorKind::LinkBroken(_));
        assert_describes(&error, "server", "wait_at", true);

        let reply = Gate("crash").hold(&group, "doomed").await;
        group.process("doomed").kill();
        let error = fails!(reply.await, CallErrorKind::PeerDead(_));
        assert_describes(&error, "doomed", "wait_at", true);
    });
}

/// An error that no caller could rebuild, since it cannot be serialized.
#[derive(Debug)]
struct Checkpoint(io::Error);

impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("cannot load the checkpoint")
    }
}

impl std::error::Error for Checkpoint {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.0)
    }
}

#[function]
fn load_checkpoint() -> Result<(), Checkpoint> {
    Err(Checkpoint(io::Error::other("sector 7 is unreadable")))
}

#[function]
async fn load_at_caller(cx: CallContext) -> Result<(), CallError> {
    cx.call(cx.caller(), load_checkpoint()).await
}

#[test]
fn a_remote_error_keeps_its_text_and_origin_through_nested_calls() {
    scenario(async {
        let group = pair(Transport::SharedMemory).await;
        let outcome = group.call("server", load_at_caller()).await;
        let text = fails!(outcome, CallErrorKind::Failed(_)).to_string();
        for part in [
            "driver",
            "load_checkpoint",
            "cannot load the checkpoint",
            "sector 7",
        ] {
            assert!(text.contains(part), "no {part:?} in {text:?}");
        }
    });
}

#[test]
fn no_call_runs_twice_or_hangs_however_often_its_link_is_cut() {
    scenario(async {
        let group = proxied_pair().linked().await;
        let mut outcomes = Vec::new();
        for round in 0..20 {
            let held = Gate("gate").hold(&group, "server").await;
            let mut replies = Vec::new();
            for n in 0..30 {
                let name = format!("call {round}.{n}");
                let load = pattern::tensor([8, 30_000, 2_000_000][n % 3], 0);
                replies.push((name.clone(), group.call("server", note_with(name, load))));
                if n == round {
                    group.proxy.cut().await;
                }
            }
            fails!(held.await, CallErrorKind::LinkBroken(_));
            for (name, reply) in replies {
                outcomes.push((name, reply.await));
            }
            assert_recovers(&group, "server").await;
        }
        assert_eq!(settled(|| Gate("gate").arrivals()).await, 20);
        for (name, outcome) in outcomes {
            let runs = match outcome {
                Ok(()) => 1..=1,
                failed => {
                    0..=fails!(failed, CallErrorKind::LinkBroken(_))
                        .may_have_run()
                        .into()
                }
            };
            assert!(
                runs.contains(&event::count(&name)),
                "{name} should run {runs:?} times"
            );
        }
        Gate("gate").open();
        group.finish().await;
    });
}
