//! Conversions to and from cudarc's slices.

use rpc_core::{DType, Device, Tensor, TensorError};
use rpc_cuda::cudarc::driver::{CudaContext, DevicePtr};
use rpc_cuda::{CudaTensor, Stream};
use rpc_cuda_sim::{probe, with_stand_in};
use rpc_testkit::until_blocking;

use crate::rig::*;

#[test]
fn a_slice_becomes_a_tensor_in_place_and_follows_its_last_writer() {
    on_one_gpu(|| {
        let context = CudaContext::new(0).unwrap();
        let [home, writer] = [(); 2].map(|()| context.new_stream().unwrap());
        let mut slice = home.alloc_zeros::<i32>(6).unwrap();
        let place = slice.device_ptr(&home).0;
        let gate = shut(&Stream::from_cudarc(writer.clone()).unwrap());
        writer.memcpy_htod(&[1, 2, 3, 4, 5, 6], &mut slice).unwrap();

        let mut x = Tensor::from_cuda_slice(slice, &[2, 3]).unwrap();
        let stream = Stream::new(GPU).unwrap();
        assert_eq!(x.write_on(&stream).unwrap().ptr(), place);
        assert!(!stream.is_done().unwrap());
        gate.open();
        let column = x.select(1, 2).unwrap().to_device(Device::CPU).unwrap();
        assert_eq!(column.to_vec::<i32>().unwrap(), [3, 6]);
    });
}

#[test]
fn a_slice_is_freed_only_after_its_readers() {
    on_one_gpu(|| {
        let home = CudaContext::new(0).unwrap().default_stream();
        let x = Tensor::from_cuda_slice(home.clone_htod(&[9u8; 64]).unwrap(), &[64]).unwrap();
        let reader = Stream::new(GPU).unwrap();
        let gate = shut(&reader);
        let y = copy_on(&x, &reader);
        drop(x);
        let frees = || probe::report().calls("cuMemFreeAsync");
        assert_eq!(frees(), 0);
        gate.open();
        until_blocking("the slice to be freed", || frees() == 1);
        assert!(is_all(&y, 9));
        home.context().check_err().unwrap();
    });
}

#[test]
fn any_tensor_is_copied_into_a_slice_on_any_device() {
    with_stand_in(gpus(2), || {
        let host = Tensor::from_vec(vec![1f32, 2., 3., 4., 5., 6.], &[2, 3]).unwrap();
        let x = host.to_device(GPU).unwrap();
        for (source, ordinal) in [(&x, 0), (&x, 1), (&host, 0)] {
            let stream = CudaContext::new(ordinal).unwrap().new_stream().unwrap();
            let slice = source
                .transpose(0, 1)
                .unwrap()
                .to_cuda_slice::<f32>(&stream);
            assert_eq!(
                stream.clone_dtoh(&slice.unwrap()).unwrap(),
                [1., 4., 2., 5., 3., 6.]
            );
            assert!(zeros(0).to_cuda_slice::<u8>(&stream).unwrap().is_empty());
        }
    });
}

#[test]
fn a_wrong_dtype_or_shape_is_refused() {
    on_one_gpu(|| {
        let stream = CudaContext::new(0).unwrap().default_stream();
        let (actual, requested) = (DType::U8, DType::F32);
        let error = zeros(4).to_cuda_slice::<f32>(&stream).unwrap_err();
        assert_eq!(error, TensorError::DType { actual, requested });
        let misfit = Tensor::from_cuda_slice(stream.alloc_zeros::<u8>(5).unwrap(), &[2, 3]);
        assert!(matches!(misfit, Err(TensorError::Shape(_))));
    });
}
