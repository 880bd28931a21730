//! Tensors of every size, dtype and layout arrive as they do between CPUs.

use rpc_core::{DType, Device, Tensor, TensorError, function};
use rpc_testkit::{GIB, KIB, MIB, Worker, pattern};

use super::functions::{echo, echo_all, exchange};
use super::tensors::{LEN, filled, is_patterned, patterned, place_and_value};
use super::{Rig, SERVER, Scope, simplest};
use crate::backend::current;

scenarios! {
    empty_tensors_keep_their_shape_and_follow_the_map: Scope::SHARED,
    sizes_around_each_piece_boundary_arrive_whole: Scope::SHARED.only(|cell| cell.devices < 4),
    many_tensors_of_odd_sizes_and_dtypes_share_a_call: Scope::SHARED,
    one_tensor_passed_twice_arrives_once: Scope::SHARED,
    views_arrive_with_their_elements: Scope::SHARED,
    a_tensor_above_4_gib_arrives_whole: Scope::ALONE.only(simplest).heavy(),
}

#[function]
async fn places(xs: Vec<Tensor>) -> Vec<Device> {
    xs.iter().map(Tensor::device).collect()
}

async fn empty_tensors_keep_their_shape_and_follow_the_map(rig: &Rig) {
    let group = rig.group().await;
    for (source, target) in rig.pairs() {
        let empty = Tensor::zeros(DType::F32, &[3, 0])
            .unwrap()
            .to_device(source)
            .unwrap();
        let none_of_some = filled(source, 1).narrow(0, 5, 0).unwrap();
        let beside_others = vec![empty.clone(), filled(source, 2), none_of_some.clone()];
        for xs in [vec![empty], vec![none_of_some], beside_others] {
            let arrived = group.call(SERVER, places(xs.clone())).await.unwrap();
            assert_eq!(arrived, vec![target; xs.len()]);
            assert_eq!(group.call(SERVER, echo_all(xs.clone())).await.unwrap(), xs);
        }
    }
}

async fn sizes_around_each_piece_boundary_arrive_whole(rig: &Rig) {
    let group = rig.group().await;
    // Pieces double from 256 KiB to 4 MiB.
    let ends = [1, 3, 7, 15, 31].map(|pieces| pieces * 256 * KIB);
    let sizes = [1, 512, 16 * KIB]
        .into_iter()
        .chain(ends)
        .flat_map(|end| end.max(2) - 1..=end + 1);
    for (len, (source, _)) in sizes.zip(rig.pairs().into_iter().cycle()) {
        exchange(group, source, len, len).await;
    }
}

async fn many_tensors_of_odd_sizes_and_dtypes_share_a_call(rig: &Rig) {
    let group = rig.group().await;
    let dtypes = [DType::U8, DType::BF16, DType::F32, DType::I64]
        .into_iter()
        .cycle();
    let tensor = |((n, dtype), (source, _)): ((usize, DType), _)| {
        let count = 1 + 331 * n;
        let x = Tensor::from_bytes(&pattern::bytes(count * dtype.size(), n), dtype, &[count]);
        x.unwrap().to_device(source).unwrap()
    };
    let sources = rig.pairs().into_iter().cycle();
    let xs: Vec<_> = (0..30).zip(dtypes).zip(sources).map(tensor).collect();
    assert_eq!(group.call(SERVER, echo_all(xs.clone())).await.unwrap(), xs);
}

/// Writes to the first, and says whether they shared their storage before.
#[function]
fn fill_first(mut a: Tensor, b: Tensor) -> (bool, Tensor, Tensor) {
    let shared = a.shares_storage(&b);
    current(a.device()).fill(&mut a, 9);
    (shared, a, b)
}

async fn one_tensor_passed_twice_arrives_once(rig: &Rig) {
    let group = rig.group().await;
    for (source, _) in rig.pairs() {
        let x = filled(source, 7);
        let (shared, a, b) = group
            .call(SERVER, fill_first(x.clone(), x.clone()))
            .await
            .unwrap();
        assert!(shared);
        assert_eq!(
            [a, b, x].each_ref().map(place_and_value),
            [(source, 9), (source, 7), (source, 7)]
        );
    }
}

fn views_of(x: &Tensor) -> Result<Vec<Vec<Tensor>>, TensorError> {
    let cube = x.reshape(&[16, 32, 16])?;
    Ok(vec![
        vec![x.narrow(0, 1001, LEN)?],
        vec![x.step(0, 97)?],
        vec![cube.select(2, 3)?],
        vec![cube.narrow(1, 5, 2)?.narrow(2, 1, 3)?.permute(&[2, 0, 1])?],
        vec![cube.select(0, 1)?.transpose(0, 1)?],
        vec![x.narrow(0, 7, 1)?.expand(&[50])?],
        vec![x.narrow(0, 10, 100)?, x.narrow(0, 60, 100)?],
        vec![x.narrow(0, 0, 8)?, x.narrow(0, 8000, 8)?],
    ])
}

async fn views_arrive_with_their_elements(rig: &Rig) {
    let group = rig.group().await;
    let on_host = Tensor::from_vec((0..8192u32).collect(), &[8192]).unwrap();
    let elements = |x: &Tensor| x.to_device(Device::CPU).unwrap().to_vec::<u32>().unwrap();
    for (source, _) in rig.pairs() {
        let views = views_of(&on_host.to_device(source).unwrap()).unwrap();
        for (views, expected) in views.into_iter().zip(views_of(&on_host).unwrap()) {
            let back = group.call(SERVER, echo_all(views)).await.unwrap();
            assert_eq!(back.len(), expected.len());
            for (view, expected) in back.iter().zip(&expected) {
                assert_eq!((view.device(), view.shape()), (source, expected.shape()));
                assert_eq!(elements(view), elements(expected));
                assert!(view.shares_storage(&back[0]));
            }
        }
    }
}

async fn a_tensor_above_4_gib_arrives_whole(rig: &Rig) {
    const HUGE: usize = 4 * GIB + MIB + 1;
    let group = rig.pair(Worker::named(SERVER)).await;
    let call = echo(patterned(rig.device(), HUGE, 0)).no_timeout();
    let back = group.call(SERVER, call).await.unwrap();
    assert_eq!(back.shape(), [HUGE]);
    for start in (0..HUGE).step_by(64 * MIB) {
        let len = (HUGE - start).min(64 * MIB);
        assert!(
            is_patterned(&back.narrow(0, start, len).unwrap(), len, start),
            "from {start}"
        );
    }
    assert_eq!(rig.assert_paths(&group, SERVER), rig.pairs());
}
