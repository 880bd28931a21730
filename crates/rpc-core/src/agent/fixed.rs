//! Forming a fixed group: all meet on the roster, all check all device maps, and each opens its devices.

use std::sync::Arc;

use rpc_store::{Claim, PrefixStore, Roster};
use tokio::task::JoinSet;

use super::join::{Applicant, Seating, open_devices, wishes_of};
use crate::device::Assignment;
use crate::error::JoinError;

impl Applicant {
    pub(super) async fn meet_all(
        &self,
        store: Arc<dyn rpc_store::Store>,
        claim: Claim,
        is_host: bool,
    ) -> Result<Seating, JoinError> {
        let roster = Roster::join(&*store, &self.secret, claim, self.time_left()).await?;
        let assignments = self.agree_on_devices(&roster, store.clone()).await?;
        let mut doorman = JoinSet::new();
        if roster.own_id == 0 && !is_host {
            let (roster, secret) = (roster.clone(), self.secret.clone());
            doorman.spawn(async move {
                let error = roster.refuse_latecomers(&*store, &secret).await;
                tracing::debug!(%error, "the store is gone; calls go on without it");
            });
        }
        Ok(Seating {
            roster,
            assignments,
            doorman,
            elastic: None,
        })
    }

    /// Every worker's devices, by id. If any worker's cannot be used, all get that error.
    async fn agree_on_devices(
        &self,
        roster: &Roster,
        store: Arc<dyn rpc_store::Store>,
    ) -> Result<Vec<Assignment>, JoinError> {
        let members = roster.members.iter();
        let group: Vec<_> = members
            .map(|member| (member.name.as_str(), wishes_of(member)))
            .collect();
        let own = &roster.members[roster.own_id as usize];
        let all = Assignment::settle(&group, own.id as usize)?;
        if all.iter().all(|worker| worker.devices.is_empty()) {
            return Ok(all);
        }

        // A worker learns only from the roster that it is a target, so its news takes a second one.
        let problem = open_devices(all[own.id as usize].devices.clone()).await;
        let claim = Claim {
            name: own.name.clone(),
            id: Some(own.id),
            world_size: roster.members.len() as u32,
            incarnation: own.incarnation,
            contact: problem.unwrap_or_default().into(),
        };
        let prefix = format!("devices-{:x}", u128::from_le_bytes(roster.run));
        let reports = Roster::join(
            &PrefixStore::new(prefix, store),
            &self.secret,
            claim,
            self.time_left(),
        )
        .await?;
        match (reports.members.into_iter()).find(|member| !member.contact.is_empty()) {
            None => Ok(all),
            Some(member) => Err(JoinError::Devices {
                worker: member.name,
                problem: String::from_utf8_lossy(&member.contact).into_owned(),
            }),
        }
    }
}
