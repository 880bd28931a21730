//! One cell of the matrix: a number of devices, a device map, a link and peer access.

use std::ffi::OsString;
use std::sync::LazyLock;
use std::{env, fmt};

use rpc_core::{Device, DeviceMap, DevicePath, Transport};
use rpc_cuda_sim::{Peers, Setup};
use serde::{Deserialize, Serialize};

use crate::backend::Driver;

const VARIABLE: &str = "RPC_GPU_MATRIX_CELL";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Cell {
    pub(crate) driver: Driver,
    pub(crate) devices: u32,
    pub(crate) map: Map,
    pub(crate) link: Link,
    /// Whether the devices reach each other's memory. False where that means nothing.
    pub(crate) peer_access: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Map {
    Identity,
    /// Each device to the next, and the last to the first.
    Rotated,
    /// The same, with the CPU before the first.
    ThroughCpu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
pub(crate) enum Link {
    /// Agents of one process
    Local,
    /// Processes, over shared memory
    Shm,
    /// Processes, over TCP on loopback
    Tcp,
    /// The same with CUDA IPC turned off, which is the way between hosts
    TcpNoIpc,
}

impl Link {
    /// As on the command line.
    pub(crate) fn name(self) -> String {
        let value = clap::ValueEnum::to_possible_value(&self);
        value.expect("none is hidden").get_name().to_owned()
    }
}

/// How tensors are to get from one device to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Path {
    SameProcess,
    Ipc,
    /// There is no other way to try.
    Staged,
    /// The plug-in's own way is closed, and the status says why.
    StagedForAReason,
}

impl Path {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::SameProcess => "same process",
            Self::Ipc => "cuda ipc",
            Self::Staged | Self::StagedForAReason => DevicePath::STAGED,
        }
    }
}

impl Cell {
    /// The one that this process was started in.
    pub(crate) fn own() -> Self {
        static OWN: LazyLock<Cell> = LazyLock::new(|| {
            serde_json::from_str(&env::var(VARIABLE).expect("a cell")).expect("a cell")
        });
        *OWN
    }

    /// The variables that put a process in this cell.
    pub(crate) fn variables(&self) -> Vec<(String, OsString)> {
        let cell = serde_json::to_string(self).expect("JSON");
        let mut variables = vec![(VARIABLE, cell.as_str())];
        if self.link == Link::TcpNoIpc {
            variables.push(("TENSOR_RPC_CUDA_IPC", "false"));
        }
        let owned = |(name, value): (&str, &str)| (name.into(), value.into());
        variables.into_iter().map(owned).collect()
    }

    /// `base`, with this cell's simulated GPUs.
    pub(crate) fn setup(&self, base: &Setup) -> Setup {
        Setup {
            devices: self.devices as usize,
            peers: if self.peer_access {
                Peers::All
            } else {
                Peers::None
            },
            // IPC runs in both modes: late work shows a missing wait, and early work a hasty reuse.
            eager: self.link == Link::Tcp,
            ..base.clone()
        }
    }

    pub(crate) fn device(&self, index: u32) -> Device {
        self.driver.backend().device(index)
    }

    pub(crate) fn all_devices(&self) -> Vec<Device> {
        (0..self.devices).map(|index| self.device(index)).collect()
    }

    pub(crate) fn device_map(&self) -> DeviceMap {
        let mut sources = self.all_devices();
        if self.map == Map::ThroughCpu {
            sources.insert(0, Device::CPU);
        }
        let mut targets = sources.clone();
        targets.rotate_left(usize::from(self.map != Map::Identity));
        DeviceMap::new(sources.into_iter().zip(targets)).expect("it is one-to-one")
    }

    /// This cell's map for each of `peers`, as text.
    pub(crate) fn maps_for(&self, peers: &[&str]) -> String {
        let map = self.device_map();
        let entries = |peer| {
            map.iter()
                .map(move |(from, to)| format!("{from}={peer}/{to},"))
        };
        peers.iter().flat_map(entries).collect()
    }

    pub(crate) fn transport(&self) -> Transport {
        match self.link {
            Link::Local => Transport::Local,
            Link::Shm => Transport::SharedMemory,
            Link::Tcp | Link::TcpNoIpc => Transport::Tcp,
        }
    }

    /// The path between two devices of workers that `link` joins.
    pub(crate) fn path(&self, link: Link, source: Device, target: Device) -> Path {
        match link {
            _ if self.driver == Driver::Testkit || source.kind() != target.kind() => Path::Staged,
            _ if source != target && !self.peer_access => Path::StagedForAReason,
            Link::Local => Path::SameProcess,
            Link::Shm | Link::Tcp => Path::Ipc,
            Link::TcpNoIpc => Path::StagedForAReason,
        }
    }

    /// Those that its map takes to another worker.
    pub(crate) fn paths(&self) -> Vec<Path> {
        let path = |(source, target)| self.path(self.link, source, target);
        self.device_map().iter().map(path).collect()
    }

    /// Its devices, map, link and peer access, in words.
    pub(crate) fn columns(&self) -> [String; 4] {
        let map = match self.map {
            Map::Identity => "identity",
            Map::Rotated => "rotated",
            Map::ThroughCpu => "through cpu",
        };
        let peer_access = match self.peer_access {
            _ if self.devices == 1 || self.driver == Driver::Testkit => "-",
            true => "yes",
            false => "no",
        };
        [
            self.devices.to_string(),
            map.into(),
            self.link.name(),
            peer_access.into(),
        ]
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [devices, map, link, peer_access] = self.columns();
        write!(
            f,
            "devices: {devices}; map: {map}; link: {link}; peer access: {peer_access}"
        )
    }
}
