//! Devices, the storage that lives on them, and the interface of the plug-ins that serve them.
//!
//! This crate knows the CPU alone. Another crate adds a kind of device by implementing
//! [`DeviceMemory`] and [`Converter`], and naming the converter in [`register_converter!`]. Linking
//! that crate is then enough: its tensors travel through host memory, in pipelined pieces. For a
//! shorter way it may also offer a [`Route`].
//!
//! [`register_converter!`]: crate::register_converter

mod assignment;
mod converter;
mod cpu;
mod map;
mod pieces;
mod registry;
mod route;
mod step;
mod storage;

pub(crate) use assignment::{Assignment, Wishes};
pub use converter::{Converter, DeviceError, Landing, Pending, Streams};
pub use map::{DeviceMap, DeviceMapError};
pub(crate) use pieces::Pieces;
#[doc(hidden)]
pub use registry::Registration;
pub(crate) use registry::{converter_of, open, transfer};
pub use route::{Channel, Placement, Push, PushDone, Route};
pub use step::{Axis, Step};
pub use storage::{DeviceMemory, Extent, Storage};

pub use crate::id::{Device, DeviceList, DeviceMaps, MalformedDevice};
pub use crate::memory::Ranges;
pub use crate::settings::variable;
