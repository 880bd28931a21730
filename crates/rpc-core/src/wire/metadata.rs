//! The small things that travel with a request, beside its arguments.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Malformed;
use crate::device::DeviceMap;

/// Most requests have none, and then it costs nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Metadata(Option<Arc<Fields>>);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Fields {
    /// The user's. Nested calls inherit them.
    pairs: BTreeMap<String, String>,
    /// In place of the caller's map for the callee.
    device_map: Option<DeviceMap>,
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

    /// Adds the pairs of `parent` whose keys this one lacks.
    #[inline]
    pub(crate) fn inherit(&mut self, parent: &Self) {
        for (key, value) in parent.0.iter().flat_map(|fields| &fields.pairs) {
            (self.edit().pairs.entry(key.clone())).or_insert_with(|| value.clone());
        }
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
        let fields = rmp_serde::from_slice(bytes).map_err(|_| Malformed("bad metadata"))?;
        Ok(Self(Some(fields)))
    }
}
