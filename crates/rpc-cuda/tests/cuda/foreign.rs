//! Memory that another library owns, and goes on changing.

use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{self, ThreadId};

use rpc_core::{DType, Tensor, Transport};
use rpc_cuda::{Stream, storage_from_raw};
use rpc_testkit::{Group, Worker, scenario};

use crate::rig::*;

const LEN: usize = 4096;

/// Tells which thread dropped it.
struct Owner(
    #[expect(dead_code, reason = "it keeps the memory")] Tensor,
    Sender<ThreadId>,
);

impl Drop for Owner {
    fn drop(&mut self) {
        _ = self.1.send(thread::current().id());
    }
}

/// A tensor over foreign memory that the current stream fills with ones, and its address.
fn ones() -> (Tensor, u64, Receiver<ThreadId>) {
    let (memory, (sender, dropped)) = (patterned(LEN, 0), mpsc::channel());
    let place = address(&memory);
    // SAFETY: the owner keeps the memory.
    let storage = unsafe {
        set(place, LEN, 1, &Stream::current(GPU).unwrap());
        storage_from_raw(GPU, place, LEN, Owner(memory, sender))
    };
    let x = Tensor::filling(storage.unwrap(), DType::U8, &[LEN]);
    (x.unwrap(), place, dropped)
}

#[test]
fn the_owner_is_dropped_on_another_thread_after_the_last_reader() {
    on_one_gpu(|| {
        let ((x, _, dropped), reader) = (ones(), Stream::new(GPU).unwrap());
        let gate = shut(&reader);
        let y = copy_on(&x, &reader);
        drop(x);
        assert_eq!(dropped.try_recv(), Err(TryRecvError::Empty));
        gate.open();
        assert_ne!(dropped.recv().unwrap(), thread::current().id());
        assert!(is_all(&y, 1));
    });
}

#[test]
fn a_write_leaves_the_owners_memory_alone() {
    on_one_gpu(|| {
        let (mut x, place, _) = ones();
        fill(&mut x, 2, &Stream::new(GPU).unwrap());
        assert!(address(&x) != place && is_all(&x, 2));
        // SAFETY: it is refused.
        assert!(unsafe { storage_from_raw(GPU, 0, 8, ()) }.is_err());
    });
}

#[test]
fn a_call_sends_the_bytes_as_they_were_on_every_path() {
    on_one_gpu(|| {
        scenario(async {
            let staged = || Worker::named("server").set("TENSOR_RPC_CUDA_IPC", "off");
            for group in [
                Group::on(Transport::Local).workers(["server"]),
                Group::on(Transport::SharedMemory).workers(["server"]),
                Group::on(Transport::SharedMemory).worker(staged()),
            ] {
                let group = group.device_maps("cuda:0=server/cuda:0").linked().await;
                // The first call waits for the greeting, and the second for nothing.
                for _ in 0..2 {
                    let stream = Stream::new(GPU).unwrap();
                    let entered = stream.enter();
                    let (x, place, _) = ones();
                    let gate = shut(&stream);
                    // SAFETY: `x` keeps the memory until the stream is done.
                    unsafe { set(place, LEN, 2, &stream) };
                    let reply = group.call("server", echo(vec![x.clone()]));
                    // SAFETY: likewise.
                    unsafe { set(place, LEN, 3, &stream) };
                    drop(entered);
                    gate.open();
                    assert!(is_all(&reply.await.unwrap()[0], 2));
                    stream.synchronize().unwrap();
                }
                group.finish().await;
            }
        });
    });
}
