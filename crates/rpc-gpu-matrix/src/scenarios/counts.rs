//! What warm traffic asks of the driver, counted on the stand-in in place of timing it.

use rpc_core::{Agent, Tensor, function};
use rpc_cuda_sim::{CopyKind, Report, probe};
use rpc_testkit::{MIB, Worker};

use super::functions::echo_all;
use super::tensors::{LEN, is_patterned, patterned};
use super::{DRIVER, Needs, Rig, SERVER, Scope};
use crate::matrix::{Link, Map, Path};

scenarios! {
    warm_traffic_copies_each_tensor_once_and_allocates_nothing: Scope::ALONE
        .only(|cell| cell.devices < 4 && cell.map != Map::ThroughCpu)
        .needing(Needs::StandIn),
}

/// The entry points that may wait for the whole device, or cost as much.
const COSTLY: [&str; 8] = [
    "cuMemAlloc",
    "cuMemFree",
    "cuMemHostAlloc",
    "cuMemHostRegister",
    "cuIpc",
    "cuCtxSynchronize",
    "cuStreamSynchronize",
    "cuModuleLoad",
];
const SIZES: [usize; 3] = [LEN, 4096, MIB];
const ROUNDS: u64 = 20;

#[function]
pub(super) fn driver_report() -> Report {
    probe::report()
}

/// Over both workers: the costly calls, the copies between devices, and those to or from the host.
async fn count(rig: &Rig, agent: &Agent) -> [u64; 3] {
    let mut counts = [0; 3];
    let processes = if rig.cell.link == Link::Local { 1 } else { 2 };
    for worker in &[DRIVER, SERVER][..processes] {
        let report = agent.call(*worker, driver_report()).await.unwrap();
        let is_costly = |name: &str| COSTLY.iter().any(|start| name.starts_with(start));
        let costly = report.calls.iter().filter(|(name, _)| is_costly(name));
        let copies = |kind| report.copies(kind).count;
        counts[0] += costly.map(|(_, count)| count).sum::<u64>();
        counts[1] += copies(CopyKind::WithinDevice) + copies(CopyKind::BetweenDevices);
        counts[2] += copies(CopyKind::HostToDevice) + copies(CopyKind::DeviceToHost);
    }
    counts
}

async fn warm_traffic_copies_each_tensor_once_and_allocates_nothing(rig: &Rig) {
    let group = rig.pair(Worker::named(SERVER)).await;
    let sources = itertools::iproduct!(rig.sources(), SIZES);
    let xs: Vec<Tensor> = sources.map(|(on, len)| patterned(on, len, len)).collect();
    let echo = async || group.call(SERVER, echo_all(xs.clone())).await.unwrap();
    // A burst, so that the pools grow beyond what one call at a time can need.
    for _ in 0..3 {
        futures::future::join_all((0..4).map(|_| echo())).await;
    }
    let mut last = echo().await;

    let before = count(rig, &group).await;
    assert!(before[0] > 0, "no entry point counts as costly");
    for _ in 0..ROUNDS {
        last = echo().await;
    }
    let after = count(rig, &group).await;
    let [costly, on_devices, through_host] = std::array::from_fn(|at| after[at] - before[at]);
    assert_eq!(costly, 0);
    match rig.cell.paths()[0] {
        // Agents of one process share a storage that stays on its device.
        Path::SameProcess if rig.cell.map == Map::Identity => {
            assert_eq!((on_devices, through_host), (0, 0))
        }
        Path::Ipc | Path::SameProcess => {
            assert_eq!(
                (on_devices, through_host),
                (2 * ROUNDS * xs.len() as u64, 0)
            );
        }
        Path::Staged | Path::StagedForAReason => assert!(on_devices == 0 && through_host > 0),
    }
    assert!(last.iter().all(|x| is_patterned(x, x.numel(), x.numel())));
    assert_eq!(rig.assert_paths(&group, SERVER), rig.pairs());
}
