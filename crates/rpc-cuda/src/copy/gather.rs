//! Strided copies on a GPU.
#![allow(unsafe_code, reason = "it launches a kernel")]

use std::ffi::CStr;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use rpc_core::Storage;
use rpc_core::device::{Axis, Extent, Step};

use super::{Work, capture};
use crate::Result;
use crate::driver::Kernel;
use crate::gpu::Gpu;
use crate::memory::{Block, Memory};

const PTX: &str = concat!(include_str!("gather.ptx"), "\0");
const THREADS: u64 = 256;
/// Enough to fill any GPU. The kernel needs the grid's size to fit 32 bits.
const MOST_BLOCKS: u64 = 1 << 14;
const WIDEST: u64 = 16;
/// A step's axes, and its run.
const MOST_AXES: usize = 65;

/// The kernel's parameter.
#[repr(C)]
struct Plan {
    source: CUdeviceptr,
    target: CUdeviceptr,
    units: u64,
    /// The bytes of a unit.
    width: u64,
    /// The count, source stride and target stride of each, the innermost first.
    axes: [[u64; 3]; MOST_AXES],
}

const _: () = assert!(size_of::<Plan>() == 1592, "as gather.ptx declares it");

impl Plan {
    fn new(step: &Step, source: CUdeviceptr, target: CUdeviceptr) -> Self {
        let repeating = || step.axes.iter().rev().filter(|axis| axis.count > 1);
        let strides = repeating().fold(step.run, |bits, axis| bits | axis.from | axis.to);
        let width = 1 << (source | target | strides as u64 | WIDEST).trailing_zeros();
        let run = [step.run as u64 / width, width, width];
        let outer = repeating().map(|axis| [axis.count, axis.from, axis.to].map(|n| n as u64));
        let mut axes = [[1, 0, 0]; MOST_AXES];
        let inner = [run].into_iter().filter(|&[count, ..]| count > 1);
        for (index, axis) in inner.chain(outer).enumerate() {
            axes[index] = axis;
        }
        Self {
            source,
            target,
            units: axes.iter().map(|[count, ..]| count).product(),
            width,
            axes,
        }
    }
}

/// Its first use compiles the kernel, and may block. A failure is not remembered, since a device that is
/// full for the moment causes one too.
pub(crate) fn gather_kernel(gpu: &Gpu) -> Result<&Kernel> {
    if let Some(kernel) = gpu.gather_kernel.get() {
        return Ok(kernel);
    }
    let ptx = CStr::from_bytes_with_nul(PTX.as_bytes()).expect("it ends in its only NUL");
    let kernel = gpu.context.load_kernel(ptx, c"gather")?;
    Ok(gpu.gather_kernel.get_or_init(|| kernel))
}

/// See [`Converter::gather`](rpc_core::device::Converter::gather).
pub(crate) fn gather(source: &Storage, steps: &[Step], len: usize) -> Result<Storage> {
    let gpu = Gpu::get(source.device())?;
    let (from, to) = (&Memory::of(source)?.block, gpu.memory.allocate(len)?);
    let mut extents = [Extent::whole(source.clone())];
    capture(gpu, &mut extents)?;
    let ready = Work::reading(gpu, &extents, |work| {
        if !matches!(steps, [step] if step.fills(len)) {
            work.zero(&to)?;
        }
        (steps.iter()).try_for_each(|step| apply(work, gpu, step, from, &to))
    })?;
    Ok(Memory::storage(to, ready))
}

fn apply(
    work: &mut Work,
    gpu: &Gpu,
    step: &Step,
    from: &Arc<Block>,
    to: &Arc<Block>,
) -> Result<()> {
    if step.run == 0 || step.axes.iter().any(|axis| axis.count == 0) {
        return Ok(());
    } else if step.axes.iter().all(|axis| axis.count == 1) {
        return work.copy(to, step.to, from, step.from..step.from + step.run);
    }
    let span = |start: usize, stride: fn(&Axis) -> usize| {
        let reaches = step.axes.iter().map(|axis| (axis.count - 1) * stride(axis));
        start..start + reaches.sum::<usize>() + step.run
    };
    let source = work.touch(from, span(step.from, |axis| axis.from));
    let target = work.touch(to, span(step.to, |axis| axis.to));
    let mut plan = Plan::new(step, source, target);
    let shape = [plan.units.div_ceil(THREADS).min(MOST_BLOCKS), THREADS].map(|n| n as u32);
    // SAFETY: the plan is the kernel's parameter, and leads it only to the spans just touched.
    unsafe { work.queue.launch(gather_kernel(gpu)?, shape, &mut plan) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The real grid is so large that only a view of many mebibytes would do.
    #[test]
    #[cfg(target_os = "linux")]
    fn a_grid_with_fewer_threads_than_units_moves_them_all() {
        use rpc_core::{DType, Device, Tensor};

        rpc_cuda_sim::with_stand_in(Default::default(), || {
            let gpu = Gpu::get(crate::cuda(0)).unwrap();
            let bytes: Vec<u8> = (0..=255).collect();
            let x = Tensor::from_slice(&bytes, &[256]).unwrap();
            let extents = [Extent::whole(
                x.to_device(gpu.device()).unwrap().storage().clone(),
            )];
            let axis = |count, from, to| Axis { count, from, to };
            let step = Step {
                from: 0,
                to: 0,
                run: 3,
                axes: vec![axis(5, 50, 21), axis(7, 5, 3)],
            };
            let mut expected = [0; 5 * 7 * 3];
            step.apply(&bytes, &mut expected);

            let from = &Memory::of(&extents[0].storage).unwrap().block;
            let to = gpu.memory.allocate(expected.len()).unwrap();
            let ready = Work::reading(gpu, &extents, |work| {
                let [source, target] = [from, &to].map(|block| work.touch(block, 0..block.len));
                let mut plan = Plan::new(&step, source, target);
                // SAFETY: the step lies within the blocks just touched.
                unsafe { work.queue.launch(gather_kernel(gpu)?, [2, 4], &mut plan) }
            });
            let storage = Memory::storage(to, ready.unwrap());
            let y = Tensor::filling(storage, DType::U8, &[expected.len()]).unwrap();
            assert_eq!(
                y.to_device(Device::CPU).unwrap().as_bytes().unwrap(),
                expected
            );
        });
    }

    #[test]
    fn a_unit_is_as_wide_as_all_addresses_allow() {
        let width = |source, run, stride| {
            let axis = |count, from| Axis {
                count,
                from,
                to: run,
            };
            // An axis that does not repeat has no say.
            let axes = vec![axis(1, 1), axis(3, stride)];
            let (from, to) = (0, 0);
            Plan::new(
                &Step {
                    from,
                    to,
                    run,
                    axes,
                },
                source,
                512,
            )
            .width
        };
        assert_eq!(width(1024, 64, 128), 16);
        assert_eq!(width(1032, 64, 128), 8);
        assert_eq!(width(1024, 12, 128), 4);
        assert_eq!(width(1024, 64, 130), 2);
        assert_eq!(width(1025, 64, 128), 1);
    }
}
