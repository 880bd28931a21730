//! The link-time registry of converters, and moving a storage between any two of their devices.

use futures_util::{StreamExt, TryStreamExt, stream};
use once_cell::sync::Lazy;

use super::{Converter, Device, DeviceError, Extent, Pieces, Storage};

#[doc(hidden)]
pub struct Registration(pub &'static dyn Converter);

inventory::collect!(Registration);

/// Registers a [`Converter`](crate::device::Converter), given as a constant, at link time.
#[macro_export]
macro_rules! register_converter {
    ($converter:expr) => {
        $crate::__private::inventory::submit!($crate::device::Registration(&$converter));
    };
}

static CONVERTERS: Lazy<Vec<&dyn Converter>> = Lazy::new(|| {
    inventory::iter::<Registration>()
        .map(|entry| entry.0)
        .collect()
});

pub(crate) fn converter_of(device: Device) -> Result<&'static dyn Converter, DeviceError> {
    let kind = device.kind();
    let found = CONVERTERS.iter().find(|converter| converter.kind() == kind);
    (found.copied()).ok_or_else(|| DeviceError::UnknownKind(kind.to_owned()))
}

/// Checks that a device exists, and readies it. It may block.
pub(crate) fn open(device: Device) -> Result<&'static dyn Converter, DeviceError> {
    let converter = converter_of(device)?;
    match converter.device_count()? {
        count if device.index() < count => converter.open(device).map(|()| converter),
        count => Err(DeviceError::NoSuchDevice { device, count }),
    }
}

/// A copy of `extent` on another device. If it goes by way of the host, this waits for it.
pub(crate) fn transfer(extent: Extent, device: Device) -> Result<Storage, DeviceError> {
    let (source, target) = (converter_of(extent.storage.device())?, open(device)?);
    let mut extents = [extent];
    source.capture(&mut extents)?;
    if source.kind() == target.kind()
        && let Some(copy) = source.copy(&extents[0], device)
    {
        return copy;
    }
    let lens = [extents[0].len()];
    let (pieces, mut landing) = (Pieces::new(lens), target.land(device, &lens)?);
    let copied = stream::iter(0..pieces.count())
        .map(|number| source.read(&pieces.cut(&extents, number)))
        .buffered(2)
        .enumerate()
        .map(|(number, host)| {
            let host = host?;
            let bytes = host.as_bytes().expect("a converter reads to the host");
            Ok(landing.write(bytes, &pieces.places(number)))
        })
        .try_buffered(2)
        .try_collect::<()>();
    // Inside a task whose budget is spent, tokio's primitives would never become ready.
    pollster::block_on(tokio::task::coop::unconstrained(copied))?;
    Ok(landing.finish()?.remove(0))
}
