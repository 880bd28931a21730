//! The simulated device type of rpc-testkit as a backend.

use std::sync::Arc;

use rpc_core::{Device, Storage, Tensor};
use rpc_testkit::sim;

use super::{Backend, Gate, Queue, Stream, Tracking};

pub(super) struct Testkit;

impl Backend for Testkit {
    fn device(&self, index: u32) -> Device {
        sim::sim(index)
    }

    fn device_count(&self) -> u32 {
        sim::DEVICES
    }

    fn current_stream(&self, device: Device) -> Stream {
        Box::new(OnDevice(sim::Stream::current(device), device))
    }

    fn new_stream(&self, device: Device) -> Stream {
        Box::new(OnDevice(sim::Stream::new(), device))
    }

    fn foreign(&self, device: Device, len: usize, owner: Arc<()>) -> Storage {
        sim::foreign(device, len, owner)
    }

    fn bytes_in_use(&self, device: Device) -> usize {
        sim::bytes_in_use(device)
    }

    fn break_devices(&self) {
        sim::break_devices();
    }
}

struct OnDevice(sim::Stream, Device);

impl Queue for OnDevice {
    fn is(&self, other: &Stream) -> bool {
        self.0 == other.as_kind::<Self>().0
    }

    fn as_current(&self, work: &mut dyn FnMut()) {
        self.0.enter(self.1, work);
    }

    fn gate(&self) -> Gate {
        Box::new(self.0.gate())
    }

    fn wait_for(&self, other: &Stream) {
        self.0.wait_for(&other.as_kind::<Self>().0);
    }

    fn fill(&self, x: &mut Tensor, byte: u8) {
        self.0.fill(x, byte);
    }

    fn fill_untracked(&self, x: &Tensor, byte: u8) {
        self.0.fill_untracked(x, byte);
    }

    fn add_with(&self, x: &Tensor, addend: u8, tracking: Tracking) -> Tensor {
        match tracking {
            Tracking::Full => self.0.add(x, addend),
            // Queued work always keeps its memory on this device.
            Tracking::UseOnly | Tracking::None => self.0.add_untracked(x, addend),
        }
    }
}
