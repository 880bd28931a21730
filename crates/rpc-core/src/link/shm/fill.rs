//! Gets a frame's attachments into blocks: by moving those that are blocks, and copying the others.

use std::sync::Arc;

use crossbeam_queue::SegQueue;
use parking_lot::{Mutex, RwLock};
use tokio::runtime::Handle;

use crate::memory::{self, Buffer, Piece, Pieces, Segment};
use crate::wire::Attachment;

/// Up to this many bytes the sender copies by itself, which is quicker than waking other threads.
pub(super) const AT_ONCE: usize = 4 << 20;

/// From this size up, other threads help a sender that cannot leave the copy to them.
pub(super) const WORTH_HELP: usize = 2 << 20;

/// The pieces of a copy that a sender waits for. They are short, so that all threads end together.
const SHARE: usize = 256 << 10;

/// A helper copies this much before it lets other tasks run, which costs it system calls.
const TURN: usize = 4 << 20;

pub(super) struct Fill {
    /// For each attachment its block if it moves, and `None` if it is the next of `targets`.
    moved: Vec<Option<Buffer>>,
    sources: Vec<Attachment>,
    targets: Vec<Buffer>,
}

impl Fill {
    /// Takes the attachments, unless the segment has no room for them.
    pub(super) fn plan(segment: &Arc<Segment>, attachments: &mut Vec<Attachment>) -> Option<Self> {
        let (mut moves, mut targets) = (Vec::new(), Vec::new());
        for attachment in attachments.iter_mut() {
            let len = attachment.len();
            let movable = attachment.is_whole()
                && attachment
                    .storage
                    .buffer_mut()
                    .is_some_and(|buffer| buffer.ready_to_move(segment));
            if !movable {
                targets.push(Buffer::from_block(segment.allocate(len)?, len));
            }
            moves.push(movable);
        }
        let (mut moved, mut sources) = (Vec::new(), Vec::new());
        for (attachment, movable) in attachments.drain(..).zip(moves) {
            match movable {
                true => moved.push(attachment.storage.into_buffer()),
                false => {
                    moved.push(None);
                    sources.push(attachment);
                }
            }
        }
        Some(Self {
            moved,
            sources,
            targets,
        })
    }

    /// How many bytes must be copied.
    pub(super) fn len(&self) -> usize {
        self.sources.iter().map(Attachment::len).sum()
    }

    /// The blocks, or `None` if the system has no memory for them.
    pub(super) fn at_once(mut self) -> Option<Vec<Buffer>> {
        for (source, target) in self.sources.iter().zip(&mut self.targets) {
            target.block()?.populate(0..source.len()).ok()?;
            target.as_mut_slice().copy_from_slice(source.bytes());
        }
        Some(in_order(self.moved, self.targets))
    }

    /// As [`Self::at_once`], with the help of those threads of the runtime that are free.
    pub(super) fn with_help(self, runtime: &Handle) -> Option<Vec<Buffer>> {
        let work = Arc::new(RwLock::new(Some(Shared {
            queue: queue_of(Pieces::no_longer_than(SHARE, self.targets)),
            sources: self.sources,
            outcome: Mutex::new(Some(None)),
        })));
        let take_turn = |work: &RwLock<Option<Shared>>| {
            (work.try_read()).is_some_and(|work| work.as_ref().is_some_and(Shared::take_turn))
        };
        for _ in 1..runtime.metrics().num_workers() {
            let work = work.clone();
            runtime.spawn(async move {
                while take_turn(&work) {
                    tokio::task::yield_now().await;
                }
            });
        }
        while take_turn(&work) {}
        // The helpers' last pieces end sooner than this thread would wake from sleep.
        let mut finished = loop {
            match work.try_write() {
                Some(finished) => break finished,
                None => std::thread::yield_now(),
            }
        };
        // That leaves them no handle to the sources.
        let targets = finished.take()?.outcome.into_inner()??;
        Some(in_order(self.moved, targets))
    }

    /// As [`Self::at_once`], but on all threads of the runtime, and only for as long as `wanted`.
    pub(super) async fn in_parallel(
        self,
        wanted: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Option<Vec<Buffer>> {
        let work = Arc::new((queue_of(Pieces::new(self.targets)), self.sources, wanted));
        let copy = || {
            let work = work.clone();
            async move { copy_pieces(&work.0, &work.1, &work.2).await }
        };
        let helpers = 1..Handle::current().metrics().num_workers();
        let helpers: Vec<_> = helpers.map(|_| tokio::spawn(copy())).collect();
        let mut outcomes = vec![copy().await];
        for helper in helpers {
            outcomes.push(helper.await.ok()?);
        }
        let targets = outcomes
            .into_iter()
            .collect::<Option<Vec<_>>>()?
            .into_iter()
            .flatten()
            .next()?;
        Some(in_order(self.moved, targets))
    }
}

struct Shared {
    queue: SegQueue<Piece>,
    sources: Vec<Attachment>,
    /// As that of [`copy`], for all pieces so far.
    outcome: Mutex<Option<Option<Vec<Buffer>>>>,
}

impl Shared {
    /// False if no piece is left.
    fn take_turn(&self) -> bool {
        let mut done = 0;
        while done < TURN {
            let Some(piece) = self.queue.pop() else {
                return false;
            };
            done += piece.len();
            let copied = copy(piece, &self.sources);
            let mut outcome = self.outcome.lock();
            *outcome = outcome
                .take()
                .zip(copied)
                .map(|(earlier, now)| earlier.or(now));
        }
        true
    }
}

fn queue_of(mut pieces: Pieces) -> SegQueue<Piece> {
    let queue = SegQueue::new();
    (0..)
        .map_while(|index| pieces.take(index))
        .for_each(|piece| queue.push(piece));
    queue
}

/// `None` if the system has no memory for the piece. Otherwise the buffers, if it was their last.
fn copy(mut piece: Piece, sources: &[Attachment]) -> Option<Option<Vec<Buffer>>> {
    piece.populate().ok()?;
    let (source, range) = piece.place();
    memory::copy_uncached(piece.bytes(), &sources[source].bytes()[range]);
    Some(piece.finish())
}

/// `None` if it gave up. Otherwise the buffers, if it finished their last piece.
async fn copy_pieces(
    queue: &SegQueue<Piece>,
    sources: &[Attachment],
    wanted: &impl Fn() -> bool,
) -> Option<Option<Vec<Buffer>>> {
    let mut finished = None;
    while let Some(piece) = queue.pop() {
        if !wanted() {
            return None;
        }
        finished = copy(piece, sources)?;
        tokio::task::yield_now().await;
    }
    Some(finished)
}

fn in_order(moved: Vec<Option<Buffer>>, targets: Vec<Buffer>) -> Vec<Buffer> {
    let mut targets = targets.into_iter();
    moved
        .into_iter()
        .filter_map(|moved| moved.or_else(|| targets.next()))
        .collect()
}
