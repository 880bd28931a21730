//! The memory behind GPU tensors, and where it comes from.
//!
//! 1. Whoever reads a [`Memory`] follows its readiness, and records the use on its [`Block`].
//! 2. Only the one holder of a block writes to it, after those uses.
//! 3. A block goes back to its home once its last handle is dropped and its uses have passed.

mod block;
mod gauge;
mod heap;
mod space;
#[cfg(test)]
mod space_tests;

use std::sync::Arc;

use rpc_core::device::{DeviceError, DeviceMemory};
use rpc_core::{Device, Storage};

pub(crate) use self::block::Block;
pub(crate) use self::gauge::{Counted, Gauge};
pub(crate) use self::heap::Heap;
pub(crate) use self::space::{AGING, Class, Need, Space, fresh_start};
use crate::Result;
use crate::driver::Marks;

/// What a CUDA storage holds. Several may share a block, each with its own readiness.
#[derive(Clone)]
pub(crate) struct Memory {
    pub(crate) block: Arc<Block>,
    /// The contents are there once these have passed.
    pub(crate) ready: Marks,
    /// Whether its owner may go on writing to it.
    pub(crate) foreign: bool,
}

impl Memory {
    pub(crate) fn storage(block: Arc<Block>, ready: Marks) -> Storage {
        Storage::from_device(Self {
            block,
            ready,
            foreign: false,
        })
    }

    pub(crate) fn of(storage: &Storage) -> Result<&Self> {
        storage.device_memory().ok_or_else(|| {
            let device = storage.device();
            DeviceError::Failed(format!(
                "the tensor is on {device}, in memory that is not rpc-cuda's: call to_device() first"
            ))
        })
    }

    /// When all of `storages` are ready.
    pub(crate) fn readiness<'a>(storages: impl IntoIterator<Item = &'a Storage>) -> Result<Marks> {
        let mut ready = Marks::default();
        for storage in storages {
            ready.add(&Self::of(storage)?.ready);
        }
        Ok(ready)
    }
}

impl DeviceMemory for Memory {
    fn device(&self) -> Device {
        self.block.context.device
    }

    fn size(&self) -> usize {
        self.block.len
    }

    fn is_foreign(&self) -> bool {
        self.foreign
    }
}
