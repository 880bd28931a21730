//! The file's contents: a header, then every write so far, which each user replays in memory.
//!
//! A record is a request of the TCPStore protocol and its CRC-32. A user locks the file, replays
//! what is new, and only then adds its own. So a record that is not whole can only be the last,
//! from a writer that died, and nobody has acted on it: the next user cuts it off.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use super::presence::{Presence, is_at, open};
use crate::{
    CloseOnFork, MemoryStore, StoreError,
    memory::{Answer, Op},
    tcp::Request,
};

const HEADER: &[u8] = b"tensor-rpc file store 1\n";

pub(super) struct Journal {
    path: PathBuf,
    file: CloseOnFork<File>,
    /// How much of the file `replica` reflects.
    replayed: u64,
    replica: MemoryStore,
}

/// The operation that `bytes` begin with, and the length of its record, if that is whole.
fn read_record(bytes: &[u8]) -> Option<(Op<'_>, usize)> {
    let (Request::Op(op), len) = Request::decode(bytes).ok()? else {
        return None;
    };
    let checksum = crc32fast::hash(&bytes[..len]).to_le_bytes();
    let whole = bytes[len..].starts_with(&checksum);
    whole.then_some((op, len + checksum.len()))
}

/// Runs `work` with the file locked. Locking is also what makes NFS show the file as it is now.
fn locked<T>(file: &File, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    while let Err(error) = file.lock() {
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    let outcome = work();
    file.unlock().and(outcome)
}

impl Journal {
    pub(super) fn open(path: &Path) -> io::Result<(Self, Presence)> {
        loop {
            let file = open(path)?;
            // Without it, the last user deleted the file while we waited for the lock.
            if let Some(presence) = locked(&file, || Self::enter(&file, path))? {
                let journal = Self {
                    path: path.to_owned(),
                    file,
                    replayed: HEADER.len() as u64,
                    replica: MemoryStore::new(),
                };
                return Ok((journal, presence));
            }
        }
    }

    fn enter(file: &File, path: &Path) -> io::Result<Option<Presence>> {
        if !is_at(file, path)? {
            return Ok(None);
        }
        let metadata = file.metadata()?;
        let mut start = vec![0; metadata.len().min(HEADER.len() as u64) as usize];
        file.read_exact_at(&mut start, 0)?;
        if !metadata.is_file() || !HEADER.starts_with(&start) {
            return Err(io::Error::other("it holds something other than a store"));
        }
        let (presence, alone) = Presence::announce(path)?;
        if alone || start != HEADER {
            file.set_len(0)?;
            file.write_all_at(HEADER, 0)?;
        }
        Ok(Some(presence))
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.replica.has_all(&[key])
    }

    /// Catches up with the file, and performs encoded operations. After an I/O error the replica
    /// may be ahead of the file, and must not be used again.
    pub(super) fn perform(
        &mut self,
        requests: &[Vec<u8>],
    ) -> io::Result<Vec<Result<Answer, StoreError>>> {
        let (answers, end) = locked(&self.file, || {
            let (end, mut records) = (self.catch_up()?, Vec::new());
            let apply = |request: &Vec<u8>| self.apply(request, &mut records);
            let answers = requests.iter().map(apply).collect();
            self.file.write_all_at(&records, end)?;
            Ok((answers, end + records.len() as u64))
        })?;
        self.replayed = end;
        Ok(answers)
    }

    /// Returns where the last whole record ends.
    fn catch_up(&self) -> io::Result<u64> {
        if !is_at(&self.file, &self.path)? {
            return Err(io::Error::other("it was deleted or replaced while in use"));
        }
        let new = self.file.metadata()?.len().checked_sub(self.replayed);
        let new = new.ok_or_else(|| io::Error::other("it was cut short while in use"))?;
        let mut bytes = vec![0; new as usize];
        self.file.read_exact_at(&mut bytes, self.replayed)?;
        let mut used = 0;
        while let Some((op, len)) = read_record(&bytes[used..]) {
            self.replica.apply(&op).map_err(io::Error::other)?;
            used += len;
        }
        let end = self.replayed + used as u64;
        if used < bytes.len() {
            self.file.set_len(end)?;
        }
        Ok(end)
    }

    fn apply(&self, request: &[u8], records: &mut Vec<u8>) -> Result<Answer, StoreError> {
        let Ok((Request::Op(op), _)) = Request::decode(request) else {
            unreachable!("the client encodes only operations within the limits");
        };
        let answer = self.replica.apply(&op)?;
        let in_vain = matches!(op, Op::Pop(_) | Op::Delete(_)) && !answer.is_yes();
        if op.writes() && !in_vain {
            records.extend_from_slice(request);
            records.extend(crc32fast::hash(request).to_le_bytes());
        }
        Ok(answer)
    }
}
