//! Who has a store file open.
//!
//! Each user holds a shared lock on a second file, `PATH.users`, which the system lets go of
//! however the user ends. Whoever can lock that file for itself is alone. It is tried only under
//! the store file's own lock, so nobody comes or goes in between.

use std::{
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use crate::CloseOnFork;

/// How many milliseconds a user that leaves waits for the store's lock.
const PARTING_TRIES: usize = 20;

pub(super) fn open(path: &Path) -> io::Result<CloseOnFork<File>> {
    let mut options = File::options();
    let file = options.read(true).write(true).create(true).open(path)?;
    CloseOnFork::open(|| Ok(file))
}

/// Whether `path` still names `file`.
pub(super) fn is_at(file: &File, path: &Path) -> io::Result<bool> {
    let ours = file.metadata()?;
    match fs::metadata(path) {
        Ok(named) => Ok((named.dev(), named.ino()) == (ours.dev(), ours.ino())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(error) => Err(error),
    }
}

fn try_lock(file: &File) -> io::Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// Whether anybody has the store open. It changes neither file.
pub(crate) fn is_in_use(path: &Path) -> io::Result<bool> {
    let path = fs::canonicalize(path)?;
    let existing = |path| File::options().read(true).write(true).open(path);
    let (store, users) = (
        existing(path.clone())?,
        existing(path.with_added_extension("users")),
    );
    if users
        .as_ref()
        .is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    {
        return Ok(false);
    }
    let users = users?;
    let is_free = try_lock(&store)? && try_lock(&users)?;
    users.unlock().and(store.unlock()).map(|()| !is_free)
}

/// One user's part in keeping the store. Dropping the last one deletes both files.
pub(super) struct Presence {
    store: (CloseOnFork<File>, PathBuf),
    users: (CloseOnFork<File>, PathBuf),
}

impl Presence {
    /// Also says whether this is the only user. The caller holds the store's lock.
    pub(super) fn announce(path: &Path) -> io::Result<(Self, bool)> {
        // Users that reach the file by different links must still find each other.
        let path = fs::canonicalize(path)?;
        let users_path = path.with_added_extension("users");
        let users = open(&users_path)?;
        let alone = try_lock(&users)?;
        users.lock_shared()?;
        let (store, users) = ((open(&path)?, path), (users, users_path));
        Ok((Self { store, users }, alone))
    }

    fn leave(&self) -> io::Result<()> {
        let ((store, store_path), (users, users_path)) = (&self.store, &self.users);
        for _ in 0..PARTING_TRIES {
            if try_lock(store)? {
                users.unlock()?;
                if try_lock(users)? && is_at(users, users_path)? {
                    fs::remove_file(users_path)?;
                    if is_at(store, store_path)? {
                        fs::remove_file(store_path)?;
                    }
                }
                break;
            }
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        // Files that stay are only clutter: their next user finds itself alone.
        if let Err(error) = self.leave() {
            tracing::debug!(%error, path = ?self.store.1, "cannot delete a store file");
        }
        // Closing would not unlock while a program being spawned shares the descriptors.
        let _ = (self.users.0.unlock(), self.store.0.unlock());
    }
}
