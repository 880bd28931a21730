//! Thin wrappers over the CUDA driver, which is loaded and probed once.
//!
//! Every wrapper makes its context current and restores the thread's own. None of them decides what
//! is ordered after what.
#![allow(unsafe_code, reason = "it calls the driver")]

mod allocation;
mod context;
mod order;
mod process;
mod queue;
mod table;

use std::sync::OnceLock;

use cudarc::driver::sys::{CUdevice, CUuuid};
use rpc_core::Device;
use rpc_core::device::DeviceError;

pub(crate) use self::allocation::{Allocation, IpcHandle, Mapping, Side};
pub(crate) use self::context::{Context, Kernel};
pub(crate) use self::order::{Mark, Marks};
pub(crate) use self::process::is_forked;
pub(crate) use self::queue::Queue;
use self::table::{Failure, Table};
use crate::{KIND, Result};

/// Names a GPU in every process, whatever its ordinal there.
pub(crate) type Uuid = [u8; 16];

const OLDEST_VERSION: i32 = 12000;

pub(crate) struct Driver {
    table: Table,
    /// By ordinal.
    gpus: Vec<(CUdevice, Uuid)>,
}

impl Driver {
    pub(crate) fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Result<Driver, String>> = OnceLock::new();
        process::ensure_not_forked()?;
        let unavailable = |why| DeviceError::Unavailable(format!("CUDA is unavailable: {why}"));
        DRIVER.get_or_init(Self::load).as_ref().map_err(unavailable)
    }

    fn load() -> Result<Self, String> {
        let table = Table::load()?;
        process::watch_forks()?;
        let mut version = 0;
        // SAFETY: the result goes to a local.
        unsafe { table.cuDriverGetVersion(&mut version) }.map_err(|it| table.explain(it))?;
        if version < OLDEST_VERSION {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            return Err(format!(
                "the driver is for CUDA {major}.{minor}: install one for 12.0 or later"
            ));
        }
        match find_gpus(&table).map_err(|failure| table.explain(failure))? {
            gpus if gpus.is_empty() => Err("the driver sees no GPU".to_owned()),
            gpus => Ok(Self { table, gpus }),
        }
    }

    pub(crate) fn device_count(&self) -> u32 {
        self.gpus.len() as u32
    }

    /// The ordinal of `device`, if it is a GPU that this process sees.
    pub(crate) fn ordinal(&self, device: Device) -> Result<usize> {
        let count = self.device_count();
        if device.kind() != KIND {
            Err(DeviceError::Failed(format!(
                "{device} is not a CUDA device"
            )))
        } else if device.index() >= count {
            Err(DeviceError::NoSuchDevice { device, count })
        } else {
            Ok(device.index() as usize)
        }
    }

    pub(crate) fn uuid(&self, device: Device) -> Result<Uuid> {
        Ok(self.gpus[self.ordinal(device)?].1)
    }
}

fn find_gpus(table: &Table) -> Result<Vec<(CUdevice, Uuid)>, Failure> {
    let mut count = 0;
    // SAFETY: the result goes to a local.
    unsafe {
        table
            .cuInit(0)
            .and_then(|()| table.cuDeviceGetCount(&mut count))
    }?;
    let identify = |ordinal| {
        let (mut handle, mut uuid) = (0, CUuuid { bytes: [0; 16] });
        // SAFETY: the results go to locals.
        unsafe {
            table.cuDeviceGet(&mut handle, ordinal)?;
            table.cuDeviceGetUuid_v2(&mut uuid, handle)?;
        }
        Ok((handle, uuid.bytes.map(|byte| byte.to_ne_bytes()[0])))
    };
    (0..count).map(identify).collect()
}

/// A handle that the driver gave, which it accepts from any thread.
struct Handle<T>(*mut T);

// SAFETY: the driver is thread-safe, and nothing here reads through a handle.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: likewise.
unsafe impl<T> Sync for Handle<T> {}
