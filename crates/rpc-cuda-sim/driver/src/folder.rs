//! The folder that the processes of one simulated host share.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::{env, process};

use rpc_cuda_sim_control::{FOLDER_VARIABLE, VIOLATIONS_FILE};

/// Tests may change their environment later, so the variable is read once.
static FOLDER: std::sync::LazyLock<Option<PathBuf>> =
    std::sync::LazyLock::new(|| env::var_os(FOLDER_VARIABLE).map(PathBuf::from));

pub(crate) fn path(name: &str) -> io::Result<PathBuf> {
    match &*FOLDER {
        Some(folder) => Ok(folder.join(name)),
        None => Err(io::Error::other(format!("{FOLDER_VARIABLE} is not set"))),
    }
}

/// Adds a line with one write, so that the lines of several processes do not mix.
pub(crate) fn append(name: &str, line: &str) {
    let line = format!("{}\n", line.replace('\n', " "));
    let file = path(name).and_then(|path| File::options().create(true).append(true).open(path));
    if let Err(error) = file.and_then(|mut file| file.write_all(line.as_bytes())) {
        print(&format!("cannot add to the file \"{name}\": {error}"));
    }
}

/// Records something that a real driver might let pass, and that must fail the test.
pub(crate) fn violation(what: impl std::fmt::Display) {
    let line = format!("process {}: {what}", process::id());
    append(VIOLATIONS_FILE, &line);
    print(&format!("violation in {line}"));
}

/// Unlike `eprintln!`, this does not panic when nobody reads the output.
pub(crate) fn print(message: &str) {
    let _ = io::stderr().write_all(format!("stand-in CUDA driver: {message}\n").as_bytes());
}
