//! The small things that travel with a request, beside its arguments.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Malformed, depth};
use crate::device::{Device, DeviceMap};
use crate::id::{Seat, ValueKey};

/// A call names at most this many of the turns that it is nested in: the latest.
const MOST_TURNS: usize = 256;

/// Most requests have none, and then it costs nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Metadata(Option<Arc<Fields>>);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Fields {
    /// The user's. Nested calls inherit them.
    pairs: BTreeMap<String, String>,
    /// In place of the caller's map for the callee.
    device_map: Option<DeviceMap>,
    /// The device for the value that the call makes.
    placement: Option<Device>,
    /// The turns on objects that wait for this call.
    turns: Vec<TurnMark>,
    lineage: Option<Lineage>,
}

/// The numbers by which a call that is watched is known on all workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Lineage {
    /// That of the outermost call that it is nested in, or its own.
    pub(crate) root: u64,
    pub(crate) call: u64,
}

impl Lineage {
    /// For a call whose own caller does not watch it.
    pub(crate) const UNNUMBERED: u64 = 0;
}

/// Names a turn on a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct TurnMark {
    pub(crate) owner: Seat,
    pub(crate) key: ValueKey,
    pub(crate) epoch: u32,
}

impl Metadata {
    fn edit(&mut self) -> &mut Fields {
        Arc::make_mut(self.0.get_or_insert_default())
    }

    pub(crate) fn get(&self, key: &str) -> Option<&str> {
        self.0.as_ref()?.pairs.get(key).map(String::as_str)
    }

    pub(crate) fn insert(&mut self, key: String, value: String) {
        self.edit().pairs.insert(key, value);
    }

    /// Adds the pairs of `parent` whose keys this one lacks, and its root.
    #[inline]
    pub(crate) fn inherit(&mut self, parent: &Self) {
        for (key, value) in parent.0.iter().flat_map(|fields| &fields.pairs) {
            (self.edit().pairs.entry(key.clone())).or_insert_with(|| value.clone());
        }
        if let Some(Lineage { root, .. }) = parent.lineage() {
            let call = Lineage::UNNUMBERED;
            self.edit().lineage.get_or_insert(Lineage { root, call });
        }
    }

    #[inline]
    pub(crate) fn lineage(&self) -> Option<Lineage> {
        self.0.as_ref()?.lineage
    }

    pub(crate) fn set_lineage(&mut self, lineage: Lineage) {
        self.edit().lineage = Some(lineage);
    }

    /// Notes the turns that `parent` is nested in, and its own.
    #[inline]
    pub(crate) fn inherit_turns(&mut self, parent: &Self, own: Option<TurnMark>) {
        let earlier = parent.0.as_ref().map_or(&[][..], |fields| &fields.turns);
        let kept = &earlier[earlier.len().saturating_sub(MOST_TURNS - 1)..];
        if !kept.is_empty() || own.is_some() {
            self.edit().turns = kept.iter().copied().chain(own).collect();
        }
    }

    /// The epoch of the latest turn on this value that the call is nested in.
    #[inline]
    pub(crate) fn turn_on(&self, owner: Seat, key: ValueKey) -> Option<u32> {
        let mut turns = self.0.as_ref()?.turns.iter().rev();
        Some(
            turns
                .find(|turn| (turn.owner, turn.key) == (owner, key))?
                .epoch,
        )
    }

    #[inline]
    pub(crate) fn placement(&self) -> Option<Device> {
        self.0.as_ref()?.placement
    }

    pub(crate) fn set_placement(&mut self, device: Device) {
        self.edit().placement = Some(device);
    }

    #[inline]
    pub(crate) fn device_map(&self) -> Option<&DeviceMap> {
        self.0.as_ref()?.device_map.as_ref()
    }

    pub(crate) fn set_device_map(&mut self, map: DeviceMap) {
        self.edit().device_map = Some(map);
    }

    #[inline]
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let encode = |fields| rmp_serde::to_vec(fields).expect("strings can be encoded");
        self.0.as_deref().map_or_else(Vec::new, encode)
    }

    #[inline]
    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self, Malformed> {
        if bytes.is_empty() {
            return Ok(Self(None));
        }
        // A field that is unknown is skipped by recursion.
        depth::check(bytes).map_err(|_| Malformed("its metadata nests too deep"))?;
        let fields = rmp_serde::from_slice(bytes).map_err(|_| Malformed("bad metadata"))?;
        Ok(Self(Some(fields)))
    }
}
