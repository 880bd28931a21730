//! One push, from its start until its outcome is known.

use rpc_core::Device;
use rpc_core::device::{DeviceError, Extent, Push, PushDone};

use crate::gpu::Gpu;

/// Neither finish nor drop it under a lock: both run the core's code.
pub(super) struct Job {
    pub(super) source: &'static Gpu,
    /// The peer's device.
    pub(super) target: Device,
    pub(super) extents: Vec<Extent>,
    pub(super) done: PushDone,
}

impl Job {
    /// `None` if it is over already.
    pub(super) fn new(extents: Vec<Extent>, target: Device, done: PushDone) -> Option<Self> {
        let nothing = || DeviceError::Failed("a parcel has no storages".to_owned());
        let first = extents.first().ok_or_else(nothing);
        match first.and_then(|extent| Gpu::get(extent.storage.device())) {
            Ok(source) => Some(Self {
                source,
                target,
                extents,
                done,
            }),
            Err(error) => {
                done(Err(error));
                None
            }
        }
    }

    /// The sizes of the extents that need room.
    pub(super) fn lens(&self) -> Vec<usize> {
        let lens = self.extents.iter().map(Extent::len);
        lens.filter(|&len| len > 0).collect()
    }

    pub(super) fn has_foreign(&self) -> bool {
        self.extents.iter().any(|it| it.storage.is_foreign())
    }

    /// Makes it fit to go on after its call has returned, and passes it to `then`.
    pub(super) fn detach(mut self, then: impl FnOnce(Self)) {
        match (self.extents.iter_mut()).try_for_each(Extent::snapshot_if_foreign) {
            Ok(()) => then(self),
            Err(error) => (self.done)(Err(error)),
        }
    }

    pub(super) fn decline(self, reason: String) {
        self.detach(|Self { extents, done, .. }| done(Ok(Push::Declined { extents, reason })));
    }
}
