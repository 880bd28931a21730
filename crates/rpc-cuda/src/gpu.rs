//! What this process keeps for each GPU that it uses.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rpc_core::Device;

use crate::Result;
use crate::driver::{Context, Driver, Kernel, Queue, Side};
use crate::memory::{Gauge, Heap};
use crate::stream::Pool;

pub(crate) struct Gpu {
    pub(crate) context: &'static Context,
    pub(crate) legacy: Arc<Queue>,
    pub(crate) streams: Pool,
    pub(crate) memory: Heap,
    pub(crate) pinned: Heap,
    pub(crate) gather_kernel: OnceLock<Kernel>,
    /// Set once an agent or a copy has asked for the device to be readied.
    pub(crate) readied: OnceLock<()>,
    /// The bytes of arenas, of the tensors in them, and of segments that wait for a peer to let go.
    pub(crate) arenas: Gauge,
    pub(crate) adopted: Gauge,
    pub(crate) quarantined: Gauge,
    /// The other GPUs in use whose memory this one can reach.
    peers: Mutex<BTreeSet<Device>>,
}

/// By ordinal.
static GPUS: OnceLock<Vec<OnceLock<Gpu>>> = OnceLock::new();

fn slot(device: Device) -> Result<&'static OnceLock<Gpu>> {
    let driver = Driver::get()?;
    let slots = GPUS.get_or_init(|| {
        (0..driver.device_count())
            .map(|_| OnceLock::new())
            .collect()
    });
    Ok(&slots[driver.ordinal(device)?])
}

impl Gpu {
    /// Its first use makes a context, and may block.
    pub(crate) fn get(device: Device) -> Result<&'static Self> {
        static OPENING: Mutex<()> = Mutex::new(());
        let slot = slot(device)?;
        if let Some(gpu) = slot.get() {
            return Ok(gpu);
        }
        let _alone = OPENING.lock();
        if let Some(gpu) = slot.get() {
            return Ok(gpu);
        }
        let gpu = Self::new(Context::retain(device)?);
        // Now, since it is too slow for the first transfer.
        for other in GPUS.get().into_iter().flatten().filter_map(OnceLock::get) {
            gpu.befriend(other);
            other.befriend(&gpu);
        }
        Ok(slot.get_or_init(|| gpu))
    }

    /// `None` if it has not been used.
    pub(crate) fn in_use(device: Device) -> Result<Option<&'static Self>> {
        Ok(slot(device)?.get())
    }

    fn new(context: &'static Context) -> Self {
        Self {
            context,
            legacy: Arc::new(Queue::legacy(context)),
            streams: Pool::new(context),
            memory: Heap::new(context, Side::Device),
            pinned: Heap::new(context, Side::Host),
            gather_kernel: OnceLock::new(),
            readied: OnceLock::new(),
            arenas: Gauge::new(),
            adopted: Gauge::new(),
            quarantined: Gauge::new(),
            peers: Mutex::default(),
        }
    }

    fn befriend(&self, other: &Self) {
        if self.context.enable_access(other.context) {
            self.peers.lock().insert(other.device());
        }
    }

    pub(crate) fn device(&self) -> Device {
        self.context.device
    }

    /// Whether a copy from here to `other` avoids the host.
    pub(crate) fn reaches(&self, other: &Self) -> bool {
        self.device() == other.device() || self.peers.lock().contains(&other.device())
    }
}
