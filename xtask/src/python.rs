//! Tools that come from PyPI, kept in a virtual environment in the target folder.

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::target_subfolder;

const LINTERS: [&str; 2] = ["ruff==0.17.9", "mypy==2.5.0"];
const SETTINGS: &str = "xtask/pyproject.toml";

/// Installs `packages` if need be, and gives the folder with their programs.
pub(crate) fn install(sh: &Shell, packages: &[&str]) -> Result<PathBuf> {
    install_in(sh, "python", packages)
}

/// As [`install`], in an environment of its own.
pub(crate) fn install_in(sh: &Shell, name: &str, packages: &[&str]) -> Result<PathBuf> {
    let environment = target_subfolder(name);
    let programs = environment.join("bin");
    if !programs.join("pip").exists() {
        cmd!(sh, "python3 -m venv {environment}").run()?;
    }
    cmd!(
        sh,
        "{programs}/python -m pip install --quiet --no-compile {packages...}"
    )
    .run()?;
    Ok(programs)
}

pub(crate) fn lint(sh: &Shell) -> Result<()> {
    let (programs, cache) = (install(sh, &LINTERS)?, target_subfolder("mypy"));
    let pattern = "*.py";
    let listed = cmd!(
        sh,
        "git ls-files --cached --others --exclude-standard {pattern}"
    )
    .read()?;
    let files: &Vec<_> = &listed.lines().collect();
    let ruff = ["--no-cache", "--config", SETTINGS];
    cmd!(sh, "{programs}/ruff format {ruff...} --check {files...}").run()?;
    cmd!(sh, "{programs}/ruff check {ruff...} {files...}").run()?;
    let typed = files.iter().filter(|file| !file.contains("/tests/"));
    let mypy = cmd!(
        sh,
        "{programs}/mypy --config-file {SETTINGS} --cache-dir {cache}"
    );
    Ok(mypy.args(typed).run()?)
}
