//! The tests that need root or an outside program.

use std::ffi::OsString;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::python;

/// Selecting the whole workspace keeps the dependencies' features, and so reuses their builds.
const SELECTION: [&str; 3] = ["--workspace", "--features", "rpc-cluster-tests/cluster"];

pub(crate) fn test(sh: &Shell, args: &[OsString]) -> Result<()> {
    // Linted here, because the `etcd` feature that comes with these tests needs `protoc`.
    cmd!(
        sh,
        "cargo clippy {SELECTION...} --test cluster -- -D warnings"
    )
    .run()?;
    let pytorch = python::with_pytorch(sh)?;
    let tests = cmd!(sh, "cargo test {SELECTION...} --test cluster -- {args...}");
    Ok(tests.env("PYTORCH_BIN", pytorch).run()?)
}
