//! One huge tensor.
//!
//! Its sender's copy and its receiver's may not fit into memory together. So it is zeros, which take none
//! while nobody writes to them, but for a stamp in every 256 KiB that tells its place.

use procfs::{Current, Meminfo};
use rpc_core::{RRef, Tensor, Transport, function};
use rpc_testkit::{GIB, KIB, MIB, pair};
use rustix::thread::disable_transparent_huge_pages;

use super::cost::Cost;

const STRIDE: usize = 256 * KIB;

fn stamp(index: usize) -> [u8; 8] {
    (!(index as u64)).to_le_bytes()
}

fn is_intact(x: &Tensor, len: usize) -> bool {
    let (bytes, zeros) = (x.as_bytes().expect("a host tensor"), vec![0; STRIDE - 8]);
    let is_right = |(index, part): (_, &[u8])| part[..8] == stamp(index) && part[8..] == zeros[..];
    bytes.len() == len && bytes.chunks(STRIDE).enumerate().all(is_right)
}

fn stamped(len: usize) -> Tensor {
    // With huge pages, the stamps would make all of it resident.
    disable_transparent_huge_pages(true).expect("a process's own setting");
    let mut bytes = vec![0; len];
    for (index, part) in bytes.chunks_mut(STRIDE).enumerate() {
        part[..8].copy_from_slice(&stamp(index));
    }
    let x = Tensor::from_vec(bytes, &[len]).expect("the shape fits");
    // Reading it maps its pages, which is then no part of the cost.
    assert!(is_intact(&x, len));
    disable_transparent_huge_pages(false).expect("a process's own setting");
    x
}

/// Leaves `x` on the server, so that checking it is no part of the cost either.
#[function]
fn take(x: Tensor) -> Tensor {
    x
}

#[function]
async fn inspect(x: RRef<Tensor>, len: usize) -> bool {
    is_intact(&x.local().await.expect("the tensor"), len)
}

pub(super) async fn one_tensor(link: Transport, len: usize) -> Cost {
    let memory = Meminfo::current().expect("/proc/meminfo");
    let available = memory.mem_available.unwrap_or(memory.mem_free) as usize;
    assert!(
        available > len + len / 20 + GIB,
        "only {} MiB of memory are available: lower --mebibytes",
        available / MIB
    );
    let (group, x) = (pair(link).await, stamped(len));
    let mut taken = None;
    let send = async {
        let taken = taken.insert(group.remote("server", take(x.clone()).no_timeout()));
        let made = taken.with().no_timeout().made().await;
        made.expect("the tensor arrives");
    };
    let cost = Cost::of(&group, len / MIB, send).await;
    let inspection = inspect(taken.expect("it was sent"), len).no_timeout();
    let is_intact = group.call("server", inspection).await.expect("an answer");
    assert!(is_intact, "the tensor came damaged");
    group.finish().await;
    cost
}
