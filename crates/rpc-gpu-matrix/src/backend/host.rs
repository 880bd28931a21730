//! The CPU as a stream that does everything at once, for maps that lead from or to it.

use rpc_core::Tensor;

use super::{Gate, Queue, Stream, Tracking};

pub(super) struct Host;

impl Queue for Host {
    fn is(&self, _: &Stream) -> bool {
        true
    }

    fn as_current(&self, work: &mut dyn FnMut()) {
        work();
    }

    fn gate(&self) -> Gate {
        Box::new(())
    }

    fn wait_for(&self, _: &Stream) {}

    fn fill(&self, x: &mut Tensor, byte: u8) {
        x.as_bytes_mut().unwrap().fill(byte);
    }

    fn fill_untracked(&self, _: &Tensor, _: u8) {
        panic!("shared host memory cannot be written: leave the CPU out of this scenario");
    }

    fn add_with(&self, x: &Tensor, addend: u8, _: Tracking) -> Tensor {
        let sums = x.as_bytes().unwrap().iter().map(|b| b.wrapping_add(addend));
        Tensor::from_vec(sums.collect(), x.shape()).unwrap()
    }
}
