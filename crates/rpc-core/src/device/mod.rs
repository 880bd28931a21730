//! Devices, the storage that lives on them, and the registry of the converters that serve them.
//!
//! This crate knows the CPU alone. Another crate adds a kind of device by implementing
//! [`DeviceMemory`] and [`Converter`], and naming the converter in [`register_converter!`]. Linking
//! that crate is then enough.
//!
//! [`register_converter!`]: crate::register_converter

mod converter;
mod cpu;
mod storage;

use std::fmt;
use std::str::FromStr;

#[doc(hidden)]
pub use converter::Registration;
pub(crate) use converter::transfer;
pub use converter::{Converter, DeviceError};
pub use storage::{DeviceMemory, Storage};

/// Where a tensor's bytes live, such as `cpu` or `cuda:1`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Device {
    kind: &'static str,
    index: u32,
}

impl Device {
    /// Host memory.
    pub const CPU: Self = Self::new("cpu", 0);

    /// The device with this index among those of one [`Converter::kind`].
    pub const fn new(kind: &'static str, index: u32) -> Self {
        Self { kind, index }
    }

    /// The kind of device, such as `"cpu"`.
    pub fn kind(self) -> &'static str {
        self.kind
    }

    /// Its index among the devices of its kind.
    pub fn index(self) -> u32 {
        self.index
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self == Self::CPU {
            true => f.write_str(self.kind),
            false => write!(f, "{}:{}", self.kind, self.index),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Device {
    type Err = DeviceError;

    /// Reads `kind` or `kind:index`, for any kind that is linked into this program.
    fn from_str(text: &str) -> Result<Self, DeviceError> {
        let (kind, index) = text.split_once(':').unwrap_or((text, "0"));
        let index = (index.trim().parse()).map_err(|_| DeviceError::Malformed(text.to_owned()))?;
        Ok(Self::new(converter::find(kind.trim())?.kind(), index))
    }
}
