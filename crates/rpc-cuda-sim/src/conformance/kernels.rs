//! Modules and launches.

use cudarc::driver::sys::{self, CUresult::*};

use crate::rig::Gpu;

super::checks! {
    a_kernel_gathers_a_strided_view,
    a_trap_is_permanent,
}

fn a_kernel_gathers_a_strided_view(gpu: &Gpu) {
    let kernel = gpu.kernel(include_str!("gather.ptx")).unwrap();
    let source: Vec<u8> = (0..16 * 400).map(|index| (index % 251) as u8).collect();
    let (stream, from, to) = (gpu.stream(), gpu.memory(source.len()), gpu.memory(16 * 105));
    stream.write(from, &source);
    let (to_address, from_address) = ([to.address()], [from.address()]);
    let arguments: [&[u64]; 4] = [&to_address, &from_address, &[105], &[7, 5, 3, 50, 2, 11]];
    // SAFETY: they are the kernel's arguments, and it writes only `to`.
    unsafe { stream.launch(kernel, 3, 16, &arguments) };

    let offset = |index: usize| index % 7 * 50 + index / 7 % 5 * 2 + index / 35 * 11;
    let elements = (0..105).flat_map(|index| &source[16 * offset(index)..][..16]);
    assert!(stream.read(to).iter().eq(elements));
}

fn a_trap_is_permanent(gpu: &Gpu) {
    let ptx = ".version 7.0\n.target sm_70\n.address_size 64\n.visible .entry test() { trap; }";
    let (kernel, stream, event) = (gpu.kernel(ptx).unwrap(), gpu.stream(), gpu.event());
    // SAFETY: the kernel has no arguments, the handles are live, and the result goes to a local.
    unsafe {
        stream.launch(kernel, 1, 1, &[]);
        let error = sys::cuStreamSynchronize(stream.raw());
        let permanent = [CUDA_ERROR_LAUNCH_FAILED, CUDA_ERROR_ILLEGAL_INSTRUCTION];
        assert!(permanent.contains(&error), "{error:?}");
        assert_eq!(sys::cuEventRecord(event.raw(), stream.raw()), error);
        assert_eq!(sys::cuMemAlloc_v2(&mut 0, 16), error);
    }
}
