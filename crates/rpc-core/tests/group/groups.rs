//! Barriers, gathering, and calling many workers at once.

use std::time::Duration;

use anyhow::{Result, ensure};
use rpc_core::{CallContext, CallErrorKind, GroupError, RRef, Tensor, Transport, function};
use rpc_testkit::{Group, MIB, between_processes, event, on_every_link, pattern, settled};

const WORKERS: [&str; 3] = ["a", "b", "c"];

on_every_link!(
    repeated_rounds_with_random_delays_never_mix,
    all_gather_carries_tensors_and_references,
    a_timeout_names_who_is_missing_and_the_next_round_works,
    calling_a_group_gives_every_result_or_every_error,
    a_value_that_cannot_be_sent_costs_only_its_own_round,
);
between_processes!(
    a_death_names_who_is_missing,
    the_leader_may_stop_as_soon_as_its_barrier_ends
);

async fn quartet(transport: Transport) -> Group {
    Group::on(transport).workers(WORKERS).linked().await
}

/// Rounds of everyone, with rounds of "b" and "c" among them.
#[function]
async fn take_rounds(cx: CallContext, rounds: usize) -> Result<()> {
    let (own, everyone) = (cx.info().id().0 as usize, cx.everyone());
    for round in 0..rounds {
        let delay = (round * 7919 + own * 104_729) % 13;
        tokio::time::sleep(Duration::from_millis(delay.saturating_sub(9) as u64)).await;
        event::record(&format!("round {round}"));
        everyone.barrier().await?;
        ensure!(
            event::count(&format!("round {round}")) == 4,
            "a barrier let a worker through"
        );
        if own >= 2 && round % 3 == 0 {
            // Neither order nor repeats make another group.
            cx.group([cx.info().name(), "c", "b"])?.barrier().await?;
        }
        let (first, second) = (everyone.all_gather((round, own)), everyone.all_gather(own));
        ensure!(second.await?.into_values().eq([1, 2, 3, 0]));
        ensure!(
            first
                .await?
                .into_values()
                .eq([1, 2, 3, 0].map(|id| (round, id)))
        );
    }
    Ok(())
}

async fn repeated_rounds_with_random_delays_never_mix(transport: Transport) {
    let group = quartet(transport).await;
    group.everyone().call(|_| take_rounds(100)).await.unwrap();
    group.finish().await;
}

#[function]
fn swap_shards(cx: CallContext) -> Result<()> {
    let own = cx.info().id().0 as usize;
    let shard = (pattern::tensor(own * MIB, own), cx.rref(own));
    let all: std::collections::BTreeMap<_, (Tensor, RRef<usize>)> =
        cx.everyone().all_gather(shard).wait()?;
    ensure!(all.len() == 4);
    for (name, (tensor, id)) in all {
        ensure!(id.owner().name() == name);
        let id = id.fetch().wait()?;
        ensure!(pattern::matches(&tensor, id * MIB, id));
    }
    Ok(())
}

async fn all_gather_carries_tensors_and_references(transport: Transport) {
    let group = quartet(transport).await;
    group.everyone().call(|_| swap_shards()).await.unwrap();
    assert_eq!(settled(|| group.owned_values()).await, 0);
    group.finish().await;
}

/// The names of the missing, or none if the barrier held.
#[function]
async fn meet(cx: CallContext, members: Vec<String>) -> Result<Vec<String>> {
    let barrier = cx.group(members)?.barrier();
    event::record("waiting");
    Ok(missing(barrier.await))
}

fn missing(outcome: Result<(), GroupError>) -> Vec<String> {
    match outcome {
        Ok(()) => Vec::new(),
        Err(GroupError::Missing { workers, .. }) => workers
            .iter()
            .map(|worker| worker.name().to_owned())
            .collect(),
        Err(other) => panic!("{other}"),
    }
}

fn names(workers: &[&str]) -> Vec<String> {
    workers.iter().map(ToString::to_string).collect()
}

async fn a_timeout_names_who_is_missing_and_the_next_round_works(transport: Transport) {
    let group = quartet(transport).await;
    let everyone = names(&["driver", "a", "b", "c"]);
    let patient = group.call("a", meet(everyone.clone()));
    event::seen("waiting").await;
    let error = group
        .everyone()
        .timeout(Duration::from_secs(1))
        .barrier()
        .await
        .unwrap_err();
    assert!(
        error
            .to_string()
            .contains("\"b\" (id 2): it did not come within 1s"),
        "{error}"
    );
    assert_eq!(missing(Err(error)), ["b", "c"]);
    assert_eq!(patient.await.unwrap(), ["b", "c"]);
    let late = group
        .group(["b", "c"])
        .unwrap()
        .call(|_| meet(everyone.clone()));
    assert_eq!(late.await.unwrap(), [["b", "c"], ["b", "c"]]);
    let next = group.everyone().call(|_| meet(everyone.clone()));
    assert!(next.await.unwrap().concat().is_empty());
    // A deadline that is inherited names them too.
    let hurried = meet(names(&["a", "b"])).timeout(Duration::from_secs(3));
    assert_eq!(group.call("b", hurried).await.unwrap(), ["a"]);
    group.finish().await;
}

async fn a_death_names_who_is_missing(transport: Transport) {
    let group = quartet(transport).await;
    // "a" leads both rounds, and has no link to "c" yet.
    let waiting = group.call("b", meet(names(&WORKERS)));
    event::seen("waiting").await;
    group.process("c").kill();
    assert_eq!(waiting.await.unwrap(), ["c"]);
    let waiting = group.call("b", meet(names(&["a", "b"])));
    event::seen_times("waiting", 2).await;
    group.process("a").kill();
    assert_eq!(waiting.await.unwrap(), ["a"]);
    // A round ends at the first death that its leader learns of, so it must know of both beforehand.
    for dead in ["a", "c"] {
        group.call(dead, share(1)).await.unwrap_err();
    }
    assert_eq!(
        missing(group.everyone().no_timeout().barrier().await),
        ["a", "c"]
    );
}

#[function]
async fn share(cx: CallContext, of: u32) -> Result<u32> {
    of.checked_div(cx.info().id().0 % 2)
        .ok_or_else(|| anyhow::anyhow!("an even id"))
}

async fn calling_a_group_gives_every_result_or_every_error(transport: Transport) {
    let group = quartet(transport).await;
    let odd = group.group(["c", "a"]).unwrap();
    assert_eq!(
        odd.call(|worker| share(10 * worker.id().0)).wait(),
        Ok(vec![10, 30])
    );
    let Err(GroupError::Calls(errors)) = group.everyone().call(|_| share(1)).await else {
        panic!("two of them fail")
    };
    assert_eq!(
        errors.iter().map(|error| error.peer()).collect::<Vec<_>>(),
        ["driver", "b"]
    );
    let each = group
        .everyone()
        .call(|_| share(1))
        .into_iter()
        .map(|reply| reply.wait().ok());
    assert!(each.eq([None, Some(1), None, Some(1)]));
    assert_eq!(
        group.group(["a", "z"]).unwrap_err(),
        GroupError::UnknownWorker("z".into())
    );
    assert!(matches!(
        odd.barrier().await,
        Err(GroupError::NotAMember(_))
    ));
    let with_a = group.group(["driver", "a"]).unwrap();
    let (mistyped, _) = tokio::join!(
        with_a.all_gather("text".to_owned()),
        group.call("a", gather_step(1))
    );
    assert!(
        matches!(mistyped, Err(GroupError::Calls(errors)) if matches!(errors[0].kind(), CallErrorKind::BadReply(_)))
    );
    group.finish().await;
}

#[function]
async fn gather_step(cx: CallContext, step: u32) -> Result<Vec<u32>> {
    Ok(cx
        .group(["driver", "a"])?
        .all_gather(step)
        .await?
        .into_values()
        .collect())
}

#[derive(serde::Deserialize)]
struct Unwritable;

impl serde::Serialize for Unwritable {
    fn serialize<S: serde::Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
        Err(serde::ser::Error::custom("no"))
    }
}

async fn a_value_that_cannot_be_sent_costs_only_its_own_round(transport: Transport) {
    let group = quartet(transport).await;
    let both = group.group(["driver", "a"]).unwrap();
    assert!(both.all_gather(Unwritable).await.is_err());
    let first = group
        .call("a", gather_step(1).timeout(Duration::from_secs(1)))
        .await;
    assert!(first.is_err());
    let (own, other) = tokio::join!(both.all_gather(2u32), group.call("a", gather_step(2)));
    assert!(own.unwrap().into_values().eq([2, 2]) && other == Ok(vec![2, 2]));
}

#[function]
async fn meet_and_tell(cx: CallContext) -> Result<()> {
    let barrier = cx.everyone().barrier();
    event::record("waiting");
    event::record(&format!("missing {:?}", missing(barrier.await)));
    Ok(())
}

async fn the_leader_may_stop_as_soon_as_its_barrier_ends(transport: Transport) {
    let group = quartet(transport).await;
    let others = group.group(WORKERS).unwrap();
    others
        .call(|_| meet_and_tell().detached())
        .into_iter()
        .for_each(|reply| reply.detach());
    event::seen_times("waiting", 3).await;
    group.everyone().barrier().await.unwrap();
    group.shutdown_now().await;
    event::seen_times("missing []", 3).await;
}
