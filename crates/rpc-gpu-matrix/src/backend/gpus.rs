//! What GPUs this host really has.
#![allow(unsafe_code, reason = "it calls the driver")]

use std::fmt;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rpc_cuda::cudarc::driver::sys::CUdevice_attribute::*;
use rpc_cuda::cudarc::driver::{result, sys};
use rpc_cuda_sim::probe::{self, Loaded};

/// The real GPUs that this process sees. Looking makes no context on them.
pub(crate) struct Gpus {
    pub(crate) names: Vec<String>,
    devices: Vec<sys::CUdevice>,
}

pub(crate) fn host_has_driver() -> bool {
    // SAFETY: it loads the driver, whose initializers are harmless.
    unsafe { sys::is_culib_present() }
}

impl Gpus {
    pub(crate) fn find() -> Result<Self> {
        let count = rpc_cuda::device_count().context("this needs a GPU")?;
        ensure!(count > 0, "this needs a GPU, and the driver shows none");
        ensure!(
            probe::loaded() == Loaded::Real,
            "this needs a GPU, and the driver is the stand-in"
        );
        let devices: Vec<_> = (0..count as i32).map(result::device::get).try_collect()?;
        let names = devices
            .iter()
            .copied()
            .map(result::device::get_name)
            .try_collect()?;
        Ok(Self { names, devices })
    }

    /// For each ordered pair of the first `count`, whether the one reaches the other.
    pub(crate) fn peer_access(&self, count: u32) -> impl Iterator<Item = bool> {
        self.devices[..count as usize]
            .iter()
            .permutations(2)
            .map(|pair| {
                let mut reaches = 0;
                // SAFETY: the driver gave both devices, and the result goes to a local.
                let asked = unsafe { sys::cuDeviceCanAccessPeer(&mut reaches, *pair[0], *pair[1]) };
                asked.result().is_ok() && reaches != 0
            })
    }
}

impl fmt::Display for Gpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let facts = [
            ("L2 cache, bytes", CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
            (
                "compute mode (0 is shared)",
                CU_DEVICE_ATTRIBUTE_COMPUTE_MODE,
            ),
            ("shared through MPS", CU_DEVICE_ATTRIBUTE_MPS_ENABLED),
            ("offers IPC events", CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED),
            (
                "offers virtual memory management",
                CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED,
            ),
            (
                "offers its descriptors",
                CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
            ),
        ];
        for (index, (name, &device)) in self.names.iter().zip(&self.devices).enumerate() {
            writeln!(f, "cuda:{index}: {name}")?;
            for (fact, attribute) in facts {
                // SAFETY: the driver gave the device.
                match unsafe { result::device::get_attribute(device, attribute) } {
                    Ok(value) => writeln!(f, "  {fact}: {value}")?,
                    Err(error) => writeln!(f, "  {fact}: unknown ({error})")?,
                }
            }
        }
        let access: Vec<_> = self.peer_access(self.devices.len() as u32).collect();
        let with = access.iter().filter(|&&has| has).count();
        writeln!(
            f,
            "{with} of {} ordered pairs have peer access",
            access.len()
        )
    }
}
