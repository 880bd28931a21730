//! The space against a plain list of blocks, used as a heap uses it and as the two ends of an arena do.

use std::ops::Range;

use proptest::prelude::*;

use super::{Class, Need, Space, fresh_start};

const MIB: usize = 1 << 20;

/// Each segment's memory is its own stretch of positions.
type Model = Space<Range<usize>>;

fn len() -> impl Strategy<Value = usize> {
    prop_oneof![1..2000usize, MIB - 600..MIB + 600, 1..300 * MIB]
}

fn grow(space: &mut Model, need: Need) -> (usize, usize) {
    let len = space.roomy(need);
    let start = fresh_start(len);
    space.add(start, len, need.class, start..start + len);
    (start, len)
}

fn allocate(space: &mut Model, len: usize) -> usize {
    let class = Class::of(len);
    space.take(len, class).unwrap_or_else(|| {
        space.remove_outgrown(Need { class, len });
        grow(space, Need { class, len });
        space.take(len, class).unwrap()
    })
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

proptest! {
    #![proptest_config(crate::seeded(128))]

    #[test]
    fn blocks_are_aligned_apart_and_in_live_segments(
        steps in prop::collection::vec((0..8u8, len()), 1..200),
    ) {
        let (mut space, mut live) = (Model::default(), Vec::<Range<usize>>::new());
        for (action, n) in steps {
            match action {
                0 => for (_, segment) in space.age() {
                    prop_assert!(!live.iter().any(|block| overlap(block, &segment)));
                },
                1..4 if !live.is_empty() => {
                    let start = live.swap_remove(n % live.len()).start;
                    prop_assert!(space.give(start) && !space.give(start));
                }
                _ => {
                    let start = allocate(&mut space, n);
                    let (block, (segment, offset)) = (start..start + n, space.locate(start));
                    prop_assert!(offset % 512 == 0 && segment.start + offset as usize == start);
                    prop_assert!(block.end <= segment.end);
                    prop_assert!(!live.iter().any(|other| overlap(other, &block)));
                    live.push(block);
                }
            }
            let taken = live.iter().map(|block| block.len().next_multiple_of(512));
            prop_assert_eq!(space.taken(), taken.sum::<usize>());
        }
        live.into_iter().for_each(|block| assert!(space.give(block.start)));
        space.remove_unused();
        prop_assert_eq!(space.capacity(), 0);
    }

    #[test]
    fn ever_changing_sizes_cost_little_more_than_the_largest(
        lens in prop::collection::vec(len(), 1..200),
    ) {
        let (mut space, mut largest) = (Model::default(), 0);
        for len in lens {
            let start = allocate(&mut space, len);
            space.give(start);
            largest = largest.max(len);
            prop_assert!(space.capacity() <= largest + largest / 4 + 36 * MIB);
        }
    }

    #[test]
    fn a_receiver_accepts_whatever_its_sender_chooses(
        steps in prop::collection::vec((prop::collection::vec(len(), 0..5), 0..6usize), 1..60),
    ) {
        let (mut sender, mut receiver, mut kept) = (Model::default(), Model::default(), Vec::new());
        for (lens, drops) in steps {
            let (before, mut requests) = (sender.taken(), 0);
            let starts = loop {
                let need = match sender.take_all(&lens, false) {
                    Ok(starts) => break starts,
                    Err(need) => need,
                };
                requests += 1;
                prop_assert!(sender.taken() == before && requests <= Class::ALL.len());
                for (start, _) in sender.remove_outgrown(need) {
                    prop_assert!(receiver.remove(start).is_some());
                }
                let (start, len) = grow(&mut receiver, need);
                prop_assert!(sender.admits(start, len));
                sender.add(start, len, need.class, start..start + len);
            };
            for (start, len) in starts.into_iter().zip(lens) {
                prop_assert!(receiver.take_at(start, len));
                kept.push(start);
            }
            for start in kept.drain(..drops.min(kept.len())) {
                prop_assert!(receiver.give(start) && sender.give(start));
            }
        }
    }
}

#[test]
fn a_segment_goes_after_one_whole_idle_period() {
    let mut space = Model::default();
    let start = allocate(&mut space, 100);
    assert!(space.age().is_empty() && space.age().is_empty());
    space.give(start);
    assert!(space.age().is_empty());
    assert_eq!(space.age().len(), 1);
}

#[test]
fn a_small_block_holds_no_large_segment_unless_it_must() {
    let mut space = Model::default();
    allocate(&mut space, 20 * MIB);
    assert!(space.take_all(&[8], false).is_err());
    assert!(space.take_all(&[8], true).is_ok());
}

#[test]
fn many_kept_blocks_need_few_segments() {
    let mut space = Model::default();
    let starts: Vec<_> = (0..20_000).map(|_| allocate(&mut space, MIB / 2)).collect();
    starts
        .into_iter()
        .for_each(|start| assert!(space.give(start)));
    assert!(space.remove_unused().len() < 50);
}

#[test]
fn a_malformed_segment_is_not_admitted() {
    let mut space = Model::default();
    let (class, len) = (Class::Small, 1);
    let (start, len) = grow(&mut space, Need { class, len });
    let next = start + len + 512;
    assert!(space.admits(next, len));
    let huge = usize::MAX / len * len;
    let bad = [
        (start, len),
        (start + len, len),
        (next + 1, len),
        (next, 0),
        (next, len + 512),
    ];
    for (start, len) in bad.into_iter().chain([(next, huge), (huge, len)]) {
        assert!(!space.admits(start, len), "{start} {len}");
    }
}
