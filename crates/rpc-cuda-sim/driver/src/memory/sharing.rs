//! Device memory as sparse files, which other processes open by name.
//!
//! File locks tell who is alive, since the kernel drops them however a process ends: an exporter
//! locks a file of its own, and each importer holds a shared lock on the memory's file.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::time::{Duration, Instant};
use std::{io, thread};

use cudarc::driver::sys::CUipcMemHandle;
use memmap2::MmapRaw;
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};

use crate::folder;

/// A killed process closes its sockets and its locks at slightly different times.
const DYING: Duration = Duration::from_millis(500);

/// Identifies one allocation on the host, for ever. It is the content of an IPC handle.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Name {
    pub(crate) exporter: u64,
    serial: u64,
    pub(crate) gpu: usize,
    pub(crate) len: u64,
}

impl Name {
    pub(crate) fn from_handle(handle: CUipcMemHandle) -> Self {
        let [exporter, serial, gpu, len, ..]: [u64; 8] = bytemuck::cast(handle.reserved);
        Self {
            exporter,
            serial,
            gpu: gpu as usize,
            len,
        }
    }

    pub(crate) fn handle(self) -> CUipcMemHandle {
        let words = [self.exporter, self.serial, self.gpu as u64, self.len];
        let reserved = bytemuck::cast([words, [0; 4]]);
        CUipcMemHandle { reserved }
    }

    /// Every field is in it, so a damaged handle names no file.
    fn path(self) -> io::Result<PathBuf> {
        let (exporter, serial, gpu, len) = (self.exporter, self.serial, self.gpu, self.len);
        folder::path(&format!("memory-{exporter:x}-{serial}-{gpu}-{len}"))
    }

    fn open(self) -> io::Result<File> {
        File::options().read(true).write(true).open(self.path()?)
    }

    /// Frees the memory, and returns whether a live process still has it open.
    pub(crate) fn delete(self) -> io::Result<bool> {
        let file = self.open()?;
        fs::remove_file(self.path()?)?;
        let deadline = Instant::now() + DYING;
        let mut imported = file.try_lock().is_err();
        if imported {
            // This poisons what the importer sees, on file systems that can.
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&file, hole, 0, self.len);
        }
        while imported && Instant::now() < deadline {
            thread::sleep(DYING / 100);
            imported = file.try_lock().is_err();
        }
        Ok(imported)
    }
}

/// This process, as the owner of memory.
pub(crate) struct Exporter {
    pub(crate) id: u64,
    allocations: u64,
    _alive: File,
}

impl Exporter {
    pub(crate) fn new() -> io::Result<Self> {
        let id = fastrand::u64(..) ^ u64::from(std::process::id());
        let alive = File::create_new(Self::path(id)?)?;
        alive.lock()?;
        Ok(Self {
            id,
            allocations: 0,
            _alive: alive,
        })
    }

    fn path(id: u64) -> io::Result<PathBuf> {
        folder::path(&format!("process-{id:x}"))
    }

    pub(crate) fn allocate(&mut self, gpu: usize, len: u64) -> io::Result<(Name, MmapRaw)> {
        self.allocations += 1;
        let name = Name {
            exporter: self.id,
            serial: self.allocations,
            gpu,
            len,
        };
        let file = File::create_new(name.path()?)?;
        file.set_len(len)?;
        Ok((name, MmapRaw::map_raw(&file)?))
    }
}

/// Another process's memory, opened in one context.
pub(crate) struct Import {
    pub(crate) name: Name,
    /// How many closes it takes. Changed only under the state's lock.
    pub(crate) opens: AtomicUsize,
    /// Apart from the mapping, which queued work may keep beyond the close.
    lock: Mutex<Option<File>>,
}

impl Import {
    /// Fails if the memory was freed, or its owner is dead or on another host.
    pub(crate) fn open(name: Name) -> io::Result<(Self, MmapRaw)> {
        let owner = File::open(Exporter::path(name.exporter)?)?;
        if owner.try_lock_shared().is_ok() {
            return Err(io::ErrorKind::NotFound.into());
        }
        let lock = name.open()?;
        lock.try_lock_shared()?;
        let import = Self {
            name,
            opens: AtomicUsize::new(1),
            lock: Mutex::new(Some(lock)),
        };
        Ok((import, MmapRaw::map_raw(&name.open()?)?))
    }

    /// Returns whether the owner freed the memory first.
    pub(crate) fn close(&self) -> bool {
        let freed = self.name.path().is_ok_and(|path| !path.exists());
        // A child process that is being spawned shares the descriptor, so closing it may not do.
        if let Some(lock) = self.lock.lock().take() {
            let _ = lock.unlock();
        }
        freed
    }
}
