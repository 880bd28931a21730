//! How devices are named, one by one and in settings.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

const LONGEST_KIND: usize = 12;

/// Where a tensor's bytes live, such as `cpu` or `cuda:1`.
///
/// It is only a name, so a worker can speak of its peers' devices without their plug-in.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Device {
    /// Padded with zeros.
    kind: [u8; LONGEST_KIND],
    index: u32,
}

/// Text that does not name a device.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a device such as cpu or cuda:0")]
pub struct MalformedDevice(String);

impl Device {
    /// Host memory.
    pub const CPU: Self = Self::new("cpu", 0);

    /// The device with this index among those of one kind.
    ///
    /// # Panics
    /// Unless `kind` is 1 to 12 letters, digits or underscores.
    pub const fn new(kind: &str, index: u32) -> Self {
        Self::checked(kind, index).expect("a kind of device is 1 to 12 letters or digits")
    }

    const fn checked(kind: &str, index: u32) -> Option<Self> {
        let (name, mut kind, mut at) = (kind.as_bytes(), [0; LONGEST_KIND], 0);
        while at < name.len() {
            if at == LONGEST_KIND || !(name[at].is_ascii_alphanumeric() || name[at] == b'_') {
                return None;
            }
            kind[at] = name[at].to_ascii_lowercase();
            at += 1;
        }
        if at == 0 {
            None
        } else {
            Some(Self { kind, index })
        }
    }

    /// The kind of device, such as `"cpu"`.
    pub fn kind(&self) -> &str {
        let padded = str::from_utf8(&self.kind).expect("a kind is ASCII");
        padded.trim_end_matches('\0')
    }

    /// Its index among the devices of its kind.
    pub fn index(self) -> u32 {
        self.index
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self == Self::CPU {
            true => f.write_str(self.kind()),
            false => write!(f, "{}:{}", self.kind(), self.index),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Device {
    type Err = MalformedDevice;

    /// Reads `kind:index`, or `kind` for index 0.
    fn from_str(text: &str) -> Result<Self, MalformedDevice> {
        let (kind, index) = text.split_once(':').unwrap_or((text, "0"));
        (index.trim().parse().ok())
            .and_then(|index| Self::checked(kind.trim(), index))
            .filter(|device| !device.kind[0].is_ascii_digit())
            .ok_or_else(|| MalformedDevice(text.trim().to_owned()))
    }
}

impl Serialize for Device {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Device {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.parse().map_err(serde::de::Error::custom)
    }
}

/// The devices that a worker uses. As text: `cuda:0, cuda:1`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceList(pub(crate) Option<Vec<Device>>);

impl<I: IntoIterator<Item = Device>> From<I> for DeviceList {
    fn from(devices: I) -> Self {
        Self(Some(devices.into_iter().collect()))
    }
}

impl FromStr for DeviceList {
    type Err = MalformedDevice;

    fn from_str(text: &str) -> Result<Self, MalformedDevice> {
        let devices: Result<_, _> = entries(text).map(str::parse).collect();
        Ok(Self(Some(devices?)))
    }
}

/// A worker's device maps, not yet checked: each entry is a source, a peer and that peer's device.
/// As text: `cuda:0=server/cuda:1, cpu=server/cuda:0`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceMaps(pub(crate) Vec<(Device, String, Device)>);

impl FromStr for DeviceMaps {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let entry = |entry: &str| {
            let (source, (peer, target)) = (entry.split_once('='))
                .and_then(|(source, target)| Some((source, target.split_once('/')?)))
                .ok_or_else(|| format!("{entry:?} is not of the form cuda:0=server/cuda:1"))?;
            let device = |text: &str| text.parse::<Device>().map_err(|error| error.to_string());
            Ok((device(source)?, peer.trim().to_owned(), device(target)?))
        };
        entries(text).map(entry).collect::<Result<_, _>>().map(Self)
    }
}

fn entries(text: &str) -> impl Iterator<Item = &str> {
    let entries = text.split([',', ';', '\n']).map(str::trim);
    entries.filter(|entry| !entry.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_are_read_as_people_type_them() {
        assert_eq!(" CUDA: 1\n".parse(), Ok(Device::new("cuda", 1)));
        assert_eq!("cuda".parse(), Ok(Device::new("cuda", 0)));
        assert_eq!("cpu:0".parse(), Ok(Device::CPU));
        let maps = " Cuda:0 = ps:1 / cuda:1 ,cpu=ps:1/cuda:0,\n".parse();
        let entry = |source, target| (source, "ps:1".to_owned(), Device::new("cuda", target));
        let entries = vec![entry(Device::new("cuda", 0), 1), entry(Device::CPU, 0)];
        assert_eq!(maps, Ok(DeviceMaps(entries)));
    }

    #[test]
    fn what_names_no_device_is_refused() {
        for text in ["", "0", "cuda:-1", "cuda:", "cu da", "much_too_long:0", "é"] {
            assert!(text.parse::<Device>().is_err(), "{text:?}");
        }
        assert!("cuda:0=cuda:1".parse::<DeviceMaps>().is_err());
    }
}
