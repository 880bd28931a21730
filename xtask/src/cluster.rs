//! The tests that need root or an outside program.

use std::ffi::OsString;

use anyhow::Result;
use xshell::{Shell, cmd};

/// Selecting the whole workspace keeps the dependencies' features, and so reuses their builds.
const SELECTION: [&str; 3] = ["--workspace", "--features", "rpc-cluster-tests/cluster"];

pub(crate) fn test(sh: &Shell, args: &[OsString]) -> Result<()> {
    // Linted here, because what the feature turns on cannot be built without outside programs.
    cmd!(
        sh,
        "cargo clippy {SELECTION...} --test cluster -- -D warnings"
    )
    .run()?;
    Ok(cmd!(sh, "cargo test {SELECTION...} --test cluster -- {args...}").run()?)
}
