//! The process's pool of private pages, for large buffers that are not in shared memory.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::ptr::NonNull;
#[cfg(not(all(test, tensor_rpc_loom)))]
use std::sync::{Mutex, MutexGuard};

#[cfg(all(test, tensor_rpc_loom))]
use {self::loom_model::POOL, loom::sync::MutexGuard};

use super::fork;
use super::free_list::FreeList;
use super::mapping::{Mapping, whole_pages};
use crate::clock::Moment;

/// The least address space that the pool asks for at a time.
const REGION: usize = 1 << 30;
/// Buffers from this size up use huge pages. Smaller ones live apart, so none pins a huge page.
const HUGE: usize = 2 << 20;

#[cfg(not(all(test, tensor_rpc_loom)))]
static POOL: Mutex<Pool> = Mutex::new(Pool::EMPTY);

pub(super) type Locked = MutexGuard<'static, Pool>;

pub(super) struct Pool {
    regions: Vec<Region>,
    /// How many agents age the pool. With none, freed pages go back to the system at once.
    keepers: usize,
}

struct Region {
    mapping: Mapping,
    list: FreeList,
    huge: bool,
}

impl Region {
    /// Runs `act` on the free list, with a function that discards the ranges it gives up.
    fn with<T>(&mut self, act: impl FnOnce(&mut FreeList, &dyn Fn(Range<usize>)) -> T) -> T {
        // SAFETY: a free list gives up only ranges that are free.
        act(&mut self.list, &|range| unsafe {
            self.mapping.discard(range)
        })
    }

    fn base(&self) -> usize {
        self.mapping.at(&(0..0)).addr().get()
    }

    fn allocate(&mut self, len: usize) -> Option<(NonNull<u8>, Pages)> {
        let taken = self.with(|list, discard| list.allocate(len, discard))?;
        let at = self.mapping.at(&taken.range);
        Some((
            at,
            Pages {
                region: self.base(),
                range: taken.range,
                zeroed: taken.warm == 0,
            },
        ))
    }
}

impl Pool {
    const EMPTY: Self = Self {
        regions: Vec::new(),
        keepers: 0,
    };

    /// The bytes that are taken, and those that are free and warm.
    pub(super) fn usage(&self) -> (usize, usize) {
        let usages = self.regions.iter().map(|region| region.list.usage());
        usages.fold((0, 0), |all, one| (all.0 + one.0, all.1 + one.1))
    }

    fn sweep(&mut self, act: impl Fn(&mut FreeList, &dyn Fn(Range<usize>))) {
        self.regions.retain_mut(|region| {
            region.with(&act);
            !region.list.is_unused()
        });
    }

    fn trim(&mut self) {
        self.sweep(|list, discard| list.trim(0, discard));
    }

    fn trim_unless_kept(&mut self) {
        if self.keepers == 0 {
            self.trim();
        }
    }
}

pub(super) fn lock() -> Locked {
    POOL.lock().expect("the pool does not panic")
}

/// Pages on loan from the pool.
#[derive(Debug)]
pub(super) struct Pages {
    region: usize,
    range: Range<usize>,
    pub(super) zeroed: bool,
}

pub(super) fn allocate(len: usize) -> io::Result<(NonNull<u8>, Pages)> {
    fork::watch();
    let len = whole_pages(len).ok_or(io::ErrorKind::OutOfMemory)?;
    let huge = len >= HUGE;
    let mut pool = lock();
    let mut fitting = pool.regions.iter_mut().filter(|region| region.huge == huge);
    if let Some(pages) = fitting.find_map(|region| region.allocate(len)) {
        return Ok(pages);
    }
    if pool.regions.iter().any(|region| region.huge == huge) {
        // The sizes have outgrown these regions, so their warm pages would only add to the peak.
        pool.trim();
    }
    let size = len.saturating_mul(2).max(REGION);
    // Address space can be limited too, as by `ulimit -v`.
    let map = |size| Mapping::private(size, huge).map(|mapping| (mapping, size));
    let (mapping, size) = map(size).or_else(|_| map(len))?;
    let mut region = Region {
        mapping,
        list: FreeList::new(0..size),
        huge,
    };
    let pages = region.allocate(len).expect("a new region has room");
    pool.regions.push(region);
    Ok(pages)
}

impl Drop for Pages {
    fn drop(&mut self) {
        let mut pool = lock();
        let region = pool
            .regions
            .iter_mut()
            .find(|region| region.base() == self.region);
        let region = region.expect("a region outlives its pages");
        region.list.release(self.range.clone());
        pool.trim_unless_kept();
    }
}

/// Lets the pool keep warm pages for as long as it lives. Its owner calls [`Keeper::age`].
pub(crate) struct Keeper(());

impl Keeper {
    pub(crate) fn new() -> Self {
        fork::watch();
        lock().keepers += 1;
        Self(())
    }

    pub(crate) fn age(&self, now: Moment) {
        lock().sweep(|list, discard| list.age(now, discard));
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let mut pool = lock();
        pool.keepers -= 1;
        pool.trim_unless_kept();
    }
}

impl Pool {
    /// The threads that aged the pool do not exist in a forked child.
    pub(super) fn forked(&mut self) {
        self.keepers = 0;
    }
}

#[cfg(all(test, tensor_rpc_loom))]
#[path = "pool_loom.rs"]
mod loom_model;
