//! Damaged labels, pieces, receipts, claims and notes cost a call or a link, and never a process.
//!
//! The proxy finds these frames by their bytes. Each edit reports that it was made, so a change of
//! the wire format fails these scenarios and does not make them idle.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use memchr::memmem;
use rpc_core::{CallError, CallErrorKind, Tensor};
use rpc_testkit::{Direction, Group, Worker, fails, until};

use super::functions::{assert_recovers, echo, exchange, give_back, keep};
use super::tensors::{LEN, filled, value};
use super::{Rig, SERVER, Scope, few_over_tcp, simplest, takes_ipc};
use crate::matrix::Cell;

scenarios! {
    a_bad_label_costs_its_link: Scope::ALONE.only(proxied),
    a_piece_that_does_not_fit_fails_its_call: Scope::ALONE.only(|cell| proxied(cell) && !takes_ipc(cell)),
    a_receipt_for_more_than_was_sent_costs_its_link: Scope::ALONE.only(|cell| proxied(cell) && !takes_ipc(cell)),
    a_claim_of_a_live_block_costs_its_link: Scope::ALONE.only(|cell| proxied(cell) && takes_ipc(cell)),
    damage_anywhere_in_a_claim_spoils_no_live_tensor: Scope::ALONE.only(|cell| proxied(cell) && takes_ipc(cell)),
    a_bad_note_leaves_both_workers_usable: Scope::ALONE.only(|cell| proxied(cell) && takes_ipc(cell)),
}

const DIRECTIONS: [Direction; 2] = [Direction::ToWorker, Direction::ToDriver];
/// A field of a label, and the marker of the bytes that are its value. Their number follows.
const CLAIM: &[u8] = b"\xA5claim\xC4";
/// The end of a note's header, and its kind.
const NOTE: &[u8] = b"\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0cuda";

fn proxied(cell: &Cell) -> bool {
    simplest(cell) && few_over_tcp(cell)
}

/// Lets `edit` change what follows the next `marker` in `direction`, and says once it has.
fn edit_after(
    group: &Group,
    direction: Direction,
    marker: &[u8],
    mut edit: impl FnMut(&mut [u8]) + Send + 'static,
) -> Box<dyn Fn() -> bool> {
    let (marker, done) = (marker.to_vec(), Arc::new(AtomicBool::new(false)));
    let edited = done.clone();
    group.proxy.rewrite(direction, move |chunk| {
        let found = memmem::find(chunk, &marker);
        found.inspect(|at| edit(&mut chunk[at + marker.len()..]));
        edited.store(found.is_some(), SeqCst);
        found.is_some()
    });
    Box::new(move || done.load(SeqCst))
}

/// An echo during which `bytes` replace those after `marker`.
async fn echo_with(
    rig: &Rig,
    group: &Group,
    direction: Direction,
    marker: &[u8],
    bytes: &[u8],
) -> Result<Tensor, CallError> {
    let bytes = bytes.to_vec();
    let was_edited = edit_after(group, direction, marker, move |rest| {
        rest[..bytes.len()].copy_from_slice(&bytes)
    });
    let outcome = group.call(SERVER, echo(filled(rig.device(), 1))).await;
    until("the frame to pass", was_edited).await;
    outcome
}

async fn assert_usable(rig: &Rig, group: &Group) {
    assert_recovers(group).await;
    exchange(group, rig.device(), LEN, 0).await;
}

async fn a_bad_label_costs_its_link(rig: &Rig) {
    let group = rig.pair(Worker::named(SERVER).proxied()).await;
    let device = format!("{}:", rig.device().kind());
    let damage: [(&[u8], &[u8]); 4] = [
        // A parcel after the last, a device that is not in use, and sizes that are no numbers.
        (b"\xA5index", &[9]),
        (device.as_bytes(), b"3"),
        (b"\xA4lens", &[0xC0]),
        (b"\xA4lens\x91", &[0xFF]),
    ];
    for (direction, (marker, bytes)) in itertools::iproduct!(DIRECTIONS, damage) {
        fails!(
            echo_with(rig, &group, direction, marker, bytes).await,
            CallErrorKind::LinkBroken(_)
        );
        assert_usable(rig, &group).await;
    }
    rig.assert_paths(&group, SERVER);
    rig.assert_all_is_released(&group).await;
}

async fn a_piece_that_does_not_fit_fails_its_call(rig: &Rig) {
    let group = rig.pair(Worker::named(SERVER).proxied()).await;
    // A piece beyond the last, and a piece that is longer than its parcel.
    let damage: [(&[u8], u8); 2] = [(b"\xA6number", 5), (b"\xA4lens\x91", LEN as u8 - 1)];
    for (direction, (marker, byte)) in itertools::iproduct!(DIRECTIONS, damage) {
        let outcome = echo_with(rig, &group, direction, marker, &[byte]).await;
        fails!(outcome, CallErrorKind::Device(why) if why.contains("does not fit"));
        assert_usable(rig, &group).await;
    }
    rig.assert_all_is_released(&group).await;
}

async fn a_receipt_for_more_than_was_sent_costs_its_link(rig: &Rig) {
    // A header with no name, up to the middle of its number: 16 KiB, the least that a piece costs.
    const RECEIPT: &[u8] = b"\0\0\0\0\0\0\0\0\x40\0\0";
    let group = rig.pair(Worker::named(SERVER).proxied()).await;
    let connections = group.proxy.accepted();
    // The reply may come before the receipt, so either outcome will do.
    drop(echo_with(rig, &group, Direction::ToDriver, RECEIPT, &[1]).await);
    while group.proxy.accepted() == connections {
        assert_recovers(&group).await;
    }
    assert_usable(rig, &group).await;
}

/// Has the server keep a tensor, and gives the claim that it came by.
async fn claim_of_kept(rig: &Rig, group: &Group) -> Vec<u8> {
    group.proxy.record();
    group
        .call(SERVER, keep(0, filled(rig.device(), 7)))
        .await
        .unwrap();
    let sent = group.proxy.recorded(Direction::ToWorker);
    let start = memmem::find(&sent, CLAIM).expect("a claim") + CLAIM.len();
    sent[start..][..1 + usize::from(sent[start])].to_vec()
}

async fn assert_kept_is_intact(rig: &Rig, group: &Group) {
    assert_usable(rig, group).await;
    assert_eq!(value(&group.call(SERVER, give_back(0)).await.unwrap()), 7);
}

async fn a_claim_of_a_live_block_costs_its_link(rig: &Rig) {
    let group = rig.pair(Worker::named(SERVER).proxied()).await;
    let claim = claim_of_kept(rig, &group).await;
    // The second time, the claim is of an earlier link.
    for _ in 0..2 {
        let outcome = echo_with(rig, &group, Direction::ToWorker, CLAIM, &claim).await;
        fails!(outcome, CallErrorKind::LinkBroken(_));
        assert_usable(rig, &group).await;
    }
    assert_kept_is_intact(rig, &group).await;
}

/// An echo during which one byte after `marker` is inverted. It may go unanswered.
async fn is_refused(
    rig: &Rig,
    group: &Group,
    direction: Direction,
    marker: &[u8],
    at: usize,
) -> bool {
    let was_edited = edit_after(group, direction, marker, move |rest| rest[at] ^= 0xFF);
    let call = echo(filled(rig.device(), 1)).timeout(Duration::from_millis(300));
    let outcome = group.call(SERVER, call).await;
    // On a slow machine the call may have timed out first.
    while !was_edited() {
        drop(
            group
                .call(
                    SERVER,
                    echo(filled(rig.device(), 1)).timeout(Duration::from_secs(2)),
                )
                .await,
        );
    }
    matches!(outcome, Err(error) if matches!(error.kind(), CallErrorKind::LinkBroken(_)))
}

async fn damage_anywhere_in_a_claim_spoils_no_live_tensor(rig: &Rig) {
    let group = rig.pair(Worker::named(SERVER).proxied()).await;
    let (mut at, mut refusals) = (1, 0);
    while at < claim_of_kept(rig, &group).await.len() {
        refusals += usize::from(is_refused(rig, &group, Direction::ToWorker, CLAIM, at).await);
        assert_kept_is_intact(rig, &group).await;
        at += 1;
    }
    assert!(refusals > 0, "the damage never showed");
}

async fn a_bad_note_leaves_both_workers_usable(rig: &Rig) {
    /// Every first note on a link is at least this long.
    const POSITIONS: Range<usize> = 0..8;
    let group = rig.pair(Worker::named(SERVER).proxied()).await;
    let mut refusals = 0;
    for (direction, at) in itertools::iproduct!(DIRECTIONS, POSITIONS) {
        refusals += usize::from(is_refused(rig, &group, direction, NOTE, at).await);
        group.proxy.cut().await;
        assert_usable(rig, &group).await;
        // A new link, whose first notes are yet to come.
        group.proxy.cut().await;
        assert_recovers(&group).await;
    }
    assert!(refusals > 0, "the damage never showed");

    // With a kind that this worker has no device of.
    let outcome = echo_with(
        rig,
        &group,
        Direction::ToWorker,
        &NOTE[..NOTE.len() - 1],
        b"x",
    )
    .await;
    fails!(outcome, CallErrorKind::LinkBroken(_));
    assert_usable(rig, &group).await;
}
