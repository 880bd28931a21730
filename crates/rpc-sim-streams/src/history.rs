//! Remembers accesses for as long as something could still race with them.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::clock::Stamp;
use crate::{Access, AccessKind, Buffer, Mark, Stream};

/// Two accesses to the same bytes, not both reads, that nothing orders.
#[derive(Clone, Debug)]
pub struct Race {
    /// The buffer that both touch.
    pub buffer: Buffer,
    /// The first bytes that both touch.
    pub bytes: Range<u64>,
    /// The two sides.
    pub parties: [Party; 2],
}

/// One side of a [`Race`].
#[derive(Clone, Debug)]
pub struct Party {
    /// The label of its work.
    pub label: String,
    /// Where it was submitted.
    pub stream: Stream,
    /// What it does to the bytes.
    pub kind: AccessKind,
}

impl fmt::Display for Race {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (bytes, buffer, [first, second]) = (&self.bytes, self.buffer.id(), &self.parties);
        write!(
            f,
            "race on bytes {bytes:?} of buffer {buffer}: nothing orders {first} and {second}"
        )
    }
}

impl fmt::Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            AccessKind::Read => "read",
            AccessKind::Write => "write",
            AccessKind::Free => "free",
        };
        write!(f, "the {kind} by {} on {}", self.label, self.stream)
    }
}

struct Entry {
    stamp: Arc<Stamp>,
    access: Access,
}

impl Entry {
    fn race(&self, later: &Self) -> Option<Race> {
        let both_read = [self, later].map(|entry| entry.access.kind) == [AccessKind::Read; 2];
        if both_read || self.stamp.is_ordered_with(&later.stamp) {
            return None;
        }
        Some(Race {
            buffer: self.access.buffer,
            bytes: self.access.overlap(&later.access)?,
            parties: [self, later].map(|entry| Party {
                label: entry.stamp.label.clone(),
                stream: entry.stamp.stream,
                kind: entry.access.kind,
            }),
        })
    }
}

/// Work that has not run yet, so that only its candidate buffers are known.
struct Unknown {
    stamp: Arc<Stamp>,
    candidates: Vec<Buffer>,
}

#[derive(Default)]
pub(crate) struct History {
    entries: HashMap<Buffer, Vec<Entry>>,
    unknown: Vec<Unknown>,
    /// Work that may race with something, and must run for that to be known.
    suspects: Mark,
    added_since_pruning: usize,
}

impl History {
    /// Adds the accesses of one piece of work, and returns the first race of each.
    pub(crate) fn add(&mut self, stamp: &Arc<Stamp>, accesses: Vec<Access>) -> Vec<Race> {
        let mut races = Vec::new();
        for access in accesses {
            self.suspect_unknown(stamp, access.buffer);
            let entries = self.entries.entry(access.buffer).or_default();
            let stamp = stamp.clone();
            let new = Entry { stamp, access };
            races.extend(entries.iter().find_map(|old| old.race(&new)));
            entries.push(new);
            self.added_since_pruning += 1;
        }
        races
    }

    /// Announces work whose accesses will come with [`Self::finish`].
    pub(crate) fn expect(&mut self, stamp: &Arc<Stamp>, candidates: Vec<Buffer>) {
        if candidates.is_empty() {
            return;
        }
        for &buffer in &candidates {
            let mut entries = self.entries.get(&buffer).into_iter().flatten();
            let unordered = entries.any(|entry| !entry.stamp.is_ordered_with(stamp));
            if self.suspect_unknown(stamp, buffer) || unordered {
                self.suspects.join(&stamp.clock);
            }
        }
        let stamp = stamp.clone();
        self.unknown.push(Unknown { stamp, candidates });
    }

    pub(crate) fn finish(&mut self, stamp: &Arc<Stamp>, accesses: Vec<Access>) -> Vec<Race> {
        self.unknown.retain(|work| !Arc::ptr_eq(&work.stamp, stamp));
        self.add(stamp, accesses)
    }

    pub(crate) fn suspects(&self) -> Mark {
        self.suspects.clone()
    }

    /// Forgets what precedes all work to come, unless work that is yet to run may race with it.
    pub(crate) fn prune(&mut self, host: &Mark) {
        if self.added_since_pruning < 64 {
            return;
        }
        self.added_since_pruning = 0;
        let settled = |entry: &Entry| {
            let may_race = |work: &Unknown| {
                work.candidates.contains(&entry.access.buffer)
                    && !work.stamp.clock.includes(&entry.stamp)
            };
            host.includes(&entry.stamp) && !self.unknown.iter().any(may_race)
        };
        self.entries.retain(|_, entries| {
            entries.retain(|entry| !settled(entry));
            !entries.is_empty()
        });
    }

    /// Returns whether any unknown work may race with a use of `buffer` at `stamp`.
    fn suspect_unknown(&mut self, stamp: &Stamp, buffer: Buffer) -> bool {
        let mut found = false;
        for work in &self.unknown {
            if work.candidates.contains(&buffer) && !work.stamp.is_ordered_with(stamp) {
                self.suspects.join(&work.stamp.clock);
                found = true;
            }
        }
        found
    }
}
