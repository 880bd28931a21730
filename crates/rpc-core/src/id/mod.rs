//! The names of workers, links and devices.

mod device;
mod transport;
mod worker;

pub use device::{Device, DeviceList, DeviceMaps, MalformedDevice};
pub use transport::{Transport, Transports};
pub use worker::{ToWorker, WorkerId, WorkerInfo, WorkerKey};
