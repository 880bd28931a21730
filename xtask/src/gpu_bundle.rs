//! Makes the folder that checks and times tensor-rpc on a GPU host with no Rust and no network.

use std::env::{self, consts::ARCH};
use std::fs;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{python, target_subfolder};

const LIMIT: u64 = 48 << 20;
/// The programs run with this minor version of glibc 2 or a later one, as PyTorch's wheels do.
const GLIBC: u32 = 28;
/// Zig links against an older glibc than this machine's.
const LINKER: [&str; 2] = ["cargo-zigbuild==0.25.1", "ziglang==0.17.1"];
const BINARIES: [&str; 4] = [
    python::LIBRARY,
    "gpu-matrix",
    "cuda-conformance",
    "librpc_cuda_sim_driver.so",
];
const SCRIPTS: [&str; 3] = ["run.sh", "torch_rpc.py", "python_checks.py"];

pub(crate) fn make(sh: &Shell) -> Result<()> {
    let programs = python::install(sh, &LINKER)?;
    let users = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths(
        [programs.clone()]
            .into_iter()
            .chain(env::split_paths(&users)),
    )?;
    let (target, build) = (
        format!("{ARCH}-unknown-linux-gnu"),
        target_subfolder("gpu-bundle-build"),
    );
    let versioned = format!("{target}.2.{GLIBC}");
    cmd!(
        sh,
        "{programs}/cargo-zigbuild zigbuild --release --locked --target {versioned}"
    )
    .args(["--package", "rpc-gpu-matrix", "--package", "rpc-cuda-sim"])
    .args([
        "--package",
        "rpc-cuda-sim-driver",
        "--package",
        "rpc-python",
    ])
    .env("PATH", path)
    .env("CARGO_TARGET_DIR", &build)
    .env("CARGO_PROFILE_RELEASE_STRIP", "true")
    .run()?;

    let bundle = target_subfolder("gpu-bundle");
    sh.remove_path(&bundle)?;
    sh.create_dir(&bundle)?;
    for binary in BINARIES {
        let binary = build.join(&target).join("release").join(binary);
        let needed = newest_glibc(&sh.read_binary_file(&binary)?);
        ensure!(
            needed.is_some_and(|minor| minor <= GLIBC),
            "{binary:?} must link dynamically to glibc 2.{GLIBC} at most, and needs {needed:?}"
        );
        sh.copy_file(binary, &bundle)?;
    }
    for script in SCRIPTS {
        sh.copy_file(format!("crates/rpc-gpu-matrix/bundle/{script}"), &bundle)?;
    }
    python::lay_out(sh, &bundle, &bundle)?;
    sh.remove_path(bundle.join(python::LIBRARY))?;
    sh.write_file(
        bundle.join("VERSION"),
        cmd!(sh, "git describe --always --dirty").read()?,
    )?;

    let sizes = sh
        .read_dir(&bundle)?
        .into_iter()
        .chain(sh.read_dir(bundle.join("tensor_rpc"))?)
        .map(|file| Ok(fs::metadata(file)?.len()));
    let size = sizes.sum::<Result<u64>>()?;
    ensure!(
        size < LIMIT,
        "the bundle has {size} bytes; the limit is {LIMIT}"
    );
    let mebibytes = size as f64 / f64::from(1 << 20);
    println!(
        "{} has {mebibytes:.1} MiB. Copy it to a GPU host, and run its run.sh.",
        bundle.display()
    );
    Ok(())
}

/// The highest minor version among the symbol versions of glibc 2 that a binary names.
fn newest_glibc(binary: &[u8]) -> Option<u32> {
    let minor = |name: &[u8]| {
        let version = str::from_utf8(name.strip_prefix(b"GLIBC_2.")?).ok()?;
        version.split('.').next()?.parse().ok()
    };
    binary.split(|&byte| byte == 0).filter_map(minor).max()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_compared_as_numbers() {
        assert_eq!(
            newest_glibc(b"\0GLIBC_2.3.4\0GLIBC_2.28\0GLIBC_2.9\0GCC_3.0\0"),
            Some(28)
        );
        assert_eq!(newest_glibc(b"static\0"), None);
    }
}
