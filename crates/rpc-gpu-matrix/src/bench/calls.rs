//! Times calls with GPU tensors, each until its result is complete on the device.

use std::time::Instant;

use rpc_core::{Agent, Device, Tensor, function};
use rpc_cuda::{Stream, cuda};
use rpc_testkit::pattern;

use super::Options;
use super::report::{ECHO, OURS, SEND};
use crate::backend::current;
use crate::scenarios::SERVER;

const DEVICE: Device = cuda(0);
const TAIL: usize = 4;

#[function(name = "bench.echo")]
async fn echo(x: Tensor) -> Tensor {
    x
}

/// A kernel consumes the bytes that arrive last.
#[function]
async fn consume(x: Tensor) -> Tensor {
    current(DEVICE).add(&x.narrow(0, x.numel() - TAIL, TAIL).unwrap(), 0)
}

pub(super) async fn time(options: &Options, agent: &Agent) {
    let (queue, stream) = (current(DEVICE), Stream::current(DEVICE).unwrap());
    for (bytes, case) in itertools::iproduct!(options.sizes(), [ECHO, SEND]) {
        let (base, buffers) = (
            pattern::tensor(bytes, 0).to_device(DEVICE).unwrap(),
            options.buffers(bytes),
        );
        let pass = async |number: usize| {
            // Every buffer differs from the last pass's, so a stale result does not pass.
            let addends = (0..buffers).map(|index| (index + 37 * number) as u8);
            let inputs: Vec<_> = addends
                .clone()
                .map(|addend| queue.add(&base, addend))
                .collect();
            stream.synchronize().unwrap();
            let (mut times, mut results) = (Vec::new(), Vec::new());
            for x in &inputs {
                let start = Instant::now();
                let call = if case == ECHO {
                    echo(x.clone())
                } else {
                    consume(x.clone())
                };
                results.push(agent.call(SERVER, call).await.unwrap());
                stream.synchronize().unwrap();
                times.push(start.elapsed());
            }
            let len = if case == ECHO { bytes } else { TAIL };
            for (result, addend) in results.iter().zip(addends) {
                let restored = queue
                    .add(result, addend.wrapping_neg())
                    .to_device(Device::CPU);
                assert!(
                    pattern::matches(&restored.unwrap(), len, bytes - len),
                    "{bytes} bytes came damaged"
                );
            }
            times
        };
        let path = || {
            agent
                .link(SERVER)
                .unwrap()
                .devices
                .remove(0)
                .path
                .to_owned()
        };
        options.measure(OURS, path, case, bytes, pass).await;
    }
}
