//! Invariant 6, for views: strides and sharing survive, and bytes outside the views never leave.

use anyhow::Result;
use proptest::prelude::{Strategy, any};
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use rpc_core::{DType, Tensor, Transport, function};
use rpc_testkit::{Direction, KIB, MIB, on_every_link, pair, pattern, scenario};

use crate::functions::{echo, echo_all, exchange, note_with, proxied_pair};

on_every_link!(
    small_or_mostly_covered_views_keep_their_strides,
    sharing_within_a_message_survives,
    random_views_keep_their_values,
    gaps_are_zeroed_and_sparse_views_compacted,
);

/// A matrix of four-byte elements with no zero byte.
fn matrix(rows: usize, columns: usize) -> Tensor {
    let bytes = pattern::bytes(rows * columns * 4, 0);
    Tensor::from_bytes(&bytes, DType::I32, &[rows, columns]).unwrap()
}

fn dense_views() -> Result<Vec<(&'static str, Tensor)>> {
    let (small, large) = (matrix(30, 30), matrix(200, 200));
    Ok(vec![
        ("transpose", large.transpose(0, 1)?),
        (
            "permutation",
            large.reshape(&[20, 40, 50])?.permute(&[2, 0, 1])?,
        ),
        ("60% of each row", large.narrow(1, 40, 120)?),
        ("every second row", large.step(0, 2)?),
        ("1% of the rows", large.narrow(0, 77, 2)?),
        ("small column", small.select(1, 7)?),
        ("small grid", small.step(0, 4)?.step(1, 5)?),
    ])
}

async fn small_or_mostly_covered_views_keep_their_strides(transport: Transport) {
    let group = pair(transport).await;
    let broadcast = matrix(1, 50).expand(&[300, 50]).unwrap();
    for (name, view) in dense_views()
        .unwrap()
        .into_iter()
        .chain([("broadcast", broadcast)])
    {
        let back = group.call("server", echo(view.clone())).await.unwrap();
        assert!(back == view, "{name}");
        assert_eq!(back.strides(), view.strides(), "{name}");
    }
}

/// The length of the storage that arrived, and how many of its bytes are not zero.
#[function]
fn inspect_storage(x: Tensor) -> (usize, usize) {
    let storage = x.storage();
    let bytes = storage.as_bytes().expect("host memory");
    (bytes.len(), bytes.iter().filter(|&&byte| byte != 0).count())
}

async fn gaps_are_zeroed_and_sparse_views_compacted(transport: Transport) {
    let group = pair(transport).await;
    for (name, view) in dense_views().unwrap() {
        let call = || group.call("server", inspect_storage(view.clone()));
        let (len, _) = call().await.unwrap();
        // A buffer of the same size goes first, so that a reused one would show its old bytes.
        exchange(&group, "server", len, 0).await;
        assert_eq!(call().await.unwrap().1, view.numel() * 4, "{name}");
    }
    let base = matrix(200, 200);
    for view in [base.select(1, 3), base.narrow(1, 9, 2), base.step(0, 3)] {
        let view = view.unwrap();
        let seen = group
            .call("server", inspect_storage(view.clone()))
            .await
            .unwrap();
        assert_eq!(seen, (view.numel() * 4, view.numel() * 4));
        let back = group.call("server", echo(view.clone())).await.unwrap();
        assert!(back == view && back.is_contiguous());
    }
}

async fn sharing_within_a_message_survives(transport: Transport) {
    let group = pair(transport).await;
    for side in [10, 200] {
        let base = matrix(side, side);
        let sent = [
            base.narrow(0, 0, side * 7 / 10).unwrap(),
            base.narrow(0, side / 2, side / 2).unwrap(),
            base.transpose(0, 1).unwrap(),
            base.select(1, 2).unwrap(),
            base,
            matrix(side, side),
        ];
        for count in [2, sent.len()] {
            let back = group
                .call("server", echo_all(sent[..count].to_vec()))
                .await
                .unwrap();
            assert!(back == sent[..count]);
            for (i, x) in back.iter().enumerate() {
                assert_eq!(x.shares_storage(&back[0]), i < 5, "view {i} of side {side}");
            }
        }
    }
}

/// Applies one of the view operations, with its operands reduced to what the shape allows.
fn reshaped(x: Tensor, (operation, dim, a, b): (u8, u8, u8, u8)) -> Tensor {
    let (rank, a, b) = (x.shape().len(), usize::from(a), usize::from(b));
    let dim = usize::from(dim) % rank;
    let size = x.shape()[dim];
    let view = match operation % 4 {
        0 => x.narrow(dim, a % size, 1 + b % (size - a % size)),
        1 => x.step(dim, 1 + a % 3),
        2 if rank > 1 => x.select(dim, a % size),
        _ => x.transpose(dim, a % rank),
    };
    view.unwrap()
}

async fn random_views_keep_their_values(transport: Transport) {
    let group = pair(transport).await;
    let base = matrix(24, 600).reshape(&[24, 20, 30]).unwrap();
    let view = proptest::collection::vec(any::<(u8, u8, u8, u8)>(), 1..5);
    let message = proptest::collection::vec(view, 1..4);
    let mut runner = TestRunner::deterministic();
    for _ in 0..100 {
        let recipes = message.new_tree(&mut runner).unwrap().current();
        let build = |steps: &Vec<_>| steps.iter().copied().fold(base.clone(), reshaped);
        let sent: Vec<_> = recipes.iter().map(build).collect();
        let back = group.call("server", echo_all(sent.clone())).await.unwrap();
        assert!(back == sent, "{recipes:?}");
    }
}

#[test]
fn bytes_outside_a_view_never_reach_the_wire() {
    scenario(async {
        let group = proxied_pair().linked().await;
        // Rows of 64 bytes: a small span, a mostly covered one and a sparse one.
        for (rows, shown) in [(16, 16), (2 * KIB, 48), (2 * KIB, 16)] {
            let row = [vec![b's'; shown], vec![b'h'; 64 - shown]].concat();
            let base = Tensor::from_vec(row.repeat(rows), &[rows, 64]).unwrap();
            group.proxy.record();
            let view = base.narrow(1, 0, shown).unwrap();
            group.call("server", echo(view)).await.unwrap();
            assert!(group.proxy.saw(&[b's'; 16]));
            assert!(!group.proxy.saw(&[b'h'; 8]), "{shown} of {rows} rows");
        }
    });
}

#[test]
fn the_bytes_sent_follow_the_view_and_not_its_storage() {
    scenario(async {
        let group = proxied_pair().linked().await;
        let base = matrix(1000, 1000);
        let sent = || {
            [Direction::ToWorker, Direction::ToDriver]
                .map(|d| group.proxy.forwarded(d))
                .iter()
                .sum::<usize>()
        };
        let broadcast = matrix(1, 1000).expand(&[1000, 1000]);
        for (view, bytes) in [
            (base.narrow(0, 500, 10), 40_000),
            (base.narrow(1, 500, 10), 40_000),
            (base.narrow(0, 200, 600), 2_400_000),
            (base.transpose(0, 1), 4_000_000),
            (broadcast, 4000),
        ] {
            let before = sent();
            group
                .call("server", note_with("sent".into(), view.unwrap()))
                .await
                .unwrap();
            let cost = sent() - before;
            assert!(
                (bytes..bytes + 4 * KIB).contains(&cost),
                "{cost} for {bytes}"
            );
        }
        let before = sent();
        group
            .call("server", echo_all(vec![base; 50]))
            .await
            .unwrap();
        assert!(
            sent() - before < 9 * MIB,
            "one storage was sent more than once each way"
        );
    });
}
