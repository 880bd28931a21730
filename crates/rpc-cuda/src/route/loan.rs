//! The places that one push has in the peer's arena, and the copies into them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rpc_core::device::{Placement, Push};

use super::job::Job;
use super::note::encode_claim;
use super::segment::Imported;
use crate::memory::{Block, Space};
use crate::{copy, progress};

type GiveBack = Box<dyn Fn(&[usize]) + Send + Sync>;

/// Unless its places are claimed, they are given back once it is dropped and its copies have run.
pub(super) struct Loan {
    starts: Vec<usize>,
    /// Each place's segment, and how far in it lies.
    places: Vec<(Arc<Imported>, u64)>,
    claimed: AtomicBool,
    give_back: GiveBack,
}

impl Drop for Loan {
    fn drop(&mut self) {
        if !*self.claimed.get_mut() {
            (self.give_back)(&self.starts);
        }
    }
}

struct Written(Arc<Loan>);

impl Placement for Written {
    fn path(&self) -> &'static str {
        "cuda ipc"
    }

    fn into_claim(self: Box<Self>) -> Vec<u8> {
        self.0.claimed.store(true, Relaxed);
        encode_claim(&self.0.starts)
    }
}

impl Loan {
    /// `starts` are those of blocks that have been taken in `space`.
    pub(super) fn new(
        space: &Space<Arc<Imported>>,
        starts: Vec<usize>,
        give_back: GiveBack,
    ) -> Self {
        let locate = |&start| {
            let (segment, offset) = space.locate(start);
            (segment.clone(), offset)
        };
        Self {
            places: starts.iter().map(locate).collect(),
            starts,
            claimed: AtomicBool::new(false),
            give_back,
        }
    }

    /// Enqueues the copies of the push that it is for, and reports when they have run.
    pub(super) fn write(self, mut job: Job) {
        let (loan, context) = (Arc::new(self), job.source.context);
        job.extents.retain(|extent| !extent.is_empty());
        let mut blocks = Vec::new();
        for ((segment, offset), extent) in loan.places.iter().zip(&job.extents) {
            let address = segment.address + offset;
            blocks.push(Block::new(context, address, extent.len(), loan.clone()));
        }
        let copied = copy::fill(job.source, &blocks, &job.extents);
        // First, so that if these lie in an arena, their return goes ahead of this push's claim. The peer
        // then has that room back by the time it answers.
        drop(job.extents);
        match copied {
            Err(error) => (job.done)(Err(error)),
            Ok(copied) => progress::after(copied, move |outcome| {
                drop(blocks);
                (job.done)(outcome.map(|()| Push::Placed(Box::new(Written(loan)))));
            }),
        }
    }
}
