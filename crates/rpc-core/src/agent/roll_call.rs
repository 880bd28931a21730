//! Which of the members that a newcomer finds in an elastic roster are really there.
//!
//! Members report each other's deaths, so the roster is true while any of them lives. A job that died whole
//! leaves its members behind, and they are then the oldest. So the oldest is asked to answer through the
//! store. If it does not, all are, and each counts only once it has.

use std::collections::BTreeSet;
use std::time::Duration;

use rpc_store::{ElasticRoster, Status};

use crate::call::Hub;
use crate::id::Seat;

/// How long a join waits for the oldest member, and then for the others: until the roster has been quiet for
/// the first time, since an answer competes with every other record, and at most for the second. Later
/// answers still count.
pub(super) const PATIENCE: [Duration; 2] = [Duration::from_millis(400), Duration::from_secs(15)];

pub(super) struct RollCall {
    /// The earlier members that have shown no sign of life yet.
    unheard: BTreeSet<u32>,
    /// The first of them, whose answer counts for all.
    oldest: Option<u32>,
    /// The roster's position when this worker came.
    pub(super) since: u64,
}

impl RollCall {
    pub(super) fn new(roster: &ElasticRoster, own: Seat) -> Self {
        let earlier = roster.living().take_while(|&(seat, _)| seat < own.0);
        let members = earlier.filter(|(_, status)| **status != Status::Applying);
        let unheard: BTreeSet<_> = members.map(|(seat, _)| seat).collect();
        Self {
            oldest: unheard.first().copied(),
            unheard,
            since: roster.position(),
        }
    }

    pub(super) fn awaits(&self, seat: u32) -> bool {
        self.unheard.contains(&seat)
    }

    /// The oldest first.
    pub(super) fn unheard(&self) -> impl Iterator<Item = u32> {
        self.unheard.iter().copied()
    }

    /// Whether one of them has a link to this worker, which is as good as an answer.
    pub(super) fn has_visitor(&self, hub: &Hub) -> bool {
        (self.unheard.iter()).any(|&seat| hub.was_ever_linked(Seat(seat)))
    }

    /// Admits those that are beyond doubt, and forgets those that are gone.
    pub(super) fn settle(&mut self, roster: &ElasticRoster, hub: &Hub) {
        let is_known =
            |seat| !roster.owes_answer(seat, self.since) || hub.was_ever_linked(Seat(seat));
        let is_true = (self.oldest).is_some_and(|seat| roster.is_living(seat) && is_known(seat));
        let is_settled = |&seat: &u32| is_true || is_known(seat);
        for seat in self.unheard.extract_if(.., is_settled) {
            if roster.is_living(seat) {
                hub.admit(Seat(seat));
            }
        }
    }
}
