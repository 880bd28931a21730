//! What all fuzz targets do around their checks: plant the seeds, and bound the heap.

use std::fs;
use std::path::Path;

use peak_alloc::PeakAlloc;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

pub const MIB: usize = 1 << 20;

/// Makes a target of a module with `seeds` and `check`. An input of `len` bytes may take `allowance(len)`.
#[macro_export]
macro_rules! target {
    ($module:path, $allowance:expr) => {
        use $module::{check, seeds};

        libfuzzer_sys::fuzz_target!(
            init: $crate::plant(env!("CARGO_BIN_NAME"), seeds()),
            |input: &[u8]| $crate::run(check, input, $allowance)
        );
    };
}

/// Writes the seeds to where cargo-fuzz keeps the target's corpus.
pub fn plant(target: &str, seeds: Vec<Vec<u8>>) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus");
    let corpus = corpus.join(target);
    fs::create_dir_all(&corpus).expect("a folder for the corpus");
    for (number, seed) in seeds.iter().enumerate() {
        fs::write(corpus.join(format!("seed-{number}")), seed).expect("a file for the seed");
    }
}

pub fn run(check: fn(&[u8]) -> bool, input: &[u8], allowance: fn(usize) -> usize) {
    HEAP.reset_peak_usage();
    let before = HEAP.current_usage();
    check(input);
    let (taken, len) = (HEAP.peak_usage() - before, input.len());
    assert!(
        taken <= allowance(len),
        "an input of {len} bytes took {taken} bytes of heap"
    );
}
