//! The shared blocks that back this process's tensors, and how they stay private across `fork`.
//!
//! Just before a fork every such block is remapped copy-on-write, so that neither process sees the
//! other's writes. The child still reads the file's pages, though. So a block that the parent drops
//! is retired, and is reused only once every child that inherited it has exited or called `exec`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::fs::{SealFlags, fcntl_add_seals};

use super::mapping::Mapping;
use super::segment::{Segment, sealed_file};

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    live: BTreeMap::new(),
    retired: Vec::new(),
});

pub(super) struct Registry {
    /// By address.
    live: BTreeMap<usize, Entry>,
    retired: Vec<Entry>,
}

struct Entry {
    segment: Arc<Segment>,
    range: Range<usize>,
    /// The forks that this block has lived through. With any, it is mapped copy-on-write.
    heirs: Vec<Arc<Heir>>,
}

/// Tells whether a forked child, or any descendant that shares its memory, is still there.
///
/// The child inherits a writable mapping of this file, and the system refuses to seal a file against
/// writes while such a mapping exists. Unlike a pipe, that survives the child closing descriptors.
struct Heir(Option<OwnedFd>);

impl Heir {
    fn is_gone(&self) -> bool {
        (self.0.as_ref()).is_some_and(|file| fcntl_add_seals(file, SealFlags::WRITE).is_ok())
    }
}

pub(super) fn lock() -> MutexGuard<'static, Registry> {
    REGISTRY.lock().expect("the registry does not panic")
}

impl Registry {
    pub(super) fn len(&self) -> usize {
        self.live.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.live.values().map(|entry| entry.range.len()).sum()
    }

    /// Records a block, unless it overlaps a recorded one.
    pub(super) fn insert(&mut self, segment: &Arc<Segment>, range: Range<usize>) -> bool {
        let address = segment.address(&range);
        let before = self.live.range(..address + range.len()).next_back();
        if before.is_some_and(|(start, entry)| start + entry.range.len() > address) {
            return false;
        }
        let entry = Entry {
            segment: segment.clone(),
            range,
            heirs: Vec::new(),
        };
        self.live.insert(address, entry);
        true
    }

    /// Forgets the block at `address`, unless a child may be reading it.
    pub(super) fn remove_unless_inherited(&mut self, address: usize) -> bool {
        self.live[&address].heirs.is_empty() && self.live.remove(&address).is_some()
    }
}

/// Takes a dropped block that was inherited. It is freed now if its heirs are gone, or else later.
pub(super) fn retire(address: usize) {
    let mut registry = lock();
    // A block that cannot be shared again stays listed, and so is never reused.
    let entry = &registry.live[&address];
    if entry.segment.drop_private_copies(entry.range.clone())
        && let Some(entry) = registry.live.remove(&address)
    {
        if entry.heirs.iter().all(|heir| heir.is_gone()) {
            drop(registry);
            entry.segment.release(entry.range);
        } else {
            registry.retired.push(entry);
        }
    }
}

/// Frees what a dead peer left in the segments that are kept only for our own blocks.
pub(crate) fn clear_deserted() {
    let registry = lock();
    let mut kept = BTreeMap::<_, Vec<_>>::new();
    for entry in registry.live.values().chain(&registry.retired) {
        if entry.segment.awaits_desertion() {
            kept.entry(Arc::as_ptr(&entry.segment))
                .or_default()
                .push(entry);
        }
    }
    for entries in kept.into_values() {
        entries[0]
            .segment
            .clear_if_deserted(entries.iter().map(|entry| entry.range.clone()));
    }
}

/// Frees the retired blocks that no child can see any more.
pub(crate) fn release_retired() {
    let mut registry = lock();
    // Many blocks share few heirs, so ask the system once for each heir.
    let mut gone = BTreeMap::new();
    let mut is_gone = |heir: &Arc<Heir>| {
        *gone
            .entry(Arc::as_ptr(heir))
            .or_insert_with(|| heir.is_gone())
    };
    for entry in registry
        .live
        .values_mut()
        .filter(|entry| entry.heirs.len() > 1)
    {
        // One heir must stay, as the mark of a copy-on-write mapping.
        let newest = entry.heirs.pop();
        entry.heirs.retain(|heir| !is_gone(heir));
        entry.heirs.extend(newest);
    }
    let free: Vec<_> = (registry.retired)
        .extract_if(.., |entry| entry.heirs.iter().all(&mut is_gone))
        .collect();
    drop(registry);
    for entry in free {
        entry.segment.release(entry.range);
    }
}

/// The registry, locked for the length of a fork.
pub(super) struct Fork {
    registry: MutexGuard<'static, Registry>,
    token: Option<Mapping>,
}

impl Fork {
    pub(super) fn prepare() -> Self {
        let mut registry = lock();
        if registry.live.is_empty() {
            return Self {
                registry,
                token: None,
            };
        }
        // Without a token nothing can tell that the child is gone, and its blocks stay retired.
        let (file, token) = sealed_file(1)
            .and_then(|file| Mapping::shared(&file, 1).map(|token| (file, token)))
            .ok()
            .unzip();
        let heir = Arc::new(Heir(file));
        for entry in registry.live.values_mut() {
            if entry.heirs.is_empty() {
                entry.segment.make_private(entry.range.clone());
            }
            entry.heirs.push(heir.clone());
        }
        Self { registry, token }
    }

    /// The child keeps the token mapped for life, so it never frees a block of its parent's.
    pub(super) fn in_child(mut self) {
        std::mem::forget(self.token.take());
        std::mem::forget(std::mem::take(&mut self.registry.retired));
        // Only the parent knows which blocks its other children still read.
        for entry in self.registry.live.values() {
            entry.segment.stop_awaiting_desertion();
        }
    }
}
