//! Runs the fuzz targets, one at a time.

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::target_subfolder;

const FOLDER: &str = "crates/rpc-core/fuzz";

/// All targets, if `targets` is empty.
pub(crate) fn run(sh: &Shell, mut targets: Vec<String>, seconds: u32) -> Result<()> {
    let listed = cmd!(sh, "cargo fuzz list --fuzz-dir {FOLDER}").read();
    let listed =
        listed.context("cannot run cargo-fuzz: install it with `cargo install cargo-fuzz`")?;
    if targets.is_empty() {
        targets.extend(listed.lines().map(str::to_owned));
    }
    // So that what is fuzzed has the same dependencies as what is tested.
    sh.copy_file("Cargo.lock", FOLDER)?;
    let (builds, seconds) = (target_subfolder("fuzz"), seconds.to_string());
    for target in targets {
        // Sanitizers need a nightly compiler. Debug assertions and overflow checks are on.
        cmd!(
            sh,
            "cargo fuzz run --fuzz-dir {FOLDER} --target-dir {builds} --sanitizer none --codegen-units 16
                {target} -- -max_total_time={seconds} -timeout=10 -print_final_stats=1"
        )
        .run()?;
    }
    Ok(())
}
