//! Says which bytes a tensor must hold.

use std::sync::LazyLock;

use fastrand::Rng;
use rpc_core::Tensor;
use rpc_testkit::{KIB, MIB, pattern};
use serde::{Deserialize, Serialize};

use crate::verdict::wrong;

pub(super) const LARGEST: usize = 16 * MIB;
const SEEDS: usize = 16 * KIB;

/// Every tensor is cut from this one, so that whatever memory comes and goes is the library's.
pub(super) static SOURCE: LazyLock<Tensor> = LazyLock::new(|| pattern::tensor(LARGEST + SEEDS, 0));

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Label {
    pub(super) len: usize,
    seed: usize,
}

impl Label {
    pub(super) fn of_len(len: usize, random: &mut Rng) -> Self {
        let seed = random.usize(..SEEDS);
        Self { len, seed }
    }

    /// Each power of two up to 2 MiB is as likely as the next, and one in a hundred is larger.
    pub(super) fn random(random: &mut Rng) -> Self {
        let most = match random.u8(..100) {
            0 => LARGEST >> random.u8(..3),
            _ => 1 << random.u8(..=21),
        };
        Self::of_len(random.usize(most / 2..=most), random)
    }

    /// A view, or for every other seed a tensor with storage of its own.
    pub(super) fn tensor(self) -> Tensor {
        let view = SOURCE.narrow(0, self.seed, self.len).expect("it fits");
        match self.seed % 2 {
            0 => view,
            _ => view.copy().expect("memory"),
        }
    }

    pub(super) fn check(self, x: &Tensor, place: &str) {
        if !pattern::matches(x, self.len, self.seed) {
            wrong(format_args!("a wrong byte in {place}, with {self:?}"));
        }
    }
}
