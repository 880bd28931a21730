//! Which parts of some segments are taken. It knows no driver, and serves heaps and arenas alike.
//!
//! Blocks are named by positions on one long line, where each segment has a stretch that no other ever
//! gets. So a position names its segment too, and one from a segment that is gone matches nothing.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use rpc_core::device::Ranges;
use serde::{Deserialize, Serialize};

const MIB: usize = 1 << 20;
/// Blocks start at multiples of this, which suits any element and any kernel.
const GRANULE: usize = 512;
/// Segments are multiples of this. The driver packs smaller allocations together, and an IPC handle
/// would expose the neighbours.
const PAGE: usize = 2 * MIB;
/// More than any device has, and little enough that sums cannot overflow.
const LARGEST: usize = 1 << 48;
/// A segment is given back after one to two such periods without use.
pub(crate) const AGING: Duration = Duration::from_secs(10);

/// Small blocks have segments of their own, so that one that is kept holds no large segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Class {
    Small,
    Large,
}

impl Class {
    pub(crate) const ALL: [Self; 2] = [Self::Small, Self::Large];

    pub(crate) fn of(len: usize) -> Self {
        match len < Self::Large.least_block() {
            true => Self::Small,
            false => Self::Large,
        }
    }

    pub(crate) const fn least_block(self) -> usize {
        match self {
            Self::Small => 1,
            Self::Large => MIB,
        }
    }

    pub(crate) const fn first_segment(self) -> usize {
        match self {
            Self::Small => 4 * MIB,
            Self::Large => 32 * MIB,
        }
    }
}

/// Room that a space lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Need {
    pub(crate) class: Class,
    pub(crate) len: usize,
}

impl Need {
    /// The smallest segment that meets it.
    pub(crate) fn least(self) -> usize {
        self.len.clamp(1, LARGEST).next_multiple_of(PAGE)
    }

    /// The segment nearest to `len` bytes that meets it.
    pub(crate) fn near(self, len: usize) -> usize {
        self.least().max(len / PAGE * PAGE)
    }
}

/// The start of a stretch of `len` positions that this process has not used before.
pub(crate) fn fresh_start(len: usize) -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(GRANULE);
    // The gap keeps the free parts of two segments from merging.
    NEXT.fetch_add(len + GRANULE, Relaxed)
}

fn rounded(len: usize) -> usize {
    len.clamp(1, LARGEST).next_multiple_of(GRANULE)
}

struct Segment<M> {
    memory: M,
    len: usize,
    class: Class,
    blocks: usize,
    /// Whether it was used in this period.
    touched: bool,
}

/// `M` is the memory behind a segment.
pub(crate) struct Space<M> {
    segments: BTreeMap<usize, Segment<M>>,
    /// By class.
    free: [Ranges; 2],
    /// The length of each block, by its start.
    blocks: BTreeMap<usize, usize>,
    capacity: [usize; 2],
}

impl<M> Default for Space<M> {
    fn default() -> Self {
        Self {
            segments: BTreeMap::new(),
            free: Default::default(),
            blocks: BTreeMap::new(),
            capacity: [0; 2],
        }
    }
}

impl<M> Space<M> {
    pub(crate) fn capacity(&self) -> usize {
        self.capacity.iter().sum()
    }

    pub(crate) fn taken(&self) -> usize {
        self.capacity() - self.free.iter().map(Ranges::total).sum::<usize>()
    }

    pub(crate) fn has_unused(&self) -> bool {
        self.segments.values().any(|segment| segment.blocks == 0)
    }

    /// A segment with room to spare: for sizes that creep up, and so that many blocks need few segments.
    pub(crate) fn roomy(&self, need: Need) -> usize {
        let step = PAGE.max(need.least().next_power_of_two() / 8);
        let share = (self.capacity[need.class as usize] / 4).min(512 * MIB);
        let len = need.least().next_multiple_of(step);
        need.near(len.max(share).max(need.class.first_segment()))
    }

    /// Whether a segment could lie there: well formed, and beyond all others.
    pub(crate) fn admits(&self, start: usize, len: usize) -> bool {
        let last = self.segments.last_key_value();
        last.is_none_or(|(last, segment)| start > last + segment.len)
            && start.is_multiple_of(GRANULE)
            && len.is_multiple_of(PAGE)
            && (1..LARGEST).contains(&len)
            && start < usize::MAX - 2 * LARGEST
    }

    /// Adds a segment, at a fresh start or one that the space [admits](Self::admits).
    pub(crate) fn add(&mut self, start: usize, len: usize, class: Class, memory: M) {
        let segment = Segment {
            memory,
            len,
            class,
            blocks: 0,
            touched: true,
        };
        self.segments.insert(start, segment);
        self.free[class as usize].insert(start..start + len);
        self.capacity[class as usize] += len;
    }

    /// Takes the best place for `len` bytes in the segments of `class`.
    pub(crate) fn take(&mut self, len: usize, class: Class) -> Option<usize> {
        let start = self.free[class as usize].best_fit(rounded(len))?;
        self.take_at(start, len).then_some(start)
    }

    /// Takes a block for each of `lens`, or none at all. With `mixed`, any class of segment will do.
    pub(crate) fn take_all(&mut self, lens: &[usize], mixed: bool) -> Result<Vec<usize>, Need> {
        let mut starts = Vec::with_capacity(lens.len());
        for &len in lens {
            let class = Class::of(len);
            let mut classes = [class]
                .into_iter()
                .chain(Class::ALL.into_iter().filter(|_| mixed));
            match classes.find_map(|class| self.take(len, class)) {
                Some(start) => starts.push(start),
                None => {
                    starts.into_iter().for_each(|start| _ = self.give(start));
                    let alike = lens.iter().filter(|&&len| Class::of(len) == class);
                    let len = alike.fold(0, |sum, &len| LARGEST.min(sum + rounded(len)));
                    return Err(Need { class, len });
                }
            }
        }
        Ok(starts)
    }

    /// Takes the place that someone else chose, if it is aligned, in one segment, and free.
    pub(crate) fn take_at(&mut self, start: usize, len: usize) -> bool {
        let range = start..start.saturating_add(rounded(len));
        let Some((_, segment)) = self.segments.range_mut(..=start).next_back() else {
            return false;
        };
        let free = &mut self.free[segment.class as usize];
        if !start.is_multiple_of(GRANULE) || !free.covers(&range) {
            return false;
        }
        (segment.blocks, segment.touched) = (segment.blocks + 1, true);
        self.blocks.insert(start, free.remove(range));
        true
    }

    /// Frees the block that starts there, if there is one.
    pub(crate) fn give(&mut self, start: usize) -> bool {
        let Some(len) = self.blocks.remove(&start) else {
            return false;
        };
        let segment = self.segments.range_mut(..=start).next_back();
        let (_, segment) = segment.expect("a block lies in a segment");
        (segment.blocks, segment.touched) = (segment.blocks - 1, true);
        self.free[segment.class as usize].insert(start..start + len);
        true
    }

    /// The memory that a block lies in, and how far in.
    pub(crate) fn locate(&self, start: usize) -> (&M, u64) {
        let segment = self.segments.range(..=start).next_back();
        let (first, segment) = segment.expect("a block lies in a segment");
        (&segment.memory, (start - first) as u64)
    }

    /// Takes out the segment that starts there, if it has no blocks.
    pub(crate) fn remove(&mut self, start: usize) -> Option<M> {
        self.segments.get(&start).filter(|it| it.blocks == 0)?;
        let Segment {
            memory, len, class, ..
        } = self.segments.remove(&start)?;
        self.free[class as usize].remove(start..start + len);
        self.capacity[class as usize] -= len;
        Some(memory)
    }

    /// Takes out the segments that have no blocks.
    pub(crate) fn remove_unused(&mut self) -> Vec<(usize, M)> {
        self.remove_where(|_| true)
    }

    /// Takes out the segments that have no blocks and yet did not meet `need`. One that does is about to
    /// come, so sizes that keep growing leave no trail of segments.
    pub(crate) fn remove_outgrown(&mut self, need: Need) -> Vec<(usize, M)> {
        self.remove_where(|segment| segment.class == need.class && segment.len < need.len)
    }

    /// Takes out the segments that have had no blocks since the last such call.
    pub(crate) fn age(&mut self) -> Vec<(usize, M)> {
        self.remove_where(|segment| !std::mem::take(&mut segment.touched))
    }

    fn remove_where(&mut self, mut picks: impl FnMut(&mut Segment<M>) -> bool) -> Vec<(usize, M)> {
        let segments = self.segments.iter_mut();
        let picked = segments.filter_map(|(&start, segment)| picks(segment).then_some(start));
        let picked: Vec<_> = picked.collect();
        let remove = |start| Some((start, self.remove(start)?));
        picked.into_iter().filter_map(remove).collect()
    }
}
