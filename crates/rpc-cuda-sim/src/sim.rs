//! One simulated host: the folder that its processes share.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use rpc_cuda_sim_control::{FOLDER_VARIABLE, SITES_FILE, Setup, VIOLATIONS_FILE};
use tempfile::TempDir;

use crate::library;

/// A simulated host. Its processes share GPUs, IPC handles and one record of violations.
///
/// The methods panic if the folder or the library cannot be used.
#[derive(Debug)]
pub struct Sim {
    folder: PathBuf,
    _temporary: Option<TempDir>,
}

impl Default for Sim {
    fn default() -> Self {
        Self::new()
    }
}

impl Sim {
    /// A host in a temporary folder, which is removed with it.
    pub fn new() -> Self {
        let temporary = TempDir::with_prefix("rpc-cuda-sim-").expect("a temporary folder");
        Self {
            folder: temporary.path().to_owned(),
            _temporary: Some(temporary),
        }
    }

    /// A host in `folder`, which is made if need be and is not removed.
    pub fn at(folder: impl AsRef<Path>) -> Self {
        fs::create_dir_all(&folder).expect("the stand-in's folder can be made");
        Self {
            folder: fs::canonicalize(folder).expect("the stand-in's folder exists"),
            _temporary: None,
        }
    }

    /// The host that this process was started on, if any.
    pub fn from_env() -> Option<Self> {
        env::var_os(FOLDER_VARIABLE).map(Self::at)
    }

    /// The folder that the processes share.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The variables that make a new process find the stand-in, and see `setup`.
    pub fn env(&self, setup: &Setup) -> Vec<(String, OsString)> {
        let mut search_path = library::install(&self.folder, &setup.missing_symbols)
            .unwrap_or_else(|error| panic!("cannot install the stand-in driver: {error}"))
            .into_os_string();
        if let Some(inherited) = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty()) {
            search_path.push(":");
            search_path.push(inherited);
        }
        let places = [
            ("LD_LIBRARY_PATH", search_path),
            (FOLDER_VARIABLE, self.folder.clone().into()),
        ];
        let settings = setup.variables().into_iter();
        let all = settings
            .map(|(name, text)| (name, text.into()))
            .chain(places);
        all.map(|(name, value)| (name.to_owned(), value)).collect()
    }

    /// The violations of all processes so far.
    pub fn violations(&self) -> Vec<String> {
        self.lines(VIOLATIONS_FILE)
    }

    /// Returns the violations so far and forgets them, for a test that causes them on purpose.
    pub fn take_violations(&self) -> Vec<String> {
        let violations = self.violations();
        fs::write(self.folder.join(VIOLATIONS_FILE), "").expect("the record can be emptied");
        violations
    }

    /// Panics if any process has had a violation.
    #[track_caller]
    pub fn assert_clean(&self) {
        let violations = self.violations();
        assert!(
            violations.is_empty(),
            "the stand-in CUDA driver saw {} violations:\n{}",
            violations.len(),
            violations[..violations.len().min(20)].join("\n")
        );
    }

    /// The `file:line` of each place that called `entry_point`, under [`Setup::log_sites`].
    pub fn sites(&self, entry_point: &str) -> BTreeSet<String> {
        let site = |line: &String| {
            let (call, site) = line.split_once(' ')?;
            (call == entry_point).then(|| site.to_owned())
        };
        self.lines(SITES_FILE).iter().filter_map(site).collect()
    }

    /// The [`sites`](Self::sites) of `cuStreamWaitEvent`.
    pub fn wait_sites(&self) -> BTreeSet<String> {
        self.sites("cuStreamWaitEvent")
    }

    fn lines(&self, file: &str) -> Vec<String> {
        match fs::read_to_string(self.folder.join(file)) {
            Ok(text) => text.lines().map(str::to_owned).collect(),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            Err(error) => panic!("cannot read the stand-in's {file}: {error}"),
        }
    }
}
