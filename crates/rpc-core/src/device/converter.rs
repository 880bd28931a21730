//! The interface of a device plug-in, and the link-time registry of them.

use once_cell::sync::Lazy;

use super::{Device, Storage};

/// Moves storage between the host and one kind of device.
pub trait Converter: Sync + 'static {
    /// The name of the kind, in lower case: `"cuda"` for `cuda:0`.
    fn kind(&self) -> &'static str;

    /// How many such devices this process sees. Nothing else is called before this, so a plug-in
    /// can load its driver here and say why it cannot.
    fn device_count(&self) -> Result<u32, DeviceError>;

    /// The bytes of `storage`, which is on a device of this kind, in host memory.
    fn download(&self, storage: &Storage) -> Result<Storage, DeviceError>;

    /// The bytes of `host` on `device`, which is of this kind and exists.
    fn upload(&self, host: &Storage, device: Device) -> Result<Storage, DeviceError>;
}

/// Why a device cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// The text does not name a device.
    #[error("{0:?} is not a device such as cpu or cuda:0")]
    Malformed(String),
    /// No converter of that kind is linked into this program.
    #[error("no plug-in for {0:?} devices is linked into this program")]
    UnknownKind(String),
    /// The index is too high.
    #[error("there is no {device}: this process sees {count} of its kind")]
    NoSuchDevice {
        /// The device asked for.
        device: Device,
        /// How many devices of its kind there are.
        count: u32,
    },
    /// The plug-in failed, for this reason.
    #[error("{0}")]
    Failed(String),
}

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

pub(super) fn find(kind: &str) -> Result<&'static dyn Converter, DeviceError> {
    let found = CONVERTERS
        .iter()
        .find(|converter| converter.kind().eq_ignore_ascii_case(kind));
    found
        .copied()
        .ok_or_else(|| DeviceError::UnknownKind(kind.to_owned()))
}

fn serving(device: Device) -> Result<&'static dyn Converter, DeviceError> {
    let converter = find(device.kind())?;
    match converter.device_count()? {
        count if device.index() < count => Ok(converter),
        count => Err(DeviceError::NoSuchDevice { device, count }),
    }
}

/// The bytes of `storage` on `device`, by way of the host.
pub(crate) fn transfer(storage: &Storage, device: Device) -> Result<Storage, DeviceError> {
    let target = serving(device)?;
    if storage.device() == device {
        return Ok(storage.clone());
    }
    target.upload(&serving(storage.device())?.download(storage)?, device)
}
