//! Agreeing on devices as a group joins: all check all maps, and each opens its own devices.

use std::sync::Arc;
use std::time::Duration;

use rpc_store::{Claim, PrefixStore, Roster, Secret, Store};

use crate::device::{self, Assignment, Wishes};
use crate::error::JoinError;
use crate::link::Endpoint;

/// Every worker's devices, by id. If any worker's cannot be used, all get that error.
pub(super) async fn agree(
    roster: &Roster,
    endpoint: &Endpoint,
    store: Arc<dyn Store>,
    secret: &Secret,
    timeout: Duration,
) -> Result<Vec<Assignment>, JoinError> {
    let group = roster.members.iter().map(|member| {
        let wishes = &endpoint.contact(crate::WorkerId(member.id)).devices;
        let wishes: Wishes = rmp_serde::from_slice(wishes).map_err(std::io::Error::other)?;
        Ok((member.name.as_str(), wishes))
    });
    let group: Vec<_> = group.collect::<Result<_, _>>().map_err(JoinError::System)?;
    let own = &roster.members[roster.own_id as usize];
    let all = Assignment::settle(&group, own.id as usize)?;
    if all.iter().all(|worker| worker.devices.is_empty()) {
        return Ok(all);
    }

    // A worker learns only from the roster that it is a target, so its news takes a second one.
    let devices = all[own.id as usize].devices.clone();
    let problem = tokio::task::spawn_blocking(move || {
        let problem = |device| Some(format!("{device}: {}", device::open(device).err()?));
        devices.into_iter().find_map(problem)
    });
    let problem = (problem.await).unwrap_or_else(|panic| Some(panic.to_string()));
    let claim = Claim {
        name: own.name.clone(),
        id: Some(own.id),
        world_size: roster.members.len() as u32,
        incarnation: own.incarnation,
        contact: problem.unwrap_or_default().into(),
    };
    let prefix = format!("devices-{:x}", u128::from_le_bytes(roster.run));
    let reports = Roster::join(&PrefixStore::new(prefix, store), secret, claim, timeout).await?;
    match (reports.members.into_iter()).find(|member| !member.contact.is_empty()) {
        None => Ok(all),
        Some(member) => Err(JoinError::Devices {
            worker: member.name,
            problem: String::from_utf8_lossy(&member.contact).into_owned(),
        }),
    }
}
