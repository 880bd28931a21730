//! Works out the cells, and sorts their scenarios into jobs and those that cannot run here.

use anyhow::{Result, ensure};

use super::job::Job;
use super::{Cell, Link, Map, Options, Outcome, Verdict};
use crate::backend::{Driver, Gpus, host_has_driver};
use crate::scenarios::{self, Needs, Scenario};

pub(super) fn plan(options: &Options) -> Result<(Vec<Job>, Vec<Outcome>)> {
    let is_known = |count| [1, 2, 4].contains(count);
    ensure!(
        options.devices.iter().all(is_known),
        "the matrix has 1, 2 or 4 devices"
    );
    let gpus = (options.driver == Driver::Real)
        .then(Gpus::find)
        .transpose()?;
    let is_chosen = |scenario: &&Scenario| {
        options.only.is_empty() || options.only.iter().any(|part| scenario.name.contains(part))
    };
    let (mut jobs, mut not_run) = (Vec::new(), Vec::new());
    for cell in cells(options) {
        let mut together = Vec::new();
        for scenario in scenarios::all()
            .filter(is_chosen)
            .filter(|it| (it.scope.cells)(&cell))
        {
            let lack = gpus.as_ref().and_then(|gpus| lack_of_gpus(gpus, &cell));
            match lack.or_else(|| obstacle(options, scenario).map(str::to_owned)) {
                Some(why) => not_run.push(Outcome {
                    cell,
                    scenario,
                    verdict: Verdict::NotRun(why),
                }),
                None if scenario.scope.alone => jobs.push(Job {
                    cell,
                    scenarios: vec![scenario],
                }),
                None => together.push(scenario),
            }
        }
        jobs.extend((!together.is_empty()).then_some(Job {
            cell,
            scenarios: together,
        }));
    }
    // If time runs out, it is on the scenarios that tell least for their cost.
    jobs.sort_by_key(|job| (job.scenarios[0].scope.heavy, job.scenarios[0].scope.alone));
    Ok((jobs, not_run))
}

fn cells(options: &Options) -> Vec<Cell> {
    let (driver, is_cuda) = (options.driver, options.driver != Driver::Testkit);
    let mut links = vec![Link::Local, Link::Shm, Link::Tcp];
    links.extend(is_cuda.then_some(Link::TcpNoIpc));
    links.retain(|link| options.links.is_empty() || options.links.contains(link));
    let maps = [Map::Identity, Map::Rotated, Map::ThroughCpu];
    itertools::iproduct!(options.devices.clone(), maps, links, [true, false])
        .map(|(devices, map, link, peer_access)| Cell {
            driver,
            devices,
            map,
            link,
            peer_access,
        })
        .filter(|cell| cell.devices > 1 || cell.map != Map::Rotated)
        .filter(|cell| !cell.peer_access || (cell.devices > 1 && is_cuda))
        .collect()
}

fn lack_of_gpus(gpus: &Gpus, cell: &Cell) -> Option<String> {
    let (wanted, present) = (cell.devices, gpus.names.len());
    if wanted as usize > present {
        return Some(format!(
            "it needs {wanted} GPUs, and this host has {present}"
        ));
    }
    let fits = gpus.peer_access(wanted).all(|has| has == cell.peer_access);
    let with = if cell.peer_access { "with" } else { "without" };
    (!fits).then(|| format!("it needs {wanted} GPUs {with} peer access"))
}

fn obstacle(options: &Options, scenario: &Scenario) -> Option<&'static str> {
    match (scenario.scope.needs, options.driver) {
        (Needs::Cuda | Needs::StandIn | Needs::NoDriver, Driver::Testkit) => {
            Some("it is about rpc-cuda")
        }
        (Needs::StandIn, Driver::Real) => Some("it needs the stand-in's counts or faults"),
        (Needs::Breakable, Driver::Real) => Some("it would crash a real GPU's context on purpose"),
        (Needs::NoDriver, _) if host_has_driver() => Some("this host has a CUDA driver"),
        _ if scenario.scope.heavy && !options.heavy => Some("it runs only with --heavy"),
        _ => None,
    }
}
