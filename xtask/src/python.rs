//! The Python package, and the tools from PyPI that are kept in virtual environments in the target folder.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Cmd, Shell, cmd};

use crate::{target_subfolder, throwaway_secret, workspace};

const LINTERS: [&str; 2] = ["ruff==0.17.9", "mypy==2.5.0"];
/// PyPI's torch does not load without its CUDA libraries, so they come too: 5.6 GB in all.
const PYTORCH: [&str; 5] = [
    "torch==2.16.0",
    "numpy",
    "pytest==9.2.0",
    "expecttest",
    "tqdm",
];
const SOURCES: &str = "crates/rpc-python/python";
pub(crate) const LIBRARY: &str = cfg_select! {
    target_os = "macos" => { "librpc_python.dylib" }
    _ => { "librpc_python.so" }
};
const SETTINGS: &str = "xtask/pyproject.toml";

/// Installs `packages` if need be, and gives the folder with their programs.
pub(crate) fn install(sh: &Shell, packages: &[&str]) -> Result<PathBuf> {
    install_in(sh, "python", packages)
}

/// As [`install`], in an environment of its own.
fn install_in(sh: &Shell, name: &str, packages: &[&str]) -> Result<PathBuf> {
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

/// The programs of an environment that has PyTorch: `PYTORCH_BIN`, or else one that it makes.
pub(crate) fn with_pytorch(sh: &Shell) -> Result<PathBuf> {
    match env::var_os("PYTORCH_BIN") {
        Some(programs) => Ok(programs.into()),
        None => install_in(sh, "pytorch", &PYTORCH),
    }
}

/// Puts the package into `folder`, with the library that cargo has left in `built`.
pub(crate) fn lay_out(sh: &Shell, built: &Path, folder: &Path) -> Result<()> {
    sh.remove_path(folder.join("tensor_rpc"))?;
    let listed = cmd!(
        sh,
        "git ls-files --cached --others --exclude-standard {SOURCES}"
    )
    .read()?;
    for file in listed
        .lines()
        .map(Path::new)
        .filter(|file| sh.path_exists(file))
    {
        sh.write_file(
            folder.join(file.strip_prefix(SOURCES)?),
            sh.read_binary_file(file)?,
        )?;
    }
    Ok(sh.copy_file(
        built.join(LIBRARY),
        folder.join("tensor_rpc/_native.abi3.so"),
    )?)
}

/// A folder for `PYTHONPATH`, with the package as cargo has built it in this profile's folder.
pub(crate) fn packages(sh: &Shell, profile: &str) -> Result<PathBuf> {
    let built = target_subfolder(profile);
    let packages = built.join("python-packages");
    lay_out(sh, &built, &packages)?;
    Ok(packages)
}

/// An interpreter that has PyTorch and those [`packages`].
fn interpreter<'a>(sh: &'a Shell, profile: &str) -> Result<Cmd<'a>> {
    let (programs, built) = (with_pytorch(sh)?, target_subfolder(profile));
    Ok(cmd!(sh, "{programs}/python")
        .envs([throwaway_secret()])
        .env("PYTHONPATH", packages(sh, profile)?)
        .env("RUST_EXAMPLES", built.join("examples"))
        // Each process would compile torch anew.
        .env_remove("PYTHONDONTWRITEBYTECODE"))
}

/// Builds the debug package. Selecting the whole workspace reuses the tests' builds.
pub(crate) fn build(sh: &Shell) -> Result<()> {
    let workspace = &workspace();
    // If selected, the macros get other debug settings than in `cargo test`, and all above them is rebuilt.
    let build = cmd!(sh, "cargo build {workspace...} --all-targets");
    Ok(build.args(["--exclude", "rpc-macros"]).run()?)
}

/// Runs Python with these arguments.
pub(crate) fn run(sh: &Shell, args: &[OsString]) -> Result<()> {
    build(sh)?;
    Ok(interpreter(sh, "debug")?.args(args).run()?)
}

pub(crate) fn test(sh: &Shell) -> Result<()> {
    let pytest = [
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        "crates/rpc-python/tests",
    ];
    run(sh, &pytest.map(Into::into))
}

pub(crate) fn bench(sh: &Shell, args: &[OsString]) -> Result<()> {
    cmd!(sh, "cargo build --release --package rpc-python").run()?;
    let compare = interpreter(sh, "release")?.arg("crates/rpc-python/bench/compare.py");
    Ok(compare.args(args).run()?)
}

pub(crate) fn lint(sh: &Shell) -> Result<()> {
    let (programs, cache) = (install(sh, &LINTERS)?, target_subfolder("mypy"));
    let patterns = ["*.py", "*.pyi"];
    let listed = cmd!(
        sh,
        "git ls-files --cached --others --exclude-standard {patterns...}"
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
