//! The names of workers, links, devices and values.

mod address;
mod device;
mod transport;
mod value;
mod worker;

pub use address::Address;
pub use device::{Device, DeviceList, DeviceMaps, MalformedDevice};
pub use transport::{Transport, Transports};
pub(crate) use value::ValueKey;
pub use worker::{Seat, ToWorker, WorkerId, WorkerInfo, WorkerKey};
