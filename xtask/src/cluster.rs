//! The tests that need root or an outside program.

use std::ffi::OsString;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::ecosystem::HUB;
use crate::{python, workspace};

/// Added to the whole workspace, which keeps the dependencies' features and so reuses their builds.
const FEATURE: &str = "--features=rpc-cluster-tests/cluster";

pub(crate) fn test(sh: &Shell, args: &[OsString]) -> Result<()> {
    let workspace = &workspace();
    // Linted here, because the `etcd` feature that comes with these tests needs `protoc`.
    cmd!(
        sh,
        "cargo clippy {workspace...} {HUB} {FEATURE} --test cluster -- -D warnings"
    )
    .run()?;
    python::build(sh)?;
    let (pytorch, packages) = (python::with_pytorch(sh)?, python::packages(sh, "debug")?);
    let tests = cmd!(
        sh,
        "cargo test {workspace...} {FEATURE} --test cluster -- {args...}"
    );
    let variables = [("PYTORCH_BIN", pytorch), ("PYTHONPATH", packages)];
    Ok(tests.envs(variables).run()?)
}
