//! Finds the stand-in's shared library, and installs it under the driver's name.

use std::env;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use memchr::memmem;
// It is a dependency only so that cargo builds the shared library.
use rpc_cuda_sim_driver as _;

const FILE: &str = "librpc_cuda_sim_driver.so";
const VARIABLE: &str = "RPC_CUDA_SIM_LIBRARY";
pub(crate) const DRIVER_NAME: &str = "libcuda.so.1";
/// cudarc tries this name first, so without it a real driver could win there.
const LINKING_NAME: &str = "libcuda.so";

/// The stand-in's shared library: the file that `RPC_CUDA_SIM_LIBRARY` names, or the one that
/// cargo built for this executable, or one beside it.
pub fn library() -> io::Result<PathBuf> {
    if let Some(path) = env::var_os(VARIABLE) {
        return fs::canonicalize(path);
    }
    let executable = env::current_exe()?;
    // Cargo refreshes the copy beside the executable only for some builds.
    let found = (executable.ancestors().find_map(newest_build))
        .or_else(|| fs::canonicalize(executable.with_file_name(FILE)).ok());
    found.ok_or_else(|| {
        let message = format!("{FILE} is not near {executable:?}: put it there, or set {VARIABLE}");
        io::Error::new(io::ErrorKind::NotFound, message)
    })
}

/// Cargo keeps a build for each set of features under a profile's folder. The newest is of today's source.
fn newest_build(profile: &Path) -> Option<PathBuf> {
    let builds = fs::read_dir(profile.join("build/rpc-cuda-sim-driver")).ok()?;
    let dated = builds.filter_map(|build| {
        let path = build.ok()?.path().join("out").join(FILE);
        Some((path.metadata().ok()?.modified().ok()?, path))
    });
    Some(dated.max()?.1)
}

/// Returns a folder under `parent` with the library under the driver's names, lacking `missing` symbols.
pub(crate) fn install(parent: &Path, missing: &[String]) -> io::Result<PathBuf> {
    let folder = parent.join(format!("library-{}", missing.join("-")));
    let path = folder.join(DRIVER_NAME);
    fs::create_dir_all(&folder)?;
    if path.exists() {
        return Ok(folder);
    }
    unless_there(symlink(DRIVER_NAME, folder.join(LINKING_NAME)))?;
    let installed = match missing {
        [] => symlink(library()?, path),
        _ => {
            let mut file = tempfile::NamedTempFile::new_in(&folder)?;
            file.write_all(&without(missing, fs::read(library()?)?)?)?;
            file.persist_noclobber(path).map(drop).map_err(Into::into)
        }
    };
    unless_there(installed).map(|()| folder)
}

/// Another process of the same host may have been quicker.
fn unless_there(made: io::Result<()>) -> io::Result<()> {
    match made {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made,
    }
}

/// Misspells each name in the table of dynamic symbols, which is the first place that has it.
fn without(symbols: &[String], mut library: Vec<u8>) -> io::Result<Vec<u8>> {
    for symbol in symbols {
        let start = memmem::find(&library, format!("\0{symbol}\0").as_bytes());
        let unknown = || io::Error::other(format!("the stand-in does not export {symbol}"));
        library[start.ok_or_else(unknown)? + 1] = b'_';
    }
    Ok(library)
}
