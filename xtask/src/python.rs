//! Tools that come from PyPI, kept in a virtual environment in the target folder.

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::target_subfolder;

const LINTERS: [&str; 2] = ["ruff==0.17.5", "mypy==2.4.1"];
/// The folder that has the Python files, and the linters' settings.
const SOURCES: &str = "crates/rpc-gpu-matrix";

/// Installs `packages` if need be, and gives the folder with their programs.
pub(crate) fn install(sh: &Shell, packages: &[&str]) -> Result<PathBuf> {
    let environment = target_subfolder("python");
    let programs = environment.join("bin");
    if !programs.join("pip").exists() {
        cmd!(sh, "python3 -m venv {environment}").run()?;
    }
    cmd!(sh, "{programs}/python -m pip install --quiet {packages...}").run()?;
    Ok(programs)
}

pub(crate) fn lint(sh: &Shell) -> Result<()> {
    let (programs, cache) = (install(sh, &LINTERS)?, target_subfolder("mypy"));
    let _folder = sh.push_dir(SOURCES);
    cmd!(sh, "{programs}/ruff format --no-cache --check").run()?;
    cmd!(sh, "{programs}/ruff check --no-cache").run()?;
    Ok(cmd!(sh, "{programs}/mypy --cache-dir {cache} bundle").run()?)
}
