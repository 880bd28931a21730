//! Host memory: buffers, the pool that keeps their pages warm, and segments shared with a peer.
//!
//! Copying into a new mapping costs ten to twenty times more than copying into pages that were
//! used before, so every large buffer is cut from a mapping that outlives it.

mod buffer;
#[cfg(memfd)]
mod copy;
pub(crate) mod fork;
mod free_list;
mod mapping;
mod pieces;
pub(crate) mod pool;
#[cfg(memfd)]
mod presence;
mod ranges;
#[cfg(memfd)]
mod registry;
#[cfg(memfd)]
mod segment;
mod spares;

pub(crate) use buffer::{Buffer, OutOfMemory};
#[cfg(memfd)]
pub(crate) use copy::copy_uncached;
pub(crate) use pieces::{Piece, Pieces, cut};
pub use ranges::Ranges;
#[cfg(memfd)]
pub(crate) use segment::{Block, Segment, Side};
pub(crate) use spares::Spares;

/// Gives back what idle pools exited children and dead peers held. Called every second or two.
pub(crate) fn age(keeper: &pool::Keeper, now: crate::clock::Moment) {
    keeper.age(now);
    #[cfg(memfd)]
    {
        registry::release_retired();
        registry::clear_deserted();
    }
}

/// The process's large buffers, in bytes.
pub(crate) struct Usage {
    /// In the pool, which also keeps `spare` bytes warm.
    pub(crate) used: usize,
    pub(crate) spare: usize,
    pub(crate) shared: usize,
}

pub(crate) fn usage() -> Usage {
    let (used, spare) = pool::lock().usage();
    let shared = cfg_select! { memfd => { registry::lock().bytes() } _ => { 0 } };
    Usage {
        used,
        spare,
        shared,
    }
}
