//! Where device maps take tensors, and what becomes of those that they do not cover.

use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use rpc_core::{CallContext, CallErrorKind, DType, Device, DeviceMap, Tensor, function};
use rpc_testkit::{Worker, fails, within};

use super::functions::{echo, exchange, inspect, make, ping};
use super::tensors::{LEN, filled, place_and_value};
use super::{DRIVER, Rig, SERVER, Scope, THIRD, once, simplest};
use crate::backend::current;
use crate::matrix::{Link, Map};

scenarios! {
    every_source_reaches_its_target_by_the_cells_path: Scope::SHARED,
    one_call_carries_tensors_of_all_devices: Scope::SHARED,
    a_result_comes_back_by_the_inverse_map: Scope::SHARED,
    an_unmapped_cpu_tensor_stays_on_the_cpu: Scope::SHARED.only(|cell| cell.map != Map::ThroughCpu),
    a_call_may_bring_its_own_map: Scope::SHARED,
    maps_and_devices_can_be_read_back: Scope::SHARED,
    a_map_serves_one_callee_in_one_direction: Scope::ALONE.only(|cell| simplest(cell) && cell.link != Link::Local),
    unmapped_tensors_fail_promptly_and_leave_the_agent_usable: Scope::ALONE.only(simplest),
    repeated_maps_add_up_and_may_name_the_cpu: Scope::ALONE.only(once),
    a_listed_device_needs_a_map_and_an_unlisted_one_is_refused: Scope::ALONE
        .only(|cell| cell.devices == 4 && cell.map == Map::Identity && cell.link == Link::Shm),
}

/// Where `x` arrives if it is passed on to `to`.
#[function]
async fn inspect_at(cx: CallContext, to: String, x: Tensor) -> Result<(Device, u8)> {
    Ok(cx.call(&to, inspect(x)).await?)
}

async fn every_source_reaches_its_target_by_the_cells_path(rig: &Rig) {
    let group = rig.group().await;
    for to in [SERVER, DRIVER] {
        for (source, target) in rig.pairs() {
            let seen = group.call(to, inspect(filled(source, 5))).await.unwrap();
            assert_eq!(seen, (target, 5));
            let back = group.call(to, echo(filled(source, 6))).await.unwrap();
            assert_eq!(place_and_value(&back), (source, 6));
        }
        let used = rig.assert_paths(group, to);
        assert!(
            rig.pairs().iter().all(|pair| used.contains(pair)),
            "{used:?}"
        );
    }
}

/// For each of `xs`: where it arrived, and its successor on the next one's device.
#[function]
fn pass_round(xs: Vec<Tensor>) -> Result<Vec<(Device, Tensor)>> {
    let moved = |(x, next): (&Tensor, &Tensor)| {
        let sum = current(x.device()).add(x, 1);
        Ok((x.device(), sum.to_device(next.device())?))
    };
    xs.iter()
        .zip(xs.iter().cycle().skip(1))
        .map(moved)
        .collect()
}

async fn one_call_carries_tensors_of_all_devices(rig: &Rig) {
    let (group, pairs) = (rig.group().await, rig.pairs());
    for to in [SERVER, DRIVER] {
        let xs = pairs
            .iter()
            .zip(0..)
            .map(|(pair, n)| filled(pair.0, 10 * n));
        let results = group.call(to, pass_round(xs.collect())).await.unwrap();
        assert_eq!(results.len(), pairs.len());
        for (n, (arrived, result)) in results.iter().enumerate() {
            assert_eq!(*arrived, pairs[n].1);
            let next_source = pairs[(n + 1) % pairs.len()].0;
            assert_eq!(place_and_value(result), (next_source, 10 * n as u8 + 1));
        }
    }
}

/// The server's own map for the driver is the same as the driver's, and so is not its inverse.
async fn a_result_comes_back_by_the_inverse_map(rig: &Rig) {
    let (group, map) = (rig.group().await, rig.cell.device_map());
    for (source, target) in rig.pairs() {
        let result = group.call(SERVER, make(target, 3)).await.unwrap();
        assert_eq!(place_and_value(&result), (source, 3));
        let called_back = group.call(SERVER, inspect_at(DRIVER.into(), result));
        assert_eq!(called_back.await.unwrap(), (map.get(target).unwrap(), 3));
    }
}

async fn an_unmapped_cpu_tensor_stays_on_the_cpu(rig: &Rig) {
    let group = rig.group().await;
    let xs = vec![filled(Device::CPU, 1), filled(rig.device(), 2)];
    let results = group.call(SERVER, pass_round(xs)).await.unwrap();
    assert_eq!(results[0].0, Device::CPU);
    assert_eq!(place_and_value(&results[1].1), (Device::CPU, 3));
}

#[function]
async fn map_of_call(cx: CallContext) -> DeviceMap {
    cx.device_map().clone()
}

async fn a_call_may_bring_its_own_map(rig: &Rig) {
    let (group, usual) = (rig.group().await, rig.cell.device_map());
    let (source, last) = (rig.device(), rig.cell.device(rig.cell.devices - 1));
    for target in [last, Device::CPU] {
        let own = DeviceMap::new([(source, target)]).unwrap();
        let seen = group.call(SERVER, inspect(filled(source, 4)).device_map(own.clone()));
        assert_eq!(seen.await.unwrap(), (target, 4));
        let back = group.call(SERVER, make(target, 5).device_map(own.clone()));
        assert_eq!(place_and_value(&back.await.unwrap()), (source, 5));
        let told = group.call(SERVER, map_of_call().device_map(own.clone()));
        assert_eq!(told.await.unwrap(), own);
        let nested = inspect_at(THIRD.into(), filled(source, 6)).device_map(own);
        let onwards = usual.get(target).unwrap_or(Device::CPU);
        assert_eq!(group.call(SERVER, nested).await.unwrap(), (onwards, 6));
    }
    let unused = DeviceMap::new([(source, rig.cell.device(rig.cell.devices))]).unwrap();
    let refused = group.call(SERVER, ping().device_map(unused)).await;
    fails!(refused, CallErrorKind::Device(why) if why.contains(SERVER));
}

async fn maps_and_devices_can_be_read_back(rig: &Rig) {
    let (group, map) = (rig.group().await, rig.cell.device_map());
    assert_eq!(group.call(SERVER, map_of_call()).await.unwrap(), map);
    assert_eq!(group.device_map(SERVER), Some(map));
    assert_eq!(group.devices(SERVER), Some(rig.cell.all_devices()));
    assert_eq!(group.device_map("nobody"), None);
}

async fn a_map_serves_one_callee_in_one_direction(rig: &Rig) {
    let device = rig.device();
    let builder = rig.builder().workers([SERVER, THIRD]);
    let group = rig
        .start(builder.driver(|it| it.device_map(SERVER, [(device, device)])))
        .await;
    exchange(&group, device, LEN, 0).await;
    rig.assert_paths(&group, SERVER);
    for to in [THIRD, DRIVER] {
        fails!(
            group.call(to, echo(filled(device, 0))).await,
            CallErrorKind::Unmapped { .. }
        );
    }
    let called_back = group.call(SERVER, inspect_at(DRIVER.into(), filled(device, 0)));
    fails!(called_back.await, CallErrorKind::Failed(why) if why.contains("cannot send"));
}

async fn unmapped_tensors_fail_promptly_and_leave_the_agent_usable(rig: &Rig) {
    let (group, device) = (rig.builder().workers([SERVER]).linked().await, rig.device());
    let empty = Tensor::zeros(DType::F32, &[0]).unwrap().to_device(device);
    for x in [filled(device, 0), empty.unwrap()] {
        let error = fails!(
            group.call(SERVER, echo(x)).await,
            CallErrorKind::Unmapped {
                in_result: false,
                ..
            }
        );
        assert!(!error.may_have_run());
        let words = [SERVER, &device.to_string(), "cannot send", "device_map"];
        assert!(
            words.iter().all(|word| error.to_string().contains(word)),
            "{error}"
        );
    }
    // More of them than there are handler threads.
    let replies = join_all((0..100).map(|_| group.call(SERVER, make(device, 0))));
    for reply in within(Duration::from_secs(30), "the errors", replies).await {
        let error = fails!(
            reply,
            CallErrorKind::Unmapped {
                in_result: true,
                ..
            }
        );
        assert!(error.may_have_run());
        let words = [SERVER, &device.to_string(), "cannot return", "device_map"];
        assert!(
            words.iter().all(|word| error.to_string().contains(word)),
            "{error}"
        );
    }
    exchange(&group, Device::CPU, LEN, 0).await;
}

async fn repeated_maps_add_up_and_may_name_the_cpu(rig: &Rig) {
    let (device, cpu) = (rig.device(), Device::CPU);
    let builder = rig.builder().workers([SERVER, THIRD]).driver(|driver| {
        (driver.device_map(SERVER, [(device, cpu)]))
            .device_map(SERVER, [(cpu, device), (device, cpu)])
            .device_map(THIRD, [(cpu, cpu)])
    });
    let group = rig.start(builder).await;
    for (to, source, target) in [
        (SERVER, device, cpu),
        (SERVER, cpu, device),
        (THIRD, cpu, cpu),
    ] {
        assert_eq!(
            group.call(to, inspect(filled(source, 1))).await.unwrap(),
            (target, 1)
        );
    }
    assert_eq!(group.devices(THIRD), Some(Vec::new()));
}

async fn a_listed_device_needs_a_map_and_an_unlisted_one_is_refused(rig: &Rig) {
    let [mapped, listed, unlisted] = [0, 1, 2].map(|index| rig.cell.device(index));
    let server = Worker::named(SERVER).set("TENSOR_RPC_DEVICES", format!("{listed}, {mapped}"));
    let builder = rig.builder().worker(server);
    let group = rig
        .start(builder.driver(|it| it.device_map(SERVER, [(mapped, mapped)])))
        .await;
    assert_eq!(group.devices(SERVER), Some(vec![mapped, listed]));
    for on in [listed, unlisted] {
        fails!(
            group.call(SERVER, make(on, 1)).await,
            CallErrorKind::Unmapped { device, in_result: true, .. } if *device == on
        );
    }
    let to = |device| make(device, 2).device_map(DeviceMap::new([(mapped, device)]).unwrap());
    assert_eq!(
        place_and_value(&group.call(SERVER, to(listed)).await.unwrap()),
        (mapped, 2)
    );
    fails!(
        group.call(SERVER, to(unlisted)).await,
        CallErrorKind::Device(_)
    );
}
