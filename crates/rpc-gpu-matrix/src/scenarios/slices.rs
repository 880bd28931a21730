//! cudarc's slices and streams beside tensors.

use rpc_core::Tensor;
use rpc_cuda::CudaTensor;
use rpc_cuda::cudarc::driver::CudaContext;

use super::functions::{echo, linger};
use super::tensors::LEN;
use super::{Needs, Rig, SERVER, Scope};
use crate::backend::Queue;

scenarios! {
    a_slice_travels_after_its_uses_and_comes_back_as_one: Scope::SHARED.needing(Needs::Cuda),
}

async fn a_slice_travels_after_its_uses_and_comes_back_as_one(rig: &Rig) {
    let group = rig.group().await;
    for source in rig.sources() {
        let context = CudaContext::new(source.index() as usize).unwrap();
        let [home, producer, consumer] = [(); 3].map(|()| context.new_stream().unwrap());
        let mut slice = home.clone_htod(&[0u8; LEN]).unwrap();
        let sevens = home.clone_htod(&[7u8; LEN]).unwrap();
        let gate = rpc_cuda::Stream::from_cudarc(producer.clone())
            .unwrap()
            .gate();
        producer.memcpy_dtod(&sevens, &mut slice).unwrap();

        let reply = group.call(
            SERVER,
            echo(Tensor::from_cuda_slice(slice, &[LEN]).unwrap()),
        );
        linger(group, SERVER).await;
        drop(gate);
        let back = reply.await.unwrap().to_cuda_slice::<u8>(&consumer).unwrap();
        assert_eq!(consumer.clone_dtoh(&back).unwrap(), [7; LEN]);
    }
}
