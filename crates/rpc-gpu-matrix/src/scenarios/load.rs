//! Full windows, arenas and devices slow calls down or fail them, and never wedge or mix them.

use anyhow::{Result, ensure};
use futures::future::join_all;
use rpc_core::{CallContext, CallErrorKind, Device, Tensor, function};
use rpc_testkit::{MIB, Worker, fails, until};

use super::drivers::on_stand_in;
use super::functions::{echo, exchange, give_back, keep};
use super::tensors::{is_patterned, patterned};
use super::{DRIVER, Needs, Rig, SERVER, Scope, few_over_tcp, few_processes, simplest, takes_ipc};
use crate::matrix::{Link, Path};

scenarios! {
    both_directions_may_be_saturated_at_once: Scope::SHARED.only(|cell| cell.devices < 4),
    staging_buffers_are_not_reused_while_the_link_is_stalled: Scope::ALONE
        .only(|cell| few_over_tcp(cell) && !takes_ipc(cell)),
    kept_tensors_that_fill_the_arena_stall_nobody: Scope::ALONE
        .only(|cell| few_processes(cell) && takes_ipc(cell))
        .with(&[("TENSOR_RPC_CUDA_ARENA_SIZE", "32MiB")]),
    a_full_device_fails_the_call_and_leaves_the_worker_usable: Scope::ALONE
        .only(|cell| simplest(cell) && cell.link != Link::Local)
        .needing(Needs::StandIn),
}

/// Ten of these are more than the window of pieces, and than a first segment.
const LARGE: usize = 4 * MIB;

#[function]
fn flood(cx: CallContext, to: String, sources: Vec<Device>) -> Result<()> {
    let sources = sources.into_iter().cycle().take(10);
    let xs: Vec<_> = sources
        .zip(0..)
        .map(|(on, seed)| patterned(on, LARGE, seed))
        .collect();
    let replies: Vec<_> = xs.into_iter().map(|x| cx.call(&to, echo(x))).collect();
    for (seed, reply) in replies.into_iter().enumerate() {
        ensure!(
            is_patterned(&reply.wait()?, LARGE, seed),
            "number {seed} came back damaged"
        );
    }
    Ok(())
}

async fn both_directions_may_be_saturated_at_once(rig: &Rig) {
    let group = rig.group().await;
    let sources: Vec<_> = rig.pairs().iter().map(|pair| pair.0).collect();
    let flood = |(from, to): (_, &str)| group.call(from, flood(to.into(), sources.clone()));
    for outcome in join_all([(DRIVER, SERVER), (SERVER, DRIVER)].map(flood)).await {
        outcome.unwrap();
    }
}

async fn staging_buffers_are_not_reused_while_the_link_is_stalled(rig: &Rig) {
    let (group, source) = (
        rig.pair(Worker::named(SERVER).proxied()).await,
        rig.device(),
    );
    let xs: Vec<_> = (0..10).map(|seed| patterned(source, LARGE, seed)).collect();
    group.proxy.hold_after(MIB);
    let replies: Vec<_> = xs
        .into_iter()
        .map(|x| group.call(SERVER, echo(x)))
        .collect();
    until("the pieces to be held", || group.proxy.held() > 0).await;
    // These pass through staging buffers too.
    for seed in 10..20 {
        assert!(is_patterned(&patterned(source, LARGE, seed), LARGE, seed));
    }
    group.proxy.heal();
    for (seed, reply) in replies.into_iter().enumerate() {
        assert!(is_patterned(&reply.await.unwrap(), LARGE, seed));
    }
    rig.assert_paths(&group, SERVER);
}

#[function]
async fn arena_size(device: Device) -> Result<usize> {
    Ok(rpc_cuda::memory_stats(device)?.arenas)
}

async fn kept_tensors_that_fill_the_arena_stall_nobody(rig: &Rig) {
    const ARENA: usize = 32 * MIB;
    let (group, (source, target)) = (rig.pair(Worker::named(SERVER)).await, rig.pairs()[0]);
    let path = || group.link(SERVER).unwrap().devices.remove(0);
    // Twice what it holds: first one by one, and then all at once.
    let keep = |key| group.call(SERVER, keep(key, patterned(source, LARGE, key)));
    for key in 0..8 {
        keep(key).await.unwrap();
        assert_eq!(path().path, Path::Ipc.name());
    }
    join_all((8..16).map(keep))
        .await
        .into_iter()
        .for_each(Result::unwrap);
    let size = group.call(SERVER, arena_size(target)).await.unwrap();
    assert!((1..=ARENA).contains(&size), "{size}");

    exchange(&group, source, ARENA + 1, 99).await;
    assert!(
        path().reason.is_some_and(|why| why.contains("ARENA_SIZE")),
        "{:?}",
        path()
    );
    exchange(&group, source, LARGE, 0).await;
    assert_eq!(path().path, Path::Ipc.name());
    let back = join_all((0..16).map(|key| group.call(SERVER, give_back(key)))).await;
    for (key, x) in back.into_iter().enumerate() {
        assert!(is_patterned(&x.unwrap(), LARGE, key));
    }
    rig.assert_all_is_released(&group).await;
}

#[function]
async fn size_of_tensor(x: Tensor) -> usize {
    x.numel()
}

async fn a_full_device_fails_the_call_and_leaves_the_worker_usable(rig: &Rig) {
    let server = on_stand_in(Worker::named(SERVER), |setup| setup.memory = 96 << 20);
    let (group, source) = (rig.pair(server).await, rig.device());
    let call = size_of_tensor(patterned(source, 100 * MIB, 0));
    let error = fails!(
        group.call(SERVER, call).await,
        CallErrorKind::OutOfMemory(_)
    );
    assert!(!error.may_have_run());
    exchange(&group, source, MIB, 0).await;
    rig.assert_paths(&group, SERVER);
    rig.assert_all_is_released(&group).await;
}
