//! Recognisable bytes, made and checked at the speed of `memcpy` even in a debug build.
//!
//! No byte is zero, and the period is prime, so a piece that is missing or misplaced by a power
//! of two does not match.

use std::sync::LazyLock;

use rpc_core::Tensor;

const PERIOD: usize = 16_381;

fn period(seed: usize) -> &'static [u8] {
    static TWICE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut random = fastrand::Rng::with_seed(1);
        let once: Vec<u8> = (0..PERIOD).map(|_| random.u8(1..)).collect();
        once.repeat(2)
    });
    &TWICE[seed % PERIOD..][..PERIOD]
}

/// `len` bytes of the pattern, from position `seed` on.
pub fn bytes(len: usize, seed: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(len);
    while bytes.len() < len {
        bytes.extend_from_slice(&period(seed)[..PERIOD.min(len - bytes.len())]);
    }
    bytes
}

/// [`bytes`] as a one-dimensional tensor.
pub fn tensor(len: usize, seed: usize) -> Tensor {
    Tensor::from_vec(bytes(len, seed), &[len]).expect("the shape fits")
}

/// Whether `x` holds exactly `bytes(len, seed)`.
pub fn matches(x: &Tensor, len: usize, seed: usize) -> bool {
    let bytes = x.as_bytes().expect("a contiguous tensor");
    let intact = |chunk: &[u8]| chunk == &period(seed)[..chunk.len()];
    bytes.len() == len && bytes.chunks(PERIOD).all(intact)
}
