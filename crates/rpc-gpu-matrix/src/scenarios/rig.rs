//! What a scenario is given: its cell, the cell's group, and the checks that follow it.

use std::time::Duration;

use rpc_core::{Agent, Device, LinkStatus, function};
use rpc_cuda_sim::probe::{self, Loaded};
use rpc_testkit::{Group, GroupBuilder, Worker};
use tokio::sync::OnceCell;

use super::{DRIVER, SERVER, THIRD};
use crate::backend::{Driver, backend};
use crate::matrix::{Cell, Link, Path};

const WORKERS: [&str; 3] = [DRIVER, SERVER, THIRD];

pub(crate) struct Rig {
    pub(super) cell: Cell,
    shared: OnceCell<Group>,
}

impl Rig {
    pub(crate) fn new(cell: Cell) -> Self {
        Self {
            cell,
            shared: OnceCell::new(),
        }
    }

    /// The driver, "server" and "third". Each has the cell's map for all three.
    pub(super) async fn group(&self) -> &Group {
        let builder = self.builder().device_maps(&self.cell.maps_for(&WORKERS));
        let start = || self.start(builder.workers([SERVER, THIRD]));
        self.shared.get_or_init(start).await
    }

    /// A group on the cell's link, with no workers and no maps yet.
    pub(super) fn builder(&self) -> GroupBuilder {
        Group::on(self.cell.transport())
    }

    /// A new group of the driver and `server`, with the cell's map both ways.
    pub(crate) async fn pair(&self, server: Worker) -> Group {
        let maps = self.cell.maps_for(&[DRIVER, SERVER]);
        self.start(self.builder().device_maps(&maps).worker(server))
            .await
    }

    /// Starts a group, and readies its devices for gates.
    pub(super) async fn start(&self, builder: GroupBuilder) -> Group {
        let group = builder.linked().await;
        for worker in group.workers() {
            let call = prepare(group.devices(&worker).unwrap());
            group.call(&worker, call).await.unwrap();
        }
        group
    }

    /// The first device, for cells that have no other.
    pub(super) fn device(&self) -> Device {
        self.cell.device(0)
    }

    /// The sources and targets of the cell's map. Either may be the CPU.
    pub(super) fn pairs(&self) -> Vec<(Device, Device)> {
        self.cell.device_map().iter().collect()
    }

    /// The sources that have streams.
    pub(super) fn sources(&self) -> Vec<Device> {
        self.cell.all_devices()
    }

    /// The pairs whose target has streams.
    pub(super) fn pairs_to_devices(&self) -> Vec<(Device, Device)> {
        let mut pairs = self.pairs();
        pairs.retain(|&(_, target)| target != Device::CPU);
        pairs
    }

    /// Panics unless the driver's tensors for `to` took the cell's paths, and gives the pairs used.
    pub(super) fn assert_paths(&self, agent: &Agent, to: &str) -> Vec<(Device, Device)> {
        let link = if to == DRIVER {
            Link::Local
        } else {
            self.cell.link
        };
        let Some(LinkStatus { devices, .. }) = agent.link(to) else {
            return Vec::new();
        };
        for used in &devices {
            let path = self.cell.path(link, used.source, used.target);
            assert_eq!(used.path, path.name(), "to {to}: {used:?}");
            assert_eq!(
                used.reason.is_some(),
                path == Path::StagedForAReason,
                "to {to}: {used:?}"
            );
        }
        devices
            .iter()
            .map(|used| (used.source, used.target))
            .collect()
    }

    pub(crate) async fn check_afterwards(&self) {
        let Some(group) = self.shared.get() else {
            return;
        };
        for worker in WORKERS {
            self.assert_paths(group, worker);
        }
        self.assert_all_is_released(group).await;
    }

    /// Waits until no worker's tensors hold device memory.
    pub(super) async fn assert_all_is_released(&self, agent: &Agent) {
        for worker in agent.workers() {
            let call = released(agent.devices(&worker).unwrap()).timeout(Duration::from_secs(20));
            if let Err(error) = agent.call(&worker, call).await {
                let held = agent
                    .call(&worker, in_use(agent.devices(&worker).unwrap()))
                    .await;
                panic!("{worker} still holds {held:?} bytes of device memory: {error}");
            }
        }
    }
}

/// Also checks which driver the process has loaded, so that no run is mistaken for another kind.
#[function]
pub(super) fn prepare(devices: Vec<Device>) {
    let expected = match Cell::own().driver {
        Driver::Testkit => Loaded::Nothing,
        Driver::Sim => Loaded::StandIn,
        Driver::Real => Loaded::Real,
    };
    for device in devices {
        assert_eq!(probe::loaded(), expected);
        backend().prepare(device);
    }
}

#[function]
async fn released(devices: Vec<Device>) {
    let is_released = || devices.iter().all(|&it| backend().bytes_in_use(it) == 0);
    rpc_testkit::until("memory to be released", is_released).await;
}

#[function]
fn in_use(devices: Vec<Device>) -> Vec<usize> {
    devices
        .iter()
        .map(|&it| backend().bytes_in_use(it))
        .collect()
}
