//! The receiving side of CUDA IPC: memory that one peer writes tensors into.
//!
//! The peer chooses the places, and sends a claim once its copies have run. This side checks the claim
//! and adopts the blocks as they are, with no work on the GPU. Each goes back to the peer once it has been
//! dropped and its uses have passed.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rpc_core::device::{Extent, Pending};
use rpc_core::{Device, Storage};

use super::beacon::Beacon;
use super::misbehaved;
use super::note::{
    MOST_POSITIONS, News, Nonce, Note, Notes, Offer, Pair, Refusal, Request, decode_claim,
};
use super::segment::Exported;
use crate::driver::Marks;
use crate::gpu::Gpu;
use crate::lane::SUPPLY;
use crate::memory::{Block, Counted, Memory, Need, Space, fresh_start};
use crate::settings::ARENA_SIZE;
use crate::{Result, copy, cuda, progress};

/// Returns are sent once they come to this many bytes, or after this time.
const BATCH: usize = 256 << 10;
const BATCH_TIME: Duration = Duration::from_millis(10);

/// One peer's arenas, one on each GPU.
pub(super) struct Arenas {
    notes: Notes,
    /// The most bytes of each.
    cap: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    closed: bool,
    spaces: BTreeMap<Device, Space<Arc<Exported>>>,
    /// The blocks that the peer does not yet know to be free, and their bytes.
    returns: Vec<usize>,
    returned_bytes: usize,
    timer_is_set: bool,
}

/// Returns a block when dropped. It keeps the segment, since a tensor may outlive the link.
struct Adopted {
    arenas: Arc<Arenas>,
    device: Device,
    start: usize,
    len: usize,
    _segment: Arc<Exported>,
    _counted: Counted,
}

impl Drop for Adopted {
    fn drop(&mut self) {
        self.arenas.give_back(self.device, self.start, self.len);
    }
}

impl Arenas {
    pub(super) fn new(notes: Notes, cap: usize) -> Arc<Self> {
        let state = Mutex::default();
        Arc::new(Self { notes, cap, state })
    }

    pub(super) fn hear(self: &Arc<Self>, request: Request) -> Result<()> {
        match request {
            Request::Want { pair, need, beacon } => {
                let device = cuda(pair.target);
                if !self.notes.0.devices().contains(&device) {
                    return Err(misbehaved("asked for memory on a GPU that is not in use"));
                }
                let (arenas, gpu) = (self.clone(), Gpu::get(device)?);
                SUPPLY.run(move || arenas.answer(pair, arenas.grow(gpu, need, beacon)));
            }
            Request::Retire { start } => {
                let mut state = self.state.lock();
                let retired = state.spaces.values_mut().find_map(|it| it.remove(start));
                if retired.is_none() && !state.closed {
                    return Err(misbehaved("retired a segment that is unknown or in use"));
                }
            }
        }
        Ok(())
    }

    fn answer(&self, pair: Pair, answer: Result<Offer, Refusal>) {
        // First, since they may make up for a refusal.
        self.send_returns(&mut self.state.lock());
        self.notes.send(&Note::ToOutlet(News::Answer(pair, answer)));
    }

    /// It blocks. One thread runs it for all, so the cap holds though the lock is let go.
    fn grow(&self, gpu: &'static Gpu, need: Need, beacon: Nonce) -> Result<Offer, Refusal> {
        let device = gpu.device();
        match Beacon::is_lit(beacon) {
            Ok(true) => {}
            Ok(false) => {
                let why = "the peer is in another network namespace, so it could not tell when \
                           shared GPU memory is safe to free";
                return Err(Refusal::ForGood(why.to_owned()));
            }
            Err(error) => return Err(Refusal::ForNow(format!("the peer has no socket: {error}"))),
        }
        let mut state = self.state.lock();
        let space = state.spaces.entry(device).or_default();
        let (room, roomy) = (self.cap.saturating_sub(space.capacity()), space.roomy(need));
        drop(state);
        if need.least() > room {
            let variable = ARENA_SIZE.variable;
            let why = format!("the peer's arena on its {device} has no room: raise its {variable}");
            return Err(Refusal::ForNow(why));
        }
        // Room to spare must leave some for blocks of other sizes.
        let roomy = need.near(roomy.min(room).min(self.cap / 4));
        let allocation = gpu.memory.segment(need, roomy);
        let allocation =
            allocation.map_err(|why| Refusal::ForNow(format!("the peer has no memory: {why}")))?;
        let (len, class, handle) = (allocation.len, need.class, allocation.export());
        // Even if it is refused, since freeing it on this thread could wait for the device.
        let (start, segment) = (fresh_start(len), Exported::new(gpu, allocation, beacon));
        let handle = handle
            .map_err(|why| Refusal::ForGood(format!("the peer was refused CUDA IPC: {why}")))?;
        let mut state = self.state.lock();
        if !state.closed {
            let space = state.spaces.entry(device).or_default();
            space.add(start, len, class, segment);
        }
        Ok(Offer {
            start,
            len,
            class,
            handle,
        })
    }

    pub(super) fn claim(
        self: &Arc<Self>,
        claim: &[u8],
        device: Device,
        lens: &[usize],
    ) -> Result<Vec<Storage>> {
        let gpu = Gpu::get(device)?;
        let mut state = self.state.lock();
        let space = state.spaces.entry(device).or_default();
        let starts = accept(space, claim, lens)?;
        let locate = |start| {
            let (segment, offset) = space.locate(start);
            (start, segment.clone(), segment.address + offset)
        };
        let places: Vec<_> = starts.into_iter().map(locate).collect();
        drop(state);

        let mut places = places.into_iter();
        let adopt = |&len: &usize| {
            if len == 0 {
                return Block::empty(gpu.context);
            }
            let (start, _segment, address) = places.next().expect("each has a place");
            let home = Adopted {
                arenas: self.clone(),
                device,
                start,
                len,
                _segment,
                _counted: gpu.adopted.count(len),
            };
            Block::new(gpu.context, address, len, home)
        };
        let storage = |block| Memory::storage(block, Marks::default());
        Ok(lens.iter().map(adopt).map(storage).collect())
    }

    /// Private copies of what was just claimed, if tensors hold half of the arena. The other half then
    /// stays free for the peer, however many tensors are kept.
    pub(super) fn rehouse(&self, claimed: &[Storage]) -> Option<Pending<Vec<Storage>>> {
        let device = claimed.first()?.device();
        if self.state.lock().spaces.get(&device)?.taken() <= self.cap / 2 {
            return None;
        }
        let (gpu, claimed) = (Gpu::get(device).ok()?, claimed.to_vec());
        let lens: Vec<_> = claimed.iter().map(Storage::len).collect();
        let blocks = gpu.memory.allocate_soon(&lens);
        Some(Box::pin(async move {
            // On a full device they stay where they are.
            let Ok(blocks) = blocks.await else {
                return Ok(claimed);
            };
            let extents: Vec<_> = claimed.into_iter().map(Extent::whole).collect();
            let copies = copy::duplicate(gpu, blocks, &extents)?;
            drop(extents);
            // So that the peer has the room back before it can have a reply, and send the next call.
            progress::passed(Memory::readiness(&copies)?).await?;
            Ok(copies)
        }))
    }

    fn give_back(self: &Arc<Self>, device: Device, start: usize, len: usize) {
        let mut state = self.state.lock();
        if !(state.spaces.get_mut(&device)).is_some_and(|space| space.give(start)) {
            return;
        }
        state.returns.push(start);
        state.returned_bytes += len;
        if state.returned_bytes >= BATCH || state.returns.len() == MOST_POSITIONS {
            self.send_returns(&mut state);
        } else if !mem::replace(&mut state.timer_is_set, true) {
            let arenas = self.clone();
            SUPPLY.run_after(BATCH_TIME, move || {
                let mut state = arenas.state.lock();
                state.timer_is_set = false;
                arenas.send_returns(&mut state);
            });
        }
    }

    fn send_returns(&self, state: &mut State) {
        if !state.returns.is_empty() {
            state.returned_bytes = 0;
            let returns = News::Returned(mem::take(&mut state.returns));
            self.notes.send(&Note::ToOutlet(returns));
        }
    }

    /// Asks the peer to retire what it does not use on `device`, if there may be anything.
    pub(super) fn shrink(&self, device: Device) -> bool {
        let mut state = self.state.lock();
        let any = state.spaces.get(&device).is_some_and(Space::has_unused);
        if any {
            self.send_returns(&mut state);
            let target = device.index();
            self.notes.send(&Note::ToOutlet(News::Shrink { target }));
        }
        any
    }

    pub(super) fn close(&self) {
        let closed = State {
            closed: true,
            ..State::default()
        };
        let state = mem::replace(&mut *self.state.lock(), closed);
        drop(state);
    }
}

/// Takes the places that a claim names for those of `lens` that are not zero.
fn accept<M>(space: &mut Space<M>, claim: &[u8], lens: &[usize]) -> Result<Vec<usize>> {
    let lens = || lens.iter().copied().filter(|&len| len > 0);
    let starts = decode_claim(claim, lens().count())?;
    let mut places = starts.iter().zip(lens());
    match places.all(|(&start, len)| space.take_at(start, len)) {
        true => Ok(starts),
        false => Err(misbehaved(
            "claimed memory that is misaligned, outside its arena, or in use",
        )),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::memory::Class;
    use crate::route::note::encode_claim;

    const LEN: usize = 2 << 20;
    /// The middle one has been retired.
    const SEGMENTS: [usize; 3] = [512, LEN + 1024, 2 * LEN + 1536];

    fn arena() -> Space<()> {
        let mut space = Space::default();
        (SEGMENTS.into_iter()).for_each(|start| space.add(start, LEN, Class::Small, ()));
        space.remove(SEGMENTS[1]).unwrap();
        space
    }

    fn place() -> impl Strategy<Value = (usize, usize)> {
        let near_an_edge = (0..4usize, 0..9usize).prop_map(|(edge, granules)| {
            (edge * (LEN + 512) + granules * 512).saturating_sub(2048)
        });
        let start = prop_oneof![6 => near_an_edge, 1 => 0..4 * LEN, 1 => usize::MAX - 1024..];
        (
            start,
            prop_oneof![6 => 1..2000usize, 1 => LEN - 9..LEN + 9, 1 => 1usize..],
        )
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn a_claim_is_accepted_just_if_it_is_aligned_in_bounds_and_free(
            places in prop::collection::vec(place(), 1..30),
        ) {
            let (mut space, mut live) = (arena(), Vec::<(usize, usize)>::new());
            for (start, len) in places {
                let end = start.saturating_add(len);
                let within = |first: usize| first <= start && end <= first + LEN;
                let valid = start % 512 == 0
                    && (within(SEGMENTS[0]) || within(SEGMENTS[2]))
                    && live.iter().all(|&(a, b)| end <= a || b <= start);
                let accepted = accept(&mut space, &encode_claim(&[start]), &[0, len]);
                prop_assert_eq!(accepted.ok(), valid.then(|| vec![start]));
                live.extend(valid.then_some((start, end)));
            }
        }
    }

    #[test]
    fn a_claim_names_one_place_for_each_tensor_that_needs_one() {
        let accepts = |claim: &[u8], lens| accept(&mut arena(), claim, lens).is_ok();
        let two = encode_claim(&[512, 1024]);
        assert!(accepts(&two, &[8, 0, 8]) && accepts(&[], &[0]));
        assert!(!accepts(&two, &[8]) && !accepts(&two, &[8, 8, 8]) && !accepts(&two[..9], &[8]));
        assert!(!accepts(&two, &[513, 8]), "they overlap");
    }
}
