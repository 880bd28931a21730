//! The ways joining a group can fail.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Claim, MAX_CONTACT_BYTES, MAX_SEATS, MAX_WORLD_SIZE, record::Entry, rules};
use crate::{StoreError, error::abridge};

/// A worker that asked to join, as errors name it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claimant {
    /// The name it asked for.
    pub name: String,
    /// The id it asked for, if any.
    pub id: Option<u32>,
    /// The group size it expects.
    pub world_size: u32,
    /// Its host's name.
    pub host: String,
    /// Its process id.
    pub pid: u32,
}

impl Claimant {
    pub(super) fn of_this_process(claim: &Claim) -> Self {
        Self {
            name: claim.name.clone(),
            id: claim.id,
            world_size: claim.world_size,
            host: rustix::system::uname()
                .nodename()
                .to_string_lossy()
                .into_owned(),
            pid: std::process::id(),
        }
    }
}

impl fmt::Display for Claimant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} (", self.name)?;
        if let Some(id) = self.id {
            write!(f, "id {id}, ")?;
        }
        write!(f, "pid {} on {})", self.pid, self.host.escape_debug())
    }
}

/// Who was there when a join ran out of time.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attendance {
    /// The size of the group.
    pub world_size: u32,
    /// The workers that had arrived.
    pub arrived: Vec<Claimant>,
    /// The ids that none of them asked for.
    pub unclaimed_ids: Vec<u32>,
    /// Whether a worker with another secret has used this store.
    pub other_secret: bool,
    /// The clash that this worker is part of, if it was meant for the store's previous group.
    pub earlier_clash: Option<String>,
}

impl Attendance {
    pub(super) fn new(world_size: u32, mut entries: Vec<Entry>, other_secret: bool) -> Self {
        entries.sort_by(|a, b| (a.who.id, &a.who.name).cmp(&(b.who.id, &b.who.name)));
        Self {
            world_size,
            unclaimed_ids: rules::unclaimed_ids(&entries, world_size),
            arrived: entries.into_iter().map(|entry| entry.who).collect(),
            other_secret,
            earlier_clash: None,
        }
    }
}

impl fmt::Display for Attendance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (arrived, size) = (self.arrived.len(), self.world_size as usize);
        let names = abridge(self.arrived.iter().map(Claimant::to_string));
        write!(f, "{arrived} of {size} workers arrived: {names}")?;
        let ids = abridge(self.unclaimed_ids.iter().map(u32::to_string));
        match size.saturating_sub(arrived) {
            0 => {}
            1 if self.unclaimed_ids.len() == 1 => write!(f, "; missing: id {ids}")?,
            missing if missing == self.unclaimed_ids.len() => write!(f, "; missing: ids {ids}")?,
            missing => write!(f, "; missing: {missing} more")?,
        }
        if self.other_secret {
            f.write_str(
                ". A worker with a different secret has used this store: give every worker the \
                 same TENSOR_RPC_SECRET",
            )?;
        }
        if let Some(clash) = &self.earlier_clash {
            write!(
                f,
                ". If this worker came late for the store's previous group, then {clash}"
            )?;
        }
        Ok(())
    }
}

/// Why a worker did not join its group.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields mean")]
pub enum RosterError {
    /// The name breaks the rule for names.
    #[error("{name:?} is not a worker name: use 1 to 127 letters, digits, '_', ':' and '-'")]
    InvalidName { name: String },
    /// The id is outside the group.
    #[error(
        "worker {name:?} cannot have id {id} in a group of {world_size}: ids (RANK) count from 0 \
         and stay below the group's size (WORLD_SIZE)"
    )]
    InvalidId {
        name: String,
        id: u32,
        world_size: u32,
    },
    /// No group can have this size.
    #[error("a group cannot have {world_size} workers: set WORLD_SIZE to 1 to {MAX_WORLD_SIZE}")]
    InvalidSize { world_size: u32 },
    /// The worker's addresses take too much room.
    #[error(
        "worker {name:?} has {size} bytes of addresses and device maps; the limit is {MAX_CONTACT_BYTES}"
    )]
    ContactTooLarge { name: String, size: usize },
    /// An elastic group has been joined as often as it can be.
    #[error(
        "workers have joined this elastic group {MAX_SEATS} times: start it anew on an empty store"
    )]
    NoSeatLeft,
    /// Two workers want one name.
    #[error(
        "two workers claim the name {:?}: {first} and {second}. Give each its own name",
        first.name
    )]
    NameClash {
        first: Box<Claimant>,
        second: Box<Claimant>,
    },
    /// Two workers want one id.
    #[error("two workers claim the same id: {first} and {second}. Give each its own id (RANK)")]
    IdClash {
        first: Box<Claimant>,
        second: Box<Claimant>,
    },
    /// Two workers expect groups of different sizes.
    #[error(
        "two workers disagree on the group's size: {first} says {} and {second} says {}. Give \
         all the same WORLD_SIZE",
        first.world_size, second.world_size
    )]
    SizeClash {
        first: Box<Claimant>,
        second: Box<Claimant>,
    },
    /// The group formed without this worker.
    #[error(
        "there is no room for {surplus}: the group's size is {}, and it has {}. Start fewer \
         workers, or raise WORLD_SIZE",
        members.len(), abridge(members.iter().map(Claimant::to_string))
    )]
    GroupFull {
        surplus: Box<Claimant>,
        members: Vec<Claimant>,
    },
    /// The group did not fill in time.
    #[error(
        "the group did not form within {timeout:?}: {attendance}. Check that every worker \
         started, uses this store and has the same secret, or raise the join timeout"
    )]
    TimedOut {
        timeout: Duration,
        attendance: Box<Attendance>,
    },
    /// Time ran out, and the store did not say who had arrived.
    #[error(
        "the group did not form within {timeout:?}, and the store has stopped answering: check \
         the process that hosts it"
    )]
    StoreSilent { timeout: Duration },
    /// The store failed.
    #[error(transparent)]
    Store(#[from] StoreError),
}
