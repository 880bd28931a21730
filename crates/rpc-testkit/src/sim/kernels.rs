//! What a test can compute on the simulated device. Tensors are contiguous, and count as bytes.

use std::ops::Range;
use std::sync::Arc;

use rpc_core::{DType, Storage, Tensor};
use rpc_sim_streams::Work;

use super::Stream;
use super::memory::Memory;

impl Stream {
    /// Sets every byte, after all earlier uses. If the storage is shared, `x` gets a copy first.
    pub fn fill(&self, x: &mut Tensor, byte: u8) {
        let is_alone = |memory: &mut Memory| Arc::get_mut(&mut memory.uses).is_some();
        if !x.device_memory_mut().is_some_and(is_alone) {
            *x = self.enter(x.device(), || x.copy()).expect("a copy");
        }
        self.wait(&Memory::of(x.storage()).uses.lock());
        let filled = self.submit([x.storage()], filling(x, byte));
        x.device_memory_mut::<Memory>().expect("it is alone").ready = filled;
    }

    /// [`Self::fill`] as through a raw pointer: in place, waiting for nothing and telling nobody.
    pub fn fill_untracked(&self, x: &Tensor, byte: u8) {
        self.submit([], filling(x, byte));
    }

    /// A new tensor with `addend` added to each byte of `x`.
    pub fn add(&self, x: &Tensor, addend: u8) -> Tensor {
        self.sum(x, addend, Some(x.storage()))
    }

    /// [`Self::add`] that reads `x` as through a raw pointer.
    pub fn add_untracked(&self, x: &Tensor, addend: u8) -> Tensor {
        self.sum(x, addend, None)
    }

    fn sum(&self, x: &Tensor, addend: u8, tracked: Option<&Storage>) -> Tensor {
        let (span, len) = (span(x), x.numel());
        let mut sum = Memory::new(x.device(), len);
        let (source, target) = (Memory::of(x.storage()).block.clone(), sum.block.clone());
        let accesses = vec![source.reading(span.clone()), target.writing(0..len)];
        let work = Work::new("add", accesses, move || {
            let bytes = &source.bytes.lock()[span];
            *target.bytes.lock() = bytes.iter().map(|b| b.wrapping_add(addend)).collect();
        });
        sum.ready = self.submit(tracked, work);
        Tensor::from_storage(Storage::from_device(sum), DType::U8, &[len], &[1], 0)
            .expect("the view fits")
    }
}

fn span(x: &Tensor) -> Range<usize> {
    assert!(x.is_contiguous() && x.dtype() == DType::U8, "{x:?}");
    x.offset()..x.offset() + x.numel()
}

fn filling(x: &Tensor, byte: u8) -> Work {
    let (block, span) = (Memory::of(x.storage()).block.clone(), span(x));
    Work::new("fill", vec![block.writing(span.clone())], move || {
        block.bytes.lock()[span].fill(byte);
    })
}
