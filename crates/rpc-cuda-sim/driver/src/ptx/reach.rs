//! The memory that one launch may use.

use std::collections::HashSet;
use std::sync::Arc;

use crate::memory::{Kind, Region, Regions};

pub(crate) struct Reach {
    /// As they were at the launch: a later free is a race, which the engine reports.
    regions: Regions,
    ordinal: usize,
    peers: HashSet<usize>,
    /// The few regions used so far, which are quicker to search.
    used: Vec<Arc<Region>>,
}

impl Reach {
    pub(crate) fn new(regions: Regions, ordinal: usize, peers: HashSet<usize>) -> Self {
        Self {
            regions,
            ordinal,
            peers,
            used: Vec::new(),
        }
    }

    /// The region with `len` bytes at `address`, or why the kernel cannot have them.
    pub(super) fn find(&mut self, address: u64, len: u64) -> Result<&Region, &'static str> {
        let holds = |region: &Arc<Region>| region.contains(address, len);
        if let Some(index) = self.used.iter().position(holds) {
            return Ok(&self.used[index]);
        }
        let region = self.regions.find(address).filter(|region| holds(region));
        let region = region.ok_or("are not within a live allocation")?;
        let allowed = match region.kind {
            Kind::Pinned | Kind::Registered => true,
            Kind::Device(_) if self.peers.contains(&region.ordinal) => true,
            // Peer access does not extend to pools.
            _ => region.ordinal == self.ordinal,
        };
        if !allowed {
            return Err("belong to a context that the kernel has no access to");
        }
        self.used.push(region.clone());
        Ok(region)
    }
}
