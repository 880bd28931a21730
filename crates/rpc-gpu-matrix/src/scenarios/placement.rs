//! Objects that are placed on a device, as by `remote("server/cuda:1", ..)`, and streams of tensors.

use futures::{Stream, StreamExt, stream};
use rpc_core::{Agent, CallContext, CallErrorKind, Device, RRef, Tensor, function, object};
use rpc_testkit::fails;

use super::gates::RemoteGate;
use super::rig::prepare;
use super::tensors::{filled, place_and_value};
use super::{Rig, SERVER, Scope, simplest};
use crate::backend::{backend, current, side};
use crate::matrix::{Cell, Map};

scenarios! {
    a_placed_object_takes_cpu_inputs_and_answers_by_the_map: Scope::SHARED.only(leaves_the_cpu),
    a_placed_object_answers_on_the_cpu_without_a_map: Scope::ALONE
        .only(|cell| cell.devices < 4 && cell.map == Map::Identity && !cell.peer_access),
    placing_on_a_device_that_does_not_exist_fails_the_value: Scope::SHARED.only(simplest),
    items_of_a_stream_follow_their_kernels_and_order_their_reader: Scope::SHARED,
}

fn leaves_the_cpu(cell: &Cell) -> bool {
    cell.map != Map::ThroughCpu
}

struct Model {
    bias: Tensor,
}

#[function]
fn new_model(cx: CallContext, bias: Tensor) -> Model {
    assert_eq!(bias.device(), cx.device());
    Model { bias }
}

#[object]
impl Model {
    /// Its stream alone orders the read of `x`, and the reply.
    fn forward(&self, cx: CallContext, gate: RemoteGate, x: Tensor) -> [Tensor; 3] {
        assert_eq!([x.device(), self.bias.device()], [cx.device(); 2]);
        let stream = current(cx.device());
        let (sum, late) = (stream.add_untracked(&x, 1), stream.add(&x, 0));
        gate.shut(&stream);
        stream.fill_untracked(&late, 9);
        [sum, late, self.bias.clone()]
    }

    async fn shares(&self, x: Tensor, view: Tensor) -> (Device, bool) {
        (view.device(), view.shares_storage(&x))
    }

    fn copy(&self) -> Model {
        let bias = self.bias.clone();
        Model { bias }
    }

    fn biases(&self) -> impl Stream<Item = Tensor> + use<> {
        let bias = self.bias.clone();
        stream::iter(1..4).map(move |addend| current(bias.device()).add(&bias, addend))
    }
}

/// Places a model on `device` of the server. Its results must come back on `home`.
async fn use_a_model(agent: &Agent, device: Device, home: Device) {
    let model: RRef<Model> = agent.remote(
        format!("{SERVER}/{device}"),
        new_model(filled(Device::CPU, 3)),
    );
    model.made().await.unwrap();
    agent.call(SERVER, prepare(vec![device])).await.unwrap();
    // What a method makes is placed too.
    for model in [model.remote().copy(), model] {
        for input in [Device::CPU, home] {
            let gate = RemoteGate::new();
            let results = model.forward(gate, filled(input, 5));
            gate.open(agent, SERVER).await;
            let results = results.await.unwrap().each_ref().map(place_and_value);
            assert_eq!(results, [(home, 6), (home, 9), (home, 3)]);
        }
        let x = filled(Device::CPU, 0);
        let shares = model.shares(x.clone(), x.narrow(0, 8, 8).unwrap());
        assert_eq!(shares.await.unwrap(), (device, true));
        let mut biases = model.biases().await.unwrap();
        for expected in 4..7 {
            assert_eq!(
                place_and_value(&biases.next().await.unwrap().unwrap()),
                (home, expected)
            );
        }
        assert!(biases.next().await.is_none());
    }
}

async fn a_placed_object_takes_cpu_inputs_and_answers_by_the_map(rig: &Rig) {
    for (source, target) in rig.pairs() {
        use_a_model(rig.group().await, target, source).await;
    }
}

async fn a_placed_object_answers_on_the_cpu_without_a_map(rig: &Rig) {
    let group = rig.builder().workers([SERVER]).linked().await;
    assert_eq!(group.devices(SERVER), Some(Vec::new()));
    for device in rig.cell.all_devices() {
        use_a_model(&group, device, Device::CPU).await;
    }
}

async fn placing_on_a_device_that_does_not_exist_fails_the_value(rig: &Rig) {
    let (group, beyond) = (rig.group().await, rig.cell.device(backend().device_count()));
    let model = group.remote(
        format!("{SERVER}/{beyond}"),
        new_model(filled(Device::CPU, 3)),
    );
    let error = fails!(model.made().await, CallErrorKind::NotMade { .. });
    assert!(
        error.to_string().contains(&format!("there is no {beyond}")),
        "{error}"
    );
}

/// Each item's fill is held, and only the stream that was current as it was made knows of it.
#[function]
fn items_behind(gates: Vec<RemoteGate>, x: Tensor) -> impl Stream<Item = Tensor> {
    stream::iter(gates.into_iter().zip(1..)).map(move |(gate, byte)| {
        let stream = current(x.device());
        let item = stream.add(&x, 0);
        gate.shut(&stream);
        stream.fill_untracked(&item, byte);
        item
    })
}

async fn items_of_a_stream_follow_their_kernels_and_order_their_reader(rig: &Rig) {
    let group = rig.group().await;
    for (source, _) in rig.pairs_to_devices() {
        let gates = vec![RemoteGate::new(), RemoteGate::new(), RemoteGate::new()];
        let mut items = group
            .call(SERVER, items_behind(gates.clone(), filled(source, 0)))
            .await
            .unwrap();
        let read = async {
            let (mut sums, reader) = (Vec::new(), side(source));
            while let Some(item) = reader.awaiting(items.next()).await {
                sums.push(reader.add_untracked(&item.unwrap(), 10));
            }
            sums
        };
        let open = async {
            for gate in &gates {
                gate.open(group, SERVER).await;
            }
        };
        let (sums, ()) = tokio::join!(read, open);
        let sums: Vec<_> = sums.iter().map(place_and_value).collect();
        assert_eq!(sums, [(source, 11), (source, 12), (source, 13)]);
    }
}
