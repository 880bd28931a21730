//! Memory shared by one pair of workers, and the blocks that are cut from it.
//!
//! A segment is one sealed memfd: a head for the link's rings, then one half for each worker to
//! allocate from. A block has one owner at a time. Sending it hands it over, in either direction,
//! and whoever owns it last gives it back to the half's allocator.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::free_list::FreeList;
use super::mapping::{Mapping, whole_pages};
use super::ranges::Ranges;
use super::{fork, presence, registry};
use crate::clock::Moment;

const FIXED_SIZE: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW);
/// A fork splits the mapping around every live block, and Linux allows 65,530 mappings.
const MOST_BLOCKS: usize = 16_384;

/// A memfd whose size cannot change, so that no access within it raises a signal.
pub(super) fn sealed_file(len: usize) -> io::Result<OwnedFd> {
    // The system would answer with SIGXFSZ.
    if let Some(limit) = getrlimit(Resource::Fsize).current
        && len as u64 > limit
    {
        return Err(io::Error::other(format!(
            "a shared segment of {len} bytes is over the limit of {limit} on a file's size; lower TENSOR_RPC_SHARED_MEMORY_SIZE or raise `ulimit -f`"
        )));
    }
    let file = fs::memfd_create(
        "tensor-rpc",
        MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
    )?;
    fs::ftruncate(&file, len as u64)?;
    fs::fcntl_add_seals(&file, FIXED_SIZE)?;
    Ok(file)
}

/// Whether the system may refuse a page of a memfd. If a first use asked for it, that raises SIGBUS.
fn may_refuse_pages() -> bool {
    let policy = std::fs::read("/proc/sys/vm/overcommit_memory");
    !matches!(policy.as_deref(), Ok(b"0\n" | b"1\n"))
}

fn reserve(file: &OwnedFd, range: Range<usize>) -> io::Result<()> {
    let (start, len) = (range.start as u64, range.len() as u64);
    let reserve = || fs::fallocate(file, FallocateFlags::empty(), start, len);
    Ok(rustix::io::retry_on_intr(reserve)?)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Creator,
    Guest,
}

pub(crate) struct Segment {
    file: OwnedFd,
    mapping: Mapping,
    head: usize,
    ours: Range<usize>,
    theirs: Range<usize>,
    ledger: Mutex<Ledger>,
    /// Whether `ledger.owed` has entries, readable without the lock.
    owes: AtomicBool,
    /// Whether the peer's presence can be seen, and so its absence too.
    sees_peer: AtomicBool,
    /// Set from the link's end until the peer is found to be gone.
    awaits_desertion: AtomicBool,
}

struct Ledger {
    list: FreeList,
    /// Blocks of our half that the peer owns, as start and end.
    lent: FxHashMap<usize, usize>,
    /// Blocks of the peer's half that were dropped here, and that it has not been told of.
    owed: Vec<Range<usize>>,
    closed: bool,
}

impl Segment {
    /// Makes a segment with `head` bytes for rings and about `half` for each side's blocks.
    pub(crate) fn create(head: usize, half: usize) -> io::Result<Arc<Self>> {
        let len = whole_pages(half).and_then(|half| half.checked_mul(2)?.checked_add(head));
        let file = sealed_file(len.ok_or(io::ErrorKind::OutOfMemory)?)?;
        // Otherwise a ring takes memory only as far as it has been used.
        if may_refuse_pages() {
            reserve(&file, 0..head)
                .map_err(|error| io::Error::other(format!("no memory for the rings: {error}")))?;
        }
        Self::map(file, head, Side::Creator)
    }

    /// Maps a segment. `head` must be whole pages.
    pub(crate) fn map(file: OwnedFd, head: usize, side: Side) -> io::Result<Arc<Self>> {
        fork::watch();
        let file = if side == Side::Guest {
            presence::reopen(file)
        } else {
            file
        };
        presence::announce(&file);
        let len = usize::try_from(fs::fstat(&file)?.st_size).map_err(io::Error::other)?;
        let half = len.saturating_sub(head) / 2;
        let well_formed = whole_pages(half) == Some(half) && head + 2 * half == len;
        if !well_formed || !fs::fcntl_get_seals(&file)?.contains(FIXED_SIZE) {
            return Err(io::Error::other(
                "the segment is not sealed at a valid size",
            ));
        }
        let (first, second) = (head..head + half, head + half..len);
        let (ours, theirs) = match side {
            Side::Creator => (first, second),
            Side::Guest => (second, first),
        };
        let ledger = Ledger {
            list: FreeList::new(ours.clone()),
            lent: FxHashMap::default(),
            owed: Vec::new(),
            closed: false,
        };
        let mapping = Mapping::shared(&file, len)?;
        let (ledger, owes) = (Mutex::new(ledger), AtomicBool::new(false));
        Ok(Arc::new(Self {
            file,
            mapping,
            head,
            ours,
            theirs,
            ledger,
            owes,
            sees_peer: AtomicBool::new(false),
            awaits_desertion: AtomicBool::new(false),
        }))
    }

    /// Call it once both sides have mapped the segment.
    pub(crate) fn note_peer(&self) {
        self.sees_peer.store(
            presence::others_remain(&self.file) == Some(true),
            Ordering::Relaxed,
        );
    }

    pub(crate) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// The address of a part of the head.
    pub(crate) fn head(&self, range: Range<usize>) -> NonNull<u8> {
        assert!(range.end <= self.head);
        self.mapping.at(&range)
    }

    /// A block for us to fill, or `None` if our half has no room.
    pub(crate) fn allocate(self: &Arc<Self>, len: usize) -> Option<Block> {
        let pages = whole_pages(len.max(1))?;
        let taken = self
            .ledger
            .lock()
            .list
            .allocate(pages, |range| self.punch(range))?;
        let mut block = Block::new(self, taken.range);
        if taken.warm < pages {
            block.cold = pages.into();
        }
        Some(block)
    }

    /// Takes over a block that the peer has sent, or `None` if the peer had no right to send it.
    pub(crate) fn adopt(self: &Arc<Self>, start: usize, len: usize) -> Option<Block> {
        let range = Self::pages(start, len)?;
        let valid = match self.ours.contains(&start) {
            true => self.ledger.lock().reclaim(&range),
            false => self.theirs.start <= range.start && range.end <= self.theirs.end,
        };
        // After the link's end, what was in transit may have been cleared away.
        let mut registry = registry::lock();
        if !valid || self.ledger.lock().closed || !registry.insert(self, range.clone()) {
            return None;
        }
        let mut block = Block::new(self, range);
        block.registered = true;
        Some(block)
    }

    /// Frees a block that the peer has dropped. False if the peer did not have it.
    pub(crate) fn take_back(&self, start: usize, len: usize) -> bool {
        let mut ledger = self.ledger.lock();
        let range = Self::pages(start, len).filter(|range| ledger.reclaim(range));
        range.map(|range| ledger.list.release(range)).is_some()
    }

    /// The blocks to tell the peer of, so that it can use them again.
    #[inline]
    pub(crate) fn take_owed(&self) -> Vec<Range<usize>> {
        if !self.owes.load(Ordering::Relaxed) {
            return Vec::new();
        }
        let mut ledger = self.ledger.lock();
        self.owes.store(false, Ordering::Relaxed);
        std::mem::take(&mut ledger.owed)
    }

    /// Gives idle memory back to the system.
    pub(crate) fn age(&self, now: Moment) {
        self.ledger.lock().list.age(now, |range| self.punch(range));
    }

    /// Frees all that nobody holds, and from now on each block as it is dropped.
    pub(crate) fn close(&self) {
        let mut ledger = self.ledger.lock();
        ledger.closed = true;
        self.awaits_desertion
            .store(self.sees_peer.load(Ordering::Relaxed), Ordering::Relaxed);
        ledger.list.trim(0, |range| self.punch(range));
        ledger.owed.drain(..).for_each(|range| self.punch(range));
    }

    /// Whether this process holds so many blocks that further ones should be copied out.
    pub(crate) fn too_many_blocks() -> bool {
        registry::lock().len() > MOST_BLOCKS
    }

    fn pages(start: usize, len: usize) -> Option<Range<usize>> {
        let end = start.checked_add(whole_pages(len.max(1))?)?;
        (whole_pages(start)? == start).then_some(start..end)
    }

    fn punch(&self, range: Range<usize>) {
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // If this fails the pages stay, which wastes memory and harms nothing.
        let _ = fs::fallocate(&self.file, hole, range.start as u64, range.len() as u64);
    }

    pub(super) fn awaits_desertion(&self) -> bool {
        self.awaits_desertion.load(Ordering::Relaxed)
    }

    pub(super) fn stop_awaiting_desertion(&self) {
        self.awaits_desertion.store(false, Ordering::Relaxed);
    }

    /// Frees every block but `kept`, if no process of the peer's is left to read them.
    pub(super) fn clear_if_deserted(&self, kept: impl Iterator<Item = Range<usize>>) {
        if presence::others_remain(&self.file) == Some(false) {
            self.stop_awaiting_desertion();
            let mut unused = Ranges::default();
            unused.insert(self.head..self.ours.end.max(self.theirs.end));
            kept.for_each(|range| _ = unused.remove(range));
            while let Some(range) = unused.last() {
                unused.remove(range.clone());
                self.punch(range);
            }
        }
    }

    pub(super) fn address(&self, range: &Range<usize>) -> usize {
        self.mapping.at(range).addr().get()
    }

    pub(super) fn release(&self, range: Range<usize>) {
        let mut ledger = self.ledger.lock();
        if ledger.closed {
            self.punch(range);
        } else if self.ours.contains(&range.start) {
            ledger.list.release(range);
        } else {
            ledger.owed.push(range);
            self.owes.store(true, Ordering::Relaxed);
        }
    }

    /// Frees a block of ours that may lack pages. If it passed for warm, its next user would not ask for them.
    fn release_cold(&self, range: Range<usize>) {
        self.punch(range.clone());
        self.ledger.lock().list.release_cold(range);
    }

    /// Makes a block that is shared now copy-on-write.
    pub(super) fn make_private(&self, range: Range<usize>) {
        // SAFETY: the file is the mapped one, and the block is shared, so its bytes stay the same.
        if let Err(error) = unsafe { self.mapping.remap(&self.file, range, false) } {
            tracing::error!(%error, "a tensor in shared memory stays shared with a forked child");
        }
    }

    /// Undoes [`Self::make_private`] for a block that has been dropped.
    pub(super) fn drop_private_copies(&self, range: Range<usize>) -> bool {
        // SAFETY: the file is the mapped one, and nothing refers to a dropped block.
        unsafe { self.mapping.remap(&self.file, range, true) }.is_ok()
    }
}

impl Ledger {
    fn reclaim(&mut self, range: &Range<usize>) -> bool {
        self.lent.get(&range.start) == Some(&range.end) && self.lent.remove(&range.start).is_some()
    }
}

/// Whole pages of a segment, which this process owns.
pub(crate) struct Block {
    segment: Arc<Segment>,
    /// Empty once the block has been handed over.
    range: Range<usize>,
    /// Whether users may see it. Only then must a fork make it private.
    registered: bool,
    /// How many of its bytes are yet to be populated.
    cold: AtomicUsize,
}

impl Block {
    fn new(segment: &Arc<Segment>, range: Range<usize>) -> Self {
        Self {
            segment: segment.clone(),
            range,
            registered: false,
            cold: AtomicUsize::new(0),
        }
    }

    pub(super) fn memory(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.segment.mapping.at(&self.range), self.range.len())
    }

    /// Makes sure that `part`, which starts on a page, can be written. No two parts may overlap.
    pub(crate) fn populate(&self, part: Range<usize>) -> io::Result<()> {
        if part.is_empty() || self.cold.load(Ordering::Relaxed) == 0 {
            return Ok(());
        }
        let pages = Segment::pages(self.range.start + part.start, part.len());
        let pages = pages.expect("a part starts on a page");
        match self.segment.mapping.populate(pages.clone()) {
            // Kernels before 5.14 do not know that advice.
            Err(Errno::INVAL) => reserve(&self.segment.file, pages.clone())?,
            outcome => outcome?,
        }
        self.cold.fetch_sub(pages.len(), Ordering::Relaxed);
        Ok(())
    }

    /// Prepares a block of our own for use as a tensor's storage.
    pub(crate) fn show_to_users(&mut self) {
        self.registered = registry::lock().insert(&self.segment, self.range.clone());
    }

    /// Prepares the block to be handed over within `segment`, if it can be.
    pub(crate) fn hide_from_users(&mut self, segment: &Arc<Segment>) -> bool {
        Arc::ptr_eq(&self.segment, segment) && self.unregister()
    }

    fn unregister(&mut self) -> bool {
        let address = self.segment.address(&self.range);
        self.registered = self.registered && !registry::lock().remove_unless_inherited(address);
        !self.registered
    }

    /// Makes the block the peer's, and says where it starts.
    pub(crate) fn hand_over(mut self) -> usize {
        assert!(
            !self.registered,
            "a fork could make the block private in transit"
        );
        let range = std::mem::take(&mut self.range);
        if self.segment.ours.contains(&range.start) {
            self.segment
                .ledger
                .lock()
                .lent
                .insert(range.start, range.end);
        }
        range.start
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if !self.unregister() {
            registry::retire(self.segment.address(&self.range));
        } else if !self.range.is_empty() {
            match self.cold.get_mut() {
                0 => self.segment.release(self.range.clone()),
                _ => self.segment.release_cold(self.range.clone()),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Buffer;

    const PAGE: usize = 1 << 16;

    fn pair() -> (Arc<Segment>, Arc<Segment>) {
        let creator = Segment::create(PAGE, 4 * PAGE).unwrap();
        let file = creator.file.try_clone().unwrap();
        (creator, Segment::map(file, PAGE, Side::Guest).unwrap())
    }

    #[test]
    fn a_block_is_reused_only_after_the_peer_returns_it() {
        let (a, b) = pair();
        let start = a.allocate(4 * PAGE).unwrap().hand_over();
        drop(b.adopt(start, 4 * PAGE).unwrap());
        assert!(a.allocate(1).is_none());
        assert_eq!(
            b.take_owed(),
            std::slice::from_ref(&(start..start + 4 * PAGE))
        );
        assert!(a.take_back(start, 4 * PAGE));
        assert!(a.allocate(4 * PAGE).is_some());
    }

    #[test]
    fn a_peer_cannot_name_memory_that_is_not_its_own() {
        let (a, b) = pair();
        let start = a.allocate(2 * PAGE).unwrap().hand_over();
        let _held = b.adopt(start, 2 * PAGE).unwrap();
        let free = start + 2 * PAGE;
        for (what, start, len) in [
            ("the rings", 0, PAGE),
            ("a live block", start + PAGE, 2 * PAGE),
            ("an odd address", free + 1, PAGE),
            ("past its half", free, 3 * PAGE),
            ("an overflow", free, usize::MAX - PAGE),
            ("a block that was never lent", b.ours.start, PAGE),
        ] {
            assert!(b.adopt(start, len).is_none(), "{what}");
        }
        assert!(!a.take_back(start, PAGE));
        assert!(a.take_back(start, 2 * PAGE));
        assert!(!a.take_back(start, 2 * PAGE));
    }

    #[test]
    fn one_kept_block_does_not_pin_what_a_dead_peer_left() {
        let (a, b) = pair();
        a.note_peer();
        let filled = |len| {
            let mut buffer = Buffer::from_block(b.allocate(len).unwrap(), len);
            buffer.as_mut_slice().fill(7);
            buffer.into_block().unwrap().hand_over()
        };
        let kept = Buffer::from_block(a.adopt(filled(PAGE), PAGE).unwrap(), PAGE);
        filled(3 * PAGE);
        a.close();
        let resident = || {
            registry::clear_deserted();
            fs::fstat(&a.file).unwrap().st_blocks as usize * 512
        };
        assert_eq!(resident(), 4 * PAGE);
        drop(b);
        assert_eq!(resident(), PAGE);
        assert_eq!(kept.as_slice(), [7; PAGE]);
    }

    #[test]
    fn a_forked_child_does_not_clear_away_what_its_sibling_reads() {
        rpc_testkit::scenario_blocking(|| {
            let (a, b) = pair();
            a.note_peer();
            let [_kept, inherited] = [(); 2].map(|()| {
                let block = a.adopt(b.allocate(PAGE).unwrap().hand_over(), PAGE);
                let mut buffer = Buffer::from_block(block.unwrap(), PAGE);
                buffer.as_mut_slice().fill(7);
                buffer
            });
            a.close();
            drop(b);
            let sibling = rpc_testkit::fork(|| {
                rpc_testkit::event::seen_blocking("cleared");
                assert!(inherited.as_slice() == [7; PAGE]);
            });
            drop(inherited);
            // As an agent of the child's own would.
            rpc_testkit::fork(registry::clear_deserted).join();
            rpc_testkit::event::record("cleared");
            sibling.join();
        });
    }

    #[test]
    fn a_block_that_was_dropped_half_filled_does_not_pass_for_warm() {
        let (a, _b) = pair();
        let resident = || fs::fstat(&a.file).unwrap().st_blocks as usize * 512;
        let rings = resident();
        a.allocate(2 * PAGE).unwrap().populate(0..PAGE).unwrap();
        a.allocate(2 * PAGE).unwrap().populate(0..2 * PAGE).unwrap();
        assert_eq!(resident(), rings + 2 * PAGE);
    }

    #[test]
    fn a_file_that_could_shrink_is_refused() {
        let file = fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&file, 3 * PAGE as u64).unwrap();
        assert!(Segment::map(file, PAGE, Side::Guest).is_err());
    }
}
