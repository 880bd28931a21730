//! Simulated memory: where it appears, where its bytes really are, and how processes share it.

mod region;
mod sharing;
mod space;

pub(crate) use region::{Bytes, Kind, Region};
pub(crate) use sharing::{Exporter, Import, Name};
pub(crate) use space::{Regions, Space};
