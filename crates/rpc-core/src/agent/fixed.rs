//! Forming a fixed group: all meet on the roster, all check all device maps, and each opens its devices.

use std::sync::Arc;
use std::time::Duration;

use rpc_store::{Claim, PrefixStore, Roster, Store, StoreError, StoreUrl};
use tokio::task::JoinSet;

use super::join::{Applicant, Seating, open_devices, wishes_of};
use crate::device::Assignment;
use crate::error::JoinError;

/// How long rank 0 waits for the others to finish reading. One of them may have died.
const READING: Duration = Duration::from_secs(10);

impl Applicant {
    pub(super) async fn meet_all(
        &self,
        store: Arc<dyn Store>,
        claim: Claim,
        is_host: bool,
    ) -> Result<Seating, JoinError> {
        let roster = Roster::join(&*store, &self.secret, claim, self.time_left()).await?;
        let assignments = self.agree_on_devices(&roster, store.clone()).await?;
        let is_pytorchs = matches!(
            self.settings.store_url,
            StoreUrl::Env | StoreUrl::Tcp { .. }
        );
        if is_pytorchs && self.store.is_none() {
            // The group has formed, so no failure here counts.
            let reading = finish_reading(store.clone(), &roster, is_host);
            _ = tokio::time::timeout(READING, reading).await;
        }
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
        store: Arc<dyn Store>,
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

/// Rank 0 may have PyTorch's server in its process, which unlike ours does not wait for its readers
/// when the process ends. So it joins last.
async fn finish_reading(
    store: Arc<dyn Store>,
    roster: &Roster,
    is_host: bool,
) -> Result<(), StoreError> {
    let store = PrefixStore::new(format!("read-{:x}", u128::from_le_bytes(roster.run)), store);
    let others = roster.members.len() as i64 - 1;
    match roster.own_id {
        0 if is_host || others == 0 => Ok(()),
        0 => store.wait(&["all"], Some(READING)).await,
        _ if store.add("count", 1).await? == others => store.set("all", b"1").await,
        _ => Ok(()),
    }
}
