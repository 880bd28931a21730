//! The leader's side of a barrier or an all-gather: it holds each member's call until all have come.
//!
//! Each member counts its rounds with one set of workers, so a round never mixes with the next. A round
//! ends once, the same way for all: a member that comes after a timeout gets that timeout too.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::state;
use crate::call::{CallContext, Hub};
use crate::function;
use crate::id::Seat;
use crate::wire::Sealed;

/// The members in the order of their ids, how many rounds they have had, and whether
/// this one is a barrier. Rounds of different kinds never meet.
type Key = (Vec<Seat>, u64, bool);

/// Each member's value, by id, or else the members that are missing and why.
pub(super) type Verdict = Result<Arc<[Sealed]>, Vec<Absence>>;

/// A member's place among the members, and why it is missing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Absence(pub(super) usize, pub(super) String);

#[derive(Default)]
pub(super) struct Rounds {
    /// As a member: the number of its next round with each set of workers.
    numbers: Mutex<BTreeMap<Vec<Seat>, u64>>,
    /// As a leader: the rounds that some live member has yet to come to.
    open: Mutex<BTreeMap<Key, Round>>,
}

#[derive(Default)]
struct Round {
    /// The members that have come, by their places. Their values are dropped once there is a verdict.
    values: BTreeMap<usize, Option<Sealed>>,
    verdict: watch::Sender<Option<Verdict>>,
    /// The calls of the members but the leader.
    others: Arc<Mutex<Vec<CallContext>>>,
}

impl Rounds {
    pub(super) fn next_number(&self, members: &[Seat]) -> u64 {
        let mut numbers = self.numbers.lock();
        let number = numbers.entry(members.to_vec()).or_default();
        std::mem::replace(number, *number + 1)
    }

    pub(super) fn clear(&self) {
        self.open.lock().clear();
    }

    /// Gives a round its verdict if one is due, and forgets it once no member can come any more.
    fn review(&self, hub: &Hub, key: &Key, timed_out: Option<&str>) {
        let mut open = self.open.lock();
        let Some(Round {
            values, verdict, ..
        }) = open.get_mut(key)
        else {
            return;
        };
        let missing = (0..key.0.len()).filter(|place| !values.contains_key(place));
        let (gone, late): (Vec<_>, Vec<_>) = missing
            .map(|place| (place, hub.standing(key.0[place]).refusal()))
            .partition(|(_, refusal)| refusal.is_some());
        let late = late
            .iter()
            .map(|&(place, _)| Some(Absence(place, timed_out?.to_owned())));
        let mut absences: Vec<_> = gone
            .into_iter()
            .filter_map(|(place, why)| Some(Absence(place, why?.to_string())))
            .collect();
        let none_can_come = late.len() == 0;
        absences.extend(late.flatten());
        if verdict.borrow().is_none() && (none_can_come || !absences.is_empty()) {
            let values = values.values_mut().filter_map(Option::take).collect();
            verdict.send_replace(Some(if absences.is_empty() {
                Ok(values)
            } else {
                Err(absences)
            }));
        }
        if none_can_come {
            open.remove(key);
        }
    }
}

#[function(name = "Group.gather")]
pub(super) async fn gather(
    cx: CallContext,
    members: Vec<Seat>,
    (number, is_barrier): (u64, bool),
    patience: Option<Duration>,
    value: Sealed,
) -> Result<Verdict, String> {
    let (hub, key, caller) = (
        cx.origin().hub,
        (members, number, is_barrier),
        cx.caller_seat(),
    );
    let place = key.0.iter().position(|&member| member == caller);
    let place = place.ok_or("the caller is not among the members")?;
    cx.leave_user_runtime();
    let rounds = state::<Rounds>(hub);
    let is_leader = caller == hub.own_seat();
    let others;
    let (mut verdict, is_first, is_last) = {
        let mut open = rounds.open.lock();
        let round = open.entry(key.clone()).or_default();
        let is_open = round.verdict.borrow().is_none();
        round.values.insert(place, is_open.then_some(value));
        others = round.others.clone();
        others.lock().extend((!is_leader).then(|| cx.clone()));
        let count = round.values.len();
        (
            round.verdict.subscribe(),
            count == 1,
            count == key.0.len() || !is_open,
        )
    };
    if is_last {
        rounds.review(hub, &key, None);
    } else if is_first {
        hub.runtime()
            .spawn(watch_for_deaths(hub.clone(), key.clone(), verdict.clone()));
    }
    let timeout = async {
        match patience {
            Some(patience) => hub.sleep(patience).await,
            None => std::future::pending().await,
        }
    };
    tokio::select! {
        biased;
        _ = verdict.wait_for(Option::is_some) => {}
        () = timeout => rounds.review(hub, &key, Some(&format!("it did not come within {:?}", patience.unwrap_or_default()))),
        () = super::shortly_before_deadline(&cx) => rounds.review(hub, &key, Some("it did not come before the deadline")),
    }
    // The leader hears last, since it may stop at once.
    while is_leader && !others.lock().iter().all(CallContext::answer_has_left) {
        tokio::task::yield_now().await;
    }
    let verdict = verdict.borrow().clone();
    verdict.ok_or_else(|| "the leader has shut down".to_owned())
}

async fn watch_for_deaths(hub: Arc<Hub>, key: Key, mut verdict: watch::Receiver<Option<Verdict>>) {
    // Only a link tells of a death.
    key.0.iter().for_each(|&member| _ = hub.keep_linked(member));
    loop {
        let changed = hub.changed.notified();
        state::<Rounds>(&hub).review(&hub, &key, None);
        tokio::select! {
            biased;
            _ = verdict.wait_for(Option::is_some) => return,
            () = changed => {}
        }
    }
}
