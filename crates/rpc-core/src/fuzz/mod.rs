//! The checks that the fuzz targets run, and that the tests run on a few inputs.
//!
//! Each module has `seeds`, which the real encoders make, and `check`. That gives any bytes to the real
//! parser, panics if a promise is broken, and says whether all of them were accepted.

pub mod descriptors;
pub mod frames;
mod value;

pub use crate::link::fuzz::{handshake, ring};

#[cfg(test)]
mod tests {
    use super::*;

    fn try_seeds(seeds: Vec<Vec<u8>>, check: fn(&[u8]) -> bool) {
        let (mut random, mut refused) = (fastrand::Rng::with_seed(9), 0);
        for (number, seed) in seeds.iter().enumerate() {
            assert!(check(seed), "seed {number} is refused");
        }
        for mut input in seeds.into_iter().cycle().take(200) {
            let place = random.usize(..input.len());
            input[place] ^= random.u8(1..);
            refused += usize::from(!check(&input));
        }
        assert!(refused > 0, "the damage never showed");
    }

    #[test]
    fn frames_are_accepted_whole_and_do_no_harm_damaged() {
        try_seeds(frames::seeds(), frames::check);
    }

    #[test]
    fn descriptors_are_accepted_whole_and_do_no_harm_damaged() {
        try_seeds(descriptors::seeds(), descriptors::check);
    }

    #[test]
    fn ring_contents_are_accepted_whole_and_do_no_harm_damaged() {
        try_seeds(ring::seeds(), ring::check);
    }

    #[test]
    fn handshakes_are_accepted_whole_and_do_no_harm_damaged() {
        try_seeds(handshake::seeds(), handshake::check);
    }
}
