//! The converter for host memory.

use super::{Converter, Device, DeviceError, Storage};

struct Cpu;

crate::register_converter!(Cpu);

// Storage is never written while it is shared, so a second handle is as good as a copy.
impl Converter for Cpu {
    fn kind(&self) -> &'static str {
        Device::CPU.kind()
    }

    fn device_count(&self) -> Result<u32, DeviceError> {
        Ok(1)
    }

    fn download(&self, storage: &Storage) -> Result<Storage, DeviceError> {
        Ok(storage.clone())
    }

    fn upload(&self, host: &Storage, _: Device) -> Result<Storage, DeviceError> {
        Ok(host.clone())
    }
}
