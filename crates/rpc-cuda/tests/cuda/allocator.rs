//! When memory is reused, and when it goes back to the driver.

use rpc_core::device::DeviceError;
use rpc_core::{DType, Tensor, TensorError};
use rpc_cuda::{CudaTensor, Stream, empty_cache};
use rpc_cuda_sim::{Setup, probe, with_stand_in};
use rpc_testkit::{MIB, until_blocking};

use crate::rig::*;

fn settle() {
    until_blocking("all blocks to be back", || stats().in_use == 0);
}

#[test]
fn a_block_is_reused_only_after_every_reader_has_passed() {
    on_one_gpu(|| {
        let x = patterned(MIB, 0);
        let (readers, place) = ([(); 2].map(|()| Stream::new(GPU).unwrap()), address(&x));
        let [first, second] = readers.each_ref().map(shut);
        let copies = readers.each_ref().map(|reader| copy_on(&x, reader));
        drop(x);
        first.open();
        readers[0].synchronize().unwrap();
        let meanwhile = zeros(MIB);
        assert_ne!(address(&meanwhile), place);
        second.open();
        until_blocking("the block to be back", || stats().in_use == 3 * MIB);
        assert_eq!(address(&zeros(MIB)), place);
        assert!(copies.iter().all(|copy| is_patterned(copy, MIB, 0)));
    });
}

#[test]
fn changing_sizes_are_served_from_the_cache_until_it_is_emptied() {
    on_one_gpu(|| {
        drop((zeros(1), zeros(20 * MIB)));
        let allocations = || probe::report().calls("cuMemAlloc_v2");
        let before = allocations();
        for step in 1..40 {
            settle();
            drop(zeros(step * step * 4099));
        }
        settle();
        assert_eq!(
            (allocations(), probe::report().calls("cuMemFree_v2")),
            (before, 0)
        );
        empty_cache(GPU).unwrap();
        assert_eq!((stats().cached, probe::report().device_bytes), (0, 0));
    });
}

#[test]
fn idle_memory_goes_back_by_itself() {
    on_one_gpu(|| {
        let kept = zeros(1);
        drop(zeros(2 * MIB));
        until_blocking("the large segment to go", || {
            probe::report().device_bytes == 4 << 20
        });
        assert!(is_all(&kept, 0));
    });
}

#[test]
fn a_full_device_gives_up_its_cache_before_it_fails() {
    with_stand_in(
        Setup {
            memory: 40 << 20,
            ..gpus(1)
        },
        || {
            let try_zeros = |len| Tensor::cuda_zeros(DType::U8, &[len], GPU);
            // Neither is waited for, so their memory is still on its way back.
            drop((zeros(1), zeros(MIB)));
            let most = try_zeros(38 * MIB).unwrap();
            for bytes in [3 * MIB, 1 << 55] {
                let full = DeviceError::OutOfMemory { device: GPU, bytes };
                assert_eq!(try_zeros(bytes).unwrap_err(), TensorError::Device(full));
            }
            assert!(is_all(&zeros(100), 0) && is_all(&most, 0));
        },
    );
}
