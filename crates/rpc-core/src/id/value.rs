//! How the values behind references are named.

use serde::{Deserialize, Serialize};

use super::Seat;

const NUMBER_BITS: u32 = 44;
const _: () = assert!(rpc_store::MAX_SEATS as u64 <= 1 << (64 - NUMBER_BITS));

/// Names a value among those of its owner: the worker that asked for it, and that worker's count.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub(crate) struct ValueKey(pub(crate) u64);

impl ValueKey {
    pub(crate) fn new(creator: Seat, number: u64) -> Self {
        Self(u64::from(creator.0) << NUMBER_BITS | number)
    }

    pub(crate) fn creator(self) -> Seat {
        Seat((self.0 >> NUMBER_BITS) as u32)
    }

    pub(crate) fn number(self) -> u64 {
        self.0 & ((1 << NUMBER_BITS) - 1)
    }
}
