//! Workers that arrive after the verdict on their group.
//!
//! In the store alone such a worker looks like the first of the next group, which must be let
//! in. Each function here supplies the evidence that tells the two apart in one situation.

use std::{
    convert::Infallible,
    future::pending,
    time::{Duration, SystemTime},
};

use super::{
    Roster,
    board::{Board, UNLIMITED},
    record::{Clash, Entry, Nonce, Outcome, Round, Verdict},
};
use crate::{Secret, Store, StoreError, nonce};

const ONE_GROUP: &str = "one-group";
/// How long after a clash an unknown worker is taken for a straggler of the failed attempt.
const CLASH_MEMORY_SECS: u64 = 60;
/// How long such a worker waits for a sign that the group is trying again.
const RETRY_GRACE: Duration = Duration::from_secs(2);

pub(super) fn unix_time() -> u64 {
    let elapsed = SystemTime::UNIX_EPOCH.elapsed();
    elapsed.unwrap_or_default().as_secs()
}

/// Marks a store that closes with its group, so that its first verdict is final.
pub(crate) async fn reserve_for_one_group(
    store: &dyn Store,
    secret: &Secret,
) -> Result<(), StoreError> {
    let key = Board::new(store, secret).key(ONE_GROUP);
    store.set(&key, b"1").await
}

async fn serves_one_group(board: &Board<'_>) -> Result<bool, StoreError> {
    board.store.check(&[&board.key(ONE_GROUP)]).await
}

/// The verdict on the store's only group, if it has one and that has been given.
pub(super) async fn final_verdict(
    board: &Board<'_>,
    round: &Round,
) -> Result<Option<Verdict>, StoreError> {
    Ok(match &round.verdict {
        Some(verdict) if serves_one_group(board).await? => Some(verdict.clone()),
        _ => None,
    })
}

/// Notes that `me` has heard of a clash. The store's host then waits for the rest to hear,
/// since the news ends with it; the caller bounds that wait.
pub(super) async fn acknowledge(
    board: &Board<'_>,
    verdict: &Verdict,
    me: &Entry,
) -> Result<(), StoreError> {
    let Outcome::Failed(clash, _) = &verdict.outcome else {
        return Ok(());
    };
    let all_told = board.run_key(&verdict.run, "all-told");
    if count_as_told(board, &verdict.run, clash, me).await? <= 0 {
        board.store.set(&all_told, b"1").await?;
    } else if me.who.id == Some(0) && serves_one_group(board).await? {
        board.store.wait(&[&all_told], UNLIMITED).await?;
    }
    Ok(())
}

/// Returns how many more workers the failed attempt expected; below zero if `me` is one too many.
async fn count_as_told(
    board: &Board<'_>,
    run: &Nonce,
    clash: &Clash,
    me: &Entry,
) -> Result<i64, StoreError> {
    board.store.set(&told_key(board, run, me), b"1").await?;
    let told = board.store.add(&board.run_key(run, "told"), 1).await?;
    let expected = clash.first.world_size.max(clash.second.world_size);
    Ok(i64::from(expected).saturating_sub(told))
}

fn told_key(board: &Board<'_>, run: &Nonce, me: &Entry) -> String {
    let id = me.who.id.map_or(-1, i64::from);
    board.run_key(run, &format!("told/{}/{id}", me.who.name))
}

/// Resolves, to the clash, only if `me` is a straggler of an attempt that has just failed: the
/// attempt was short of workers, `me` was not among them, and none of them has come back.
pub(super) async fn missed_clash(
    board: &Board<'_>,
    last: Option<Verdict>,
    me: &Entry,
) -> Result<Clash, StoreError> {
    if let Some(Verdict { run, outcome }) = last
        && let Outcome::Failed(clash, found_at) = outcome
        && unix_time().abs_diff(found_at) <= CLASH_MEMORY_SECS
    {
        let retried = board.run_key(&run, "retried");
        if board.store.check(&[&told_key(board, &run, me)]).await? {
            board.store.set(&retried, b"1").await?;
        } else {
            tokio::time::sleep(RETRY_GRACE).await;
            if !board.store.check(&[&retried]).await?
                && count_as_told(board, &run, &clash, me).await? >= 0
            {
                return Ok(clash);
            }
        }
    }
    pending().await
}

impl Roster {
    /// Refuses every worker that tries to join on `store`, for as long as this future is polled.
    ///
    /// On a store that outlives groups, one member runs this so that a surplus worker fails at
    /// once, and not at its timeout. Drop it before any member may start the next group. It
    /// ends only if the store fails.
    pub async fn refuse_latecomers(&self, store: &dyn Store, secret: &Secret) -> StoreError {
        let Err(error) = refuse(&Board::new(store, secret), &self.run).await;
        error
    }
}

async fn refuse(board: &Board<'_>, run: &Nonce) -> Result<Infallible, StoreError> {
    let formed = Round {
        run: *run,
        witnesses: Vec::new(),
        verdict: None,
    };
    let Some(mut round) = board.next_round(&formed).await? else {
        return pending().await;
    };
    let Some(Verdict { outcome, .. }) = round.verdict.clone() else {
        return pending().await;
    };
    loop {
        // A worker whose round ends in a group without it knows that it is surplus.
        let first_claim = board.run_key(&round.run, "size");
        board.store.wait(&[&first_claim], UNLIMITED).await?;
        let refusal = round.decide(outcome.clone(), nonce());
        round = board.end(&round, &refusal).await?;
    }
}
