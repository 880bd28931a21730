//! The two sides of a segment that is shared by CUDA IPC, and the order in which they let go of it.
//!
//! CUDA leaves it undefined to free memory that another process has open. So the importer lights a beacon
//! before it asks for a segment, and puts it out only after closing the segment. The exporter frees the
//! segment only after it has seen that, and gives it to nobody else meanwhile.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::CUdeviceptr;
use rpc_core::device::{DeviceError, Extent};

use super::beacon::Beacon;
use super::note::{Nonce, Offer};
use crate::Result;
use crate::copy::{self, Pinned};
use crate::driver::{Allocation, Mapping};
use crate::gpu::Gpu;
use crate::lane::DISPOSAL;
use crate::memory::{Block, Counted, Memory};

/// The pauses between looks at a beacon grow from the first to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(5), Duration::from_secs(1)];
/// A dying process closes its sockets and its GPU context in no set order.
const GRACE: Duration = Duration::from_millis(100);

/// Memory of this process that a peer may have open.
pub(super) struct Exported {
    gpu: &'static Gpu,
    pub(super) address: CUdeviceptr,
    allocation: Option<Allocation>,
    beacon: Nonce,
    _counted: Counted,
}

impl Exported {
    pub(super) fn new(gpu: &'static Gpu, allocation: Allocation, beacon: Nonce) -> Arc<Self> {
        Arc::new(Self {
            gpu,
            address: allocation.address,
            _counted: gpu.arenas.count(allocation.len),
            allocation: Some(allocation),
            beacon,
        })
    }
}

impl Drop for Exported {
    fn drop(&mut self) {
        if let Some(allocation) = self.allocation.take() {
            let counted = self.gpu.quarantined.count(allocation.len);
            quarantine((allocation, counted), self.beacon, PAUSES[0]);
        }
    }
}

fn quarantine(memory: (Allocation, Counted), beacon: Nonce, pause: Duration) {
    DISPOSAL.run_after(pause, move || match Beacon::is_lit(beacon) {
        Ok(false) => DISPOSAL.run_after(GRACE, || drop(memory)),
        Ok(true) | Err(_) => quarantine(memory, beacon, PAUSES[1].min(2 * pause)),
    });
}

/// A peer's memory, open in the context of one of this process's GPUs.
pub(super) struct Imported {
    pub(super) address: CUdeviceptr,
    open: Option<(Mapping, Beacon)>,
}

impl Imported {
    /// It blocks.
    pub(super) fn open(gpu: &Gpu, offer: &Offer, beacon: Beacon) -> Result<Arc<Self>> {
        let mapping = Mapping::open(gpu.context, offer.handle, offer.len)?;
        Ok(Arc::new(Self {
            address: mapping.address,
            open: Some((mapping, beacon)),
        }))
    }

    /// Copies random bytes from `gpu` into a new segment and reads them back, since some hosts offer peer
    /// access and then lose the writes. `then` learns whether they arrived.
    pub(super) fn try_out(
        self: &Arc<Self>,
        gpu: &'static Gpu,
        then: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        let pattern = rpc_core::store::nonce();
        let (len, context) = (pattern.len(), gpu.context);
        let write = || {
            let here = gpu.memory.allocate(len)?;
            let ready = Pinned::copy_of(gpu, &pattern)?.upload(gpu, [(&here, 0..len)])?;
            let here = [Extent::whole(Memory::storage(here, ready))];
            let there = Block::new(context, self.address, len, self.clone());
            Ok(Extent::whole(
                copy::duplicate(gpu, vec![there], &here)?.remove(0),
            ))
        };
        match write() {
            Err(error) => then(Err(error)),
            Ok(there) => copy::download(gpu, &[there], move |read| {
                then(read.and_then(|read| match read.as_ref() == pattern {
                    true => Ok(()),
                    false => Err(DeviceError::Failed("what was written was lost".to_owned())),
                }));
            }),
        }
    }
}

impl Drop for Imported {
    fn drop(&mut self) {
        if let Some((mapping, beacon)) = self.open.take() {
            DISPOSAL.run(|| match mapping.close() {
                Ok(()) => drop(beacon),
                // It may then be open until this process ends.
                Err(_) => mem::forget(beacon),
            });
        }
    }
}
