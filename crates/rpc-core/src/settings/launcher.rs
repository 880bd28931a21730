//! What a launcher's own variables add to the settings.

use std::ffi::OsString;

use super::{Overrides, Settings, parse, read, whole};
use crate::error::JoinError;

/// The variables for the rank and the size, innermost launcher first: `mpirun` may run in a Slurm
/// job, and a job's step may have fewer tasks than the job.
const LAUNCHERS: [(&str, &str); 3] = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
];

pub(super) fn complete(
    settings: &mut Settings,
    given: &Overrides,
    variable: impl Fn(&'static str) -> Option<OsString>,
) -> Result<(), JoinError> {
    // torchrun vouches only for the address that it set itself.
    if given.launcher_hosts_store.is_none() {
        let host = read(variable("MASTER_ADDR"), parse::<String>);
        let port = read(variable("MASTER_PORT"), whole::<u16>);
        settings.launcher_hosts_store &=
            host == Ok(Some(settings.master_addr.clone())) && port == Ok(settings.master_port);
    }

    // Slurm's and Open MPI's ranks are left out too: each launch counts from 0, so they would clash.
    if settings.elastic {
        settings.world_size = None;
        return Ok(());
    }

    let number = |name| {
        read(variable(name), whole::<u32>).map_err(|problem| JoinError::Setting { name, problem })
    };
    for (rank, size) in LAUNCHERS {
        if settings.rank.is_some() && settings.world_size.is_some() {
            break;
        }
        let (Some(rank), Some(size)) = (number(rank)?, number(size)?) else {
            continue;
        };
        // Otherwise the launcher started some parent of this worker, and speaks of another group.
        let agrees = |ours: Option<u32>, theirs| ours.is_none_or(|ours| ours == theirs);
        if agrees(settings.rank, rank) && agrees(settings.world_size, size) {
            settings.rank = given.rank.unwrap_or(Some(rank));
            settings.world_size = given.world_size.unwrap_or(Some(size));
        }
        break;
    }

    // The roster would say so too, but only once the store is found, which may be never.
    match (settings.rank, settings.world_size) {
        (Some(rank), Some(size)) if rank >= size => Err(JoinError::Setting {
            name: "RANK",
            problem: format!(
                "cannot be {rank} in a group of {size}: ranks count from 0 and stay below WORLD_SIZE"
            ),
        }),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::resolve;
    use super::*;

    const SLURM: [(&str, &str); 2] = [("SLURM_PROCID", "5"), ("SLURM_NTASKS", "8")];

    fn place(more: &[(&str, &str)]) -> (Option<u32>, Option<u32>) {
        let settings = resolve(Overrides::default(), &[more, &SLURM].concat()).unwrap();
        (settings.rank, settings.world_size)
    }

    #[test]
    fn the_innermost_launcher_gives_the_rank_and_the_size() {
        assert_eq!(place(&[]), (Some(5), Some(8)));
        assert_eq!(
            place(&[("SLURM_STEP_NUM_TASKS", "6\n")]),
            (Some(5), Some(6))
        );
        let mpi = [("OMPI_COMM_WORLD_RANK", "1"), ("OMPI_COMM_WORLD_SIZE", "2")];
        assert_eq!(place(&mpi), (Some(1), Some(2)));
        assert_eq!(
            place(&[("RANK", "0"), ("WORLD_SIZE", "3")]),
            (Some(0), Some(3))
        );
    }

    #[test]
    fn a_launcher_that_speaks_of_another_group_is_ignored() {
        assert_eq!(place(&[("WORLD_SIZE", "8")]), (Some(5), Some(8)));
        assert_eq!(place(&[("WORLD_SIZE", "2")]), (None, Some(2)));
        assert_eq!(place(&[("RANK", "1")]), (Some(1), None));
    }

    #[test]
    fn an_elastic_worker_takes_no_size_and_only_a_rank_that_it_was_given() {
        let elastic = ("TENSOR_RPC_ELASTIC", "Yes");
        assert_eq!(place(&[elastic]), (None, None));
        let given = [elastic, ("RANK", "7"), ("WORLD_SIZE", "2")];
        assert_eq!(place(&given), (Some(7), None));
    }

    #[test]
    fn a_bad_rank_names_its_variable() {
        for variables in [
            [("SLURM_PROCID", "first"), ("SLURM_NTASKS", "2")],
            [("RANK", "2"), ("WORLD_SIZE", "2")],
        ] {
            let error = resolve(Overrides::default(), &variables).unwrap_err();
            assert!(error.to_string().starts_with(variables[0].0), "{error}");
        }
    }

    #[test]
    fn torchrun_hosts_only_the_store_that_it_named() {
        let torchrun = [
            ("TORCHELASTIC_USE_AGENT_STORE", "True"),
            ("MASTER_ADDR", "localhost"),
            ("MASTER_PORT", "29500"),
        ];
        for (port, hosted) in [(None, true), (Some(29500), true), (Some(29501), false)] {
            let overrides = Overrides {
                master_port: port.map(Some),
                ..Overrides::default()
            };
            let settings = resolve(overrides, &torchrun).unwrap();
            assert_eq!(settings.launcher_hosts_store, hosted);
        }
    }
}
