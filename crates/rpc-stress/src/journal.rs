//! What each worker writes down of its calls. It is a file, so it outlives a kill.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// Names a call among those of all lives of all workers.
pub(crate) type CallId = u64;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Entry {
    /// By the caller, before it makes a call with a tensor of so many bytes.
    Made(CallId, usize),
    /// By the callee, as the first thing that its handler does.
    Ran(CallId),
    /// By the caller, unless it dies or drops the call.
    Ended(CallId, Outcome),
    /// A reply has come over a link of this kind.
    Crossed(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Outcome {
    Returned,
    Failed { kind: String, may_have_run: bool },
}

pub(crate) struct Journal(File);

fn path(life: u32) -> PathBuf {
    rpc_testkit::folder().join(format!("journal {life}"))
}

impl Journal {
    pub(crate) fn create(life: u32) -> Self {
        let file = File::options().create(true).append(true).open(path(life));
        Self(file.expect("a journal"))
    }

    pub(crate) fn write(&self, entry: &Entry) {
        let mut line = serde_json::to_vec(entry).expect("plain data");
        line.push(b'\n');
        (&self.0).write_all(&line).expect("room for the journal");
    }
}

/// The entries of one life. One that was killed early has none.
pub(crate) fn read(life: u32) -> Vec<Entry> {
    let text = fs::read_to_string(path(life)).unwrap_or_default();
    // A kill can cut the last line short.
    let lines = text.split_inclusive('\n').filter(|it| it.ends_with('\n'));
    lines
        .map(|line| serde_json::from_str(line).expect("an entry"))
        .collect()
}
