//! The one driver of this process.

use std::process;
use std::sync::OnceLock;

use parking_lot::Mutex;
use rpc_cuda_sim_control::{Report, Setup};
use rpc_sim_streams::Engine;

use crate::error::*;
use crate::faults::Faults;
use crate::folder;
use crate::sites::Sites;
use crate::state::State;

pub(crate) struct Driver {
    pub(crate) setup: Setup,
    /// The host's index of the GPU behind each ordinal.
    pub(crate) gpus: Vec<usize>,
    pub(crate) engine: Engine,
    /// Set by `cuInit`. Work never takes this lock, and nobody waits for work while holding it.
    pub(crate) state: OnceLock<Mutex<State>>,
    /// The running totals. What exists now is filled in on request.
    pub(crate) tally: Mutex<Report>,
    pub(crate) faults: Faults,
    pub(crate) sites: Sites,
    permanent_error: OnceLock<Error>,
    process: u32,
}

impl Driver {
    pub(crate) fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Option<Driver>> = OnceLock::new();
        let start = || Setup::from_env().map(Self::new).map_err(folder::violation);
        let driver = DRIVER.get_or_init(|| start().ok()).as_ref();
        // CUDA does not survive a fork, and the child may have inherited a held lock.
        let driver = driver.filter(|driver| driver.process == process::id());
        driver.ok_or(CUDA_ERROR_NOT_INITIALIZED)
    }

    fn new(setup: Setup) -> Self {
        let gpus = match &setup.visible {
            Some(listed) => {
                let exists = |gpu: &usize| *gpu < setup.devices;
                listed.iter().copied().take_while(exists).collect()
            }
            None => (0..setup.devices).collect(),
        };
        Self {
            gpus,
            engine: Engine::new(folder::violation),
            state: OnceLock::new(),
            tally: Mutex::default(),
            faults: Faults::new(setup.faults.clone()),
            sites: Sites::default(),
            permanent_error: OnceLock::new(),
            process: process::id(),
            setup,
        }
    }

    /// Drops all queued work, and makes `error` the answer to every call that needs a context.
    pub(crate) fn break_devices(&self, error: Error) {
        // The error is set first, so that a wait which the halt ends finds it.
        self.permanent_error.get_or_init(|| error);
        self.engine.halt();
    }

    pub(crate) fn health(&self) -> Result {
        self.permanent_error
            .get()
            .map_or(Ok(()), |&error| Err(error))
    }
}
