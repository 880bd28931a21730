//! Checks the device maps of a whole group, and works out which devices each worker uses.
//!
//! Every worker does this with the same input, so all fail together.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::map::Pairs;
use super::{Device, DeviceList, DeviceMap, DeviceMaps};
use crate::error::JoinError;

/// What one worker was told about devices.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Wishes {
    listed: Option<Vec<Device>>,
    /// Some pairs, and the peers that they are for. Most workers have the same for all.
    maps: Vec<(Pairs, Vec<String>)>,
}

impl Wishes {
    pub(crate) fn new(listed: &DeviceList, maps: &DeviceMaps) -> Self {
        let mut by_peer = BTreeMap::<_, Vec<_>>::new();
        for (source, peer, target) in &maps.0 {
            by_peer.entry(peer).or_default().push((*source, *target));
        }
        let mut by_pairs = BTreeMap::<_, Vec<_>>::new();
        for (peer, pairs) in by_peer {
            by_pairs.entry(pairs).or_default().push(peer.clone());
        }
        Self {
            listed: listed.0.clone(),
            maps: by_pairs.into_iter().collect(),
        }
    }

    fn map_for(&self, peer: &str) -> DeviceMap {
        let found = self
            .maps
            .iter()
            .find(|(_, peers)| peers.iter().any(|name| name == peer));
        found
            .and_then(|(pairs, _)| DeviceMap::new(pairs.iter().copied()).ok())
            .unwrap_or_default()
    }

    /// Checks these wishes against the `members` of an elastic group, and lists the devices that this
    /// worker will use. Maps for workers that have not come are checked as far as they can be.
    pub(crate) fn settle_among(
        mut self,
        name: &str,
        members: Vec<(&str, Self)>,
    ) -> Result<Self, JoinError> {
        let mut group = vec![(name, self.clone())];
        for (member, mut wishes) in members.into_iter().filter(|(member, _)| *member != name) {
            wishes.maps = vec![(wishes.map_for(name).into(), vec![name.to_owned()])];
            group.push((member, wishes));
        }
        let known: BTreeSet<_> = group.iter().map(|(name, _)| *name).collect();
        let peers = self
            .maps
            .iter()
            .flat_map(|(_, peers)| peers)
            .map(String::as_str);
        group.extend(
            peers
                .filter(|peer| !known.contains(peer))
                .map(|peer| (peer, Self::default())),
        );
        let devices = Assignment::settle(&group, 0)?.swap_remove(0).devices;
        self.listed = Some(devices.into_iter().collect());
        Ok(self)
    }

    pub(crate) fn listed(&self) -> BTreeSet<Device> {
        self.listed.iter().flatten().copied().collect()
    }
}

/// The devices of one worker of the group, as one agent sees them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Assignment {
    /// Those that it uses, without the CPU.
    pub(crate) devices: BTreeSet<Device>,
    /// For the agent's calls to it.
    pub(crate) to: DeviceMap,
    /// For its calls to the agent.
    pub(crate) from: DeviceMap,
    /// Whether `to` has a target that it does not use, as it can if it joined an elastic group later.
    pub(crate) is_misfit: bool,
}

impl Assignment {
    /// One for each of `group`, as the worker at index `own` sees it.
    pub(crate) fn settle(group: &[(&str, Wishes)], own: usize) -> Result<Vec<Self>, JoinError> {
        let fault = |index: usize, problem: String| JoinError::Devices {
            worker: group[index].0.to_owned(),
            problem,
        };
        let indices: BTreeMap<_, _> = group.iter().map(|(name, _)| *name).zip(0..).collect();
        let mut all = vec![Self::default(); group.len()];
        for (index, (_, wishes)) in group.iter().enumerate() {
            for &device in wishes.listed.iter().flatten() {
                if device == Device::CPU {
                    let problem = "its device list has the cpu, which needs no listing";
                    return Err(fault(index, problem.to_owned()));
                } else if !all[index].devices.insert(device) {
                    return Err(fault(index, format!("its device list has {device} twice")));
                }
            }
        }
        for (caller, (name, wishes)) in group.iter().enumerate() {
            for (pairs, peers) in &wishes.maps {
                let map = DeviceMap::new(pairs.iter().copied());
                for peer in peers {
                    let wrong = |what| fault(caller, format!("its device map for {peer:?} {what}"));
                    let callee: usize = *(indices.get(peer.as_str()))
                        .ok_or_else(|| wrong("names no worker of the group".to_owned()))?;
                    let map = (map.clone()).map_err(|error| wrong(format!("is wrong: {error}")))?;
                    let ends = map.iter().flat_map(|(a, b)| [(caller, a), (callee, b)]);
                    for (user, device) in ends.filter(|&(_, device)| device != Device::CPU) {
                        if all[user].devices.insert(device) && group[user].1.listed.is_some() {
                            let problem = format!(
                                "its device list lacks {device}, which the map of {name:?} for {peer:?} uses; see AgentBuilder::devices"
                            );
                            return Err(fault(user, problem));
                        }
                    }
                    if caller == own {
                        all[callee].to = map.clone();
                    }
                    if callee == own {
                        all[caller].from = map;
                    }
                }
            }
        }
        Ok(all)
    }

    /// That of `peer`, as `own` sees it, when both have listed their devices.
    pub(crate) fn between(own: (&str, &Wishes), peer: (&str, &Wishes)) -> Self {
        let mut assignment = Self {
            devices: peer.1.listed(),
            to: own.1.map_for(peer.0),
            from: peer.1.map_for(own.0),
            is_misfit: false,
        };
        let is_misfit = assignment
            .to
            .iter()
            .any(|(_, target)| !assignment.has(target));
        assignment.is_misfit = is_misfit;
        assignment
    }

    pub(crate) fn has(&self, device: Device) -> bool {
        device == Device::CPU || self.devices.contains(&device)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The workers are "a" and "b", each with its list and its maps.
    fn settle(workers: [(Option<&str>, &str); 2]) -> Result<Vec<Assignment>, String> {
        let wishes = |(listed, maps): (Option<&str>, &str)| {
            let listed = listed.map(|list| list.parse().unwrap()).unwrap_or_default();
            Wishes::new(&listed, &maps.parse().unwrap())
        };
        let group: Vec<_> = ["a", "b"].into_iter().zip(workers.map(wishes)).collect();
        let [first, second] =
            [0, 1].map(|own| Assignment::settle(&group, own).map_err(|error| error.to_string()));
        assert_eq!(first.as_ref().err(), second.as_ref().err());
        first
    }

    #[test]
    fn devices_are_own_sources_and_incoming_targets() {
        let a = "gpu:2=b/gpu:0, cpu=b/gpu:1, gpu:2=b/gpu:0";
        let all = settle([(None, a), (None, "gpu:3=a/cpu, gpu:1=a/gpu:1")]).unwrap();
        assert_eq!(format!("{:?}", all[0].devices), "{gpu:1, gpu:2}");
        assert_eq!(format!("{:?}", all[1].devices), "{gpu:0, gpu:1, gpu:3}");
        assert_eq!(format!("{:?}", all[1].to), "{cpu: gpu:1, gpu:2: gpu:0}");
        assert_eq!(format!("{:?}", all[1].from), "{gpu:1: gpu:1, gpu:3: cpu}");
        assert!(all[0].to.is_empty() && all[0].from.is_empty());
    }

    #[test]
    fn a_list_may_have_more_than_the_maps_use() {
        let all = settle([(Some("gpu:1, gpu:0"), "gpu:0=b/cpu"), (None, "")]).unwrap();
        assert_eq!(all[0].devices.len(), 2);
    }

    #[test]
    fn each_mistake_names_its_worker_and_cause() {
        for (a, b, words) in [
            ((None, "gpu:0=c/gpu:0"), None, ["\"a\"", "\"c\" names no"]),
            (
                (None, "gpu:0=b/gpu:0, gpu:0=b/gpu:1"),
                None,
                ["\"a\"", "to both"],
            ),
            (
                (None, "gpu:0=b/gpu:0, cpu=b/gpu:0"),
                None,
                ["\"a\"", "both cpu and gpu:0"],
            ),
            (
                (Some("gpu:1"), "gpu:0=b/gpu:0"),
                None,
                ["of \"a\" cannot", "lacks gpu:0"],
            ),
            (
                (None, "gpu:0=b/gpu:1"),
                Some("gpu:0"),
                ["of \"b\" cannot", "lacks gpu:1"],
            ),
            ((None, ""), Some("gpu:0, gpu:0"), ["\"b\"", "twice"]),
            ((None, ""), Some("cpu"), ["\"b\"", "the cpu"]),
        ] {
            let error = settle([a, (b, "")]).unwrap_err();
            assert!(words.iter().all(|word| error.contains(word)), "{error}");
        }
    }
}
