//! The parcel: those storages of a message that go from one device to one device of the peer.

use crate::device::{Device, DeviceError, DeviceMap, Extent, converter_of};
use crate::error::CallErrorKind;

/// Which way a message goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Bound {
    /// To the callee.
    Out,
    /// Back to the caller.
    Back,
}

/// At most one of its two devices is the CPU.
#[derive(Debug)]
pub(crate) struct Parcel {
    pub(crate) source: Device,
    pub(crate) target: Device,
    pub(crate) extents: Vec<Extent>,
}

impl Parcel {
    /// Adds `extent` to the right one of `parcels` and gives its index, unless it stays in host memory.
    #[inline(never)]
    pub(super) fn sort(
        extent: Extent,
        map: &DeviceMap,
        bound: Bound,
        parcels: &mut Vec<Self>,
    ) -> Result<Option<u16>, CallErrorKind> {
        let source = extent.storage.device();
        let target = match map.get(source) {
            None | Some(Device::CPU) if source == Device::CPU => return Ok(None),
            Some(target) => target,
            None => {
                return Err(CallErrorKind::Unmapped {
                    device: source,
                    in_result: bound == Bound::Back,
                    covered: map.iter().map(|(source, _)| source).collect(),
                });
            }
        };
        let index = parcels.iter().position(|parcel| parcel.source == source);
        let index = index.unwrap_or_else(|| {
            let extents = Vec::new();
            parcels.push(Self {
                source,
                target,
                extents,
            });
            parcels.len() - 1
        });
        parcels[index].extents.push(extent);
        Ok(Some(index as u16))
    }

    pub(crate) fn len(&self) -> usize {
        self.extents.iter().map(Extent::len).sum()
    }

    pub(super) fn capture(&mut self) -> Result<(), DeviceError> {
        converter_of(self.source)?.capture(&mut self.extents)
    }

    /// For a parcel that is kept beyond its call.
    pub(crate) fn snapshot_foreign(&mut self) -> Result<(), DeviceError> {
        (self.extents.iter_mut()).try_for_each(Extent::snapshot_if_foreign)
    }
}
