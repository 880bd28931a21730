//! The devices of an agent, and the streams that its calls have on them.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::device::{self, Converter, Device, DeviceError, Extent, Storage, Streams, converter_of};
use crate::tensor::Tensor;
use crate::wire::Message;

/// Those that the agent uses, by kind. The CPU is not among them.
pub(super) struct Devices(Vec<(&'static dyn Converter, Arc<[Device]>)>);

impl Devices {
    /// They must have been opened.
    pub(super) fn new(devices: &BTreeSet<Device>) -> Self {
        let devices: Vec<_> = devices.iter().copied().collect();
        let kinds = devices.chunk_by(|a, b| a.kind() == b.kind());
        let with_converter =
            |kind: &[Device]| (converter_of(kind[0]).expect("opened"), kind.into());
        Self(kinds.map(with_converter).collect())
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn all(&self) -> impl Iterator<Item = Device> {
        self.0.iter().flat_map(|(_, kind)| kind.iter().copied())
    }

    pub(super) fn of_kind(&self, kind: &str) -> Arc<[Device]> {
        let found = self.0.iter().find(|known| known.0.kind() == kind);
        found
            .map(|(_, devices)| devices.clone())
            .unwrap_or_default()
    }

    /// The streams for a handler with these arguments.
    #[inline(never)]
    pub(super) fn streams_for(&self, arguments: &mut Message) -> Option<CallStreams> {
        let of_kind = |(converter, devices): &(&dyn Converter, _)| {
            converter.streams(devices, storages_of(*converter, arguments))
        };
        let streams = self.0.iter().filter_map(of_kind);
        let nested = streams.reduce(|outer, inner| Box::new(Nested(outer, inner)));
        nested.map(CallStreams)
    }

    /// As [`Self::streams_for`], for a value that has been placed on `device`, which the agent need not
    /// have been told of. The arguments' CPU tensors move there.
    #[inline(never)]
    pub(super) fn place(
        &self,
        device: Device,
        arguments: &mut Message,
    ) -> Result<Option<CallStreams>, DeviceError> {
        device::open(device)?;
        let mut moved = BTreeMap::new();
        for tensor in arguments
            .tensors_mut()
            .iter_mut()
            .filter(|tensor| tensor.device() == Device::CPU)
        {
            let (storage, view) = (tensor.storage().clone(), &tensor.view);
            let (_, copy) = match moved.entry(storage.identity()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert((
                    storage.clone(),
                    device::transfer(Extent::whole(storage), device)?,
                )),
            };
            *tensor = Tensor::new(copy.clone(), view.dtype, view.layout.clone())
                .expect("it is as long as before");
        }
        Ok(Self::new(&self.all().chain([device]).collect()).streams_for(arguments))
    }

    /// Makes this thread's current streams follow the tensors of a result.
    #[inline(never)]
    pub(super) fn acquire(&self, result: &mut Message) -> Result<(), DeviceError> {
        self.0.iter().try_for_each(
            |&(converter, _)| match &storages_of(converter, result)[..] {
                [] => Ok(()),
                storages => converter.acquire(storages),
            },
        )
    }
}

fn storages_of(converter: &dyn Converter, message: &mut Message) -> Vec<Storage> {
    let is_its = |storage: &&Storage| storage.device().kind() == converter.kind();
    message.on_devices().filter(is_its).cloned().collect()
}

/// A handler's streams, on all kinds of device.
pub(super) struct CallStreams(Box<dyn Streams>);

impl CallStreams {
    /// Runs `work` with `streams`, if there are any, as the current ones.
    #[inline(always)]
    pub(super) fn enter<T>(streams: Option<&Self>, work: impl FnOnce() -> T) -> T {
        let Some(Self(streams)) = streams else {
            return work();
        };
        let (mut work, mut result) = (Some(work), None);
        streams.enter(&mut || result = work.take().map(|work| work()));
        result.expect("streams run the work once")
    }
}

struct Nested(Box<dyn Streams>, Box<dyn Streams>);

impl Streams for Nested {
    fn enter(&self, work: &mut dyn FnMut()) {
        self.0.enter(&mut || self.1.enter(work));
    }
}
