//! The simulated device's memory, and what is known about its readiness and uses.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use rpc_core::device::DeviceMemory;
use rpc_core::{Device, Storage};
use rpc_sim_streams::{Access, Buffer, Mark};

use super::{DEVICES, ENGINE, POISON};

static IN_USE: [AtomicUsize; DEVICES as usize] = [const { AtomicUsize::new(0) }; _];

fn in_use(device: Device) -> &'static AtomicUsize {
    &IN_USE[device.index() as usize]
}

/// One allocation. Queued work holds it, so it outlives its last use.
pub(super) struct Block {
    device: Device,
    buffer: Buffer,
    len: usize,
    pub(super) bytes: Mutex<Vec<u8>>,
    owner: Option<Box<dyn Send + Sync>>,
}

impl Block {
    pub(super) fn reading(&self, range: Range<usize>) -> Access {
        Access::read(self.buffer, range.start as u64..range.end as u64)
    }

    pub(super) fn writing(&self, range: Range<usize>) -> Access {
        Access::write(self.buffer, range.start as u64..range.end as u64)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        in_use(self.device).fetch_sub(self.len, Relaxed);
    }
}

/// A handle to a block. A captured storage is a clone with a later `ready`.
#[derive(Clone)]
pub(super) struct Memory {
    pub(super) block: Arc<Block>,
    pub(super) ready: Mark,
    /// Shared by all handles, and by nothing else.
    pub(super) uses: Arc<Mutex<Mark>>,
}

impl Memory {
    pub(super) fn new(device: Device, len: usize) -> Self {
        Self::owned_by(device, len, None)
    }

    fn owned_by(device: Device, len: usize, owner: Option<Box<dyn Send + Sync>>) -> Self {
        in_use(device).fetch_add(len, Relaxed);
        let block = Block {
            device,
            buffer: ENGINE.buffer(),
            len,
            bytes: Mutex::new(vec![POISON; len]),
            owner,
        };
        Self {
            block: Arc::new(block),
            ready: Mark::default(),
            uses: Arc::default(),
        }
    }

    pub(super) fn of(storage: &Storage) -> &Self {
        storage.device_memory().expect("it is on a sim device")
    }
}

impl DeviceMemory for Memory {
    fn device(&self) -> Device {
        self.block.device
    }

    fn size(&self) -> usize {
        self.block.len
    }

    fn is_foreign(&self) -> bool {
        self.block.owner.is_some()
    }
}

/// Memory that counts as another library's. `owner` is dropped after its last use.
pub fn foreign(device: Device, len: usize, owner: impl Send + Sync + 'static) -> Storage {
    Storage::from_device(Memory::owned_by(device, len, Some(Box::new(owner))))
}

/// The bytes that this process holds on `device`, once all work that can run has run.
pub fn bytes_in_use(device: Device) -> usize {
    ENGINE.advance(&ENGINE.record_all());
    in_use(device).load(Relaxed)
}
