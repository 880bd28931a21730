//! Reading who is on a store's roster, without entering it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::board::{Board, ELASTIC, HEAD};
use super::record::{Outcome, Verdict};
use super::{Attendance, Change, ElasticRoster, MAX_WORLD_SIZE, Member, rules};
use crate::{Secret, Store, StoreError};

/// What a store knows of the groups that have one secret.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Survey {
    /// The members of the last fixed group that formed, and those of the elastic one. They may have ended.
    pub groups: Vec<Vec<Member>>,
    /// Who waits for a group to form, if anybody does.
    pub forming: Option<Attendance>,
    /// Whether the store has been used, but only with other secrets.
    pub is_foreign: bool,
}

impl Survey {
    /// Reads `store`. No worker notices. It has no time limit of its own.
    pub async fn of(store: Arc<dyn Store>, secret: &Secret) -> Result<Self, StoreError> {
        let (board, mut survey) = (Board::new(&*store, secret), Self::default());
        let has_rounds = store.check(&[&board.key(HEAD)]).await?;
        let has_log = store.check(&[&board.key(ELASTIC)]).await?;
        survey.is_foreign = !has_rounds && !has_log && board.is_used().await?;
        if has_rounds {
            let round = board.open_round(Vec::new()).await?;
            if let Some(Verdict {
                outcome: Outcome::Formed(entries),
                ..
            }) = &round.verdict
            {
                survey.groups.push(rules::members(entries));
            }
            let entries = board.entries(&round, MAX_WORLD_SIZE).await?;
            if let Some(first) = entries.first() {
                let (size, other_secret) = (first.who.world_size, board.has_mixed_secrets().await?);
                survey.forming = Some(Attendance::new(size, entries, other_secret));
            }
        }
        if has_log {
            let mut roster = ElasticRoster::open(store.clone(), secret).await?;
            let seated =
                std::iter::from_fn(|| roster.next_change()).filter_map(|change| match change {
                    Change::Seated(member) => Some(member),
                    Change::Became(..) => None,
                });
            let mut members: BTreeMap<u32, _> = (0..).zip(seated).collect();
            members.retain(|&seat, _| roster.is_living(seat));
            if !members.is_empty() {
                survey.groups.push(members.into_values().collect());
            }
        }
        Ok(survey)
    }
}
