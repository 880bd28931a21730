//! The device map: on which of a peer's devices the tensors of each of ours arrive.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Device;

/// Pairs each of some devices of a caller with its own device of a callee.
///
/// A tensor on a source arrives on its target, and a result on a target comes back to its source. CPU
/// tensors stay on the CPU unless it is mapped. Any other tensor that is not mapped cannot travel.
///
/// ```
/// # use rpc_core::{Device, DeviceMap};
/// let map = DeviceMap::new([(Device::new("cuda", 0), Device::new("cuda", 1))])?;
/// assert_eq!(map.inverse().get("cuda:1".parse()?), Some("cuda:0".parse()?));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Pairs", into = "Pairs")]
pub struct DeviceMap(Option<Arc<[(Device, Device)]>>);

pub(super) type Pairs = Vec<(Device, Device)>;

/// Why some pairs of devices are not a map.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceMapError {
    /// A source has two targets.
    #[error("{0} is mapped to both {1} and {2}")]
    TwoTargets(Device, Device, Device),
    /// A target has two sources, so its results could not find their way back.
    #[error("both {0} and {1} are mapped to {2}")]
    TwoSources(Device, Device, Device),
    /// It has more than [`DeviceMap::MAX_PAIRS`].
    #[error("it has {0} pairs; the limit is {max}", max = DeviceMap::MAX_PAIRS)]
    TooLong(usize),
}

impl DeviceMap {
    /// The most pairs of one map.
    pub const MAX_PAIRS: usize = 256;

    /// A map of these sources and targets. A pair may be given more than once.
    pub fn new(pairs: impl IntoIterator<Item = (Device, Device)>) -> Result<Self, DeviceMapError> {
        let mut pairs: Pairs = pairs.into_iter().collect();
        pairs.sort_unstable_by_key(|&(source, target)| (target, source));
        pairs.dedup();
        if let Some([a, b]) = pairs.array_windows().find(|[a, b]| a.1 == b.1) {
            return Err(DeviceMapError::TwoSources(a.0, b.0, a.1));
        }
        pairs.sort_unstable();
        if let Some([a, b]) = pairs.array_windows().find(|[a, b]| a.0 == b.0) {
            return Err(DeviceMapError::TwoTargets(a.0, a.1, b.1));
        }
        match pairs.len() {
            0 => Ok(Self(None)),
            1..=Self::MAX_PAIRS => Ok(Self(Some(pairs.into()))),
            len => Err(DeviceMapError::TooLong(len)),
        }
    }

    /// The target of `source`, if it has one.
    pub fn get(&self, source: Device) -> Option<Device> {
        Some(self.iter().find(|pair| pair.0 == source)?.1)
    }

    /// The map that leads back.
    #[must_use]
    pub fn inverse(&self) -> Self {
        Self::new(self.iter().map(|(source, target)| (target, source))).expect("it is one-to-one")
    }

    /// Each source and its target, by source.
    pub fn iter(&self) -> impl Iterator<Item = (Device, Device)> + '_ {
        self.0.as_deref().unwrap_or_default().iter().copied()
    }

    /// Whether it maps nothing.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }
}

impl TryFrom<Pairs> for DeviceMap {
    type Error = DeviceMapError;

    fn try_from(pairs: Pairs) -> Result<Self, DeviceMapError> {
        Self::new(pairs)
    }
}

impl From<DeviceMap> for Pairs {
    fn from(map: DeviceMap) -> Self {
        map.iter().collect()
    }
}

impl fmt::Debug for DeviceMap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
