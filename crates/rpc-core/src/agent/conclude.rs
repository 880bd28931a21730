//! Graceful shutdown: serving on until every live worker has arrived and no call is left.
//!
//! The lowest live id leads a [`Census`] over the links. If it dies, the next one starts its own. The
//! news that the group is done travels in each worker's goodbye, so it outlives the leader too.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;

use crate::call::Hub;
use crate::id::Seat;
use crate::peer::{Census, Note, Standing};

/// While a worker owes a tally and still has calls, it looks this often, less so as time passes. That
/// keeps the calls themselves from having to look for a shutdown.
const PAUSES: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(1)..=Duration::from_millis(100);

struct Conclusion<'a> {
    hub: &'a Arc<Hub>,
    census: Census,
    /// For the leader: which round it has asked each worker about, and over which link.
    asked: BTreeMap<Seat, (u64, u64)>,
    /// The rounds that this worker has been asked about, and has not answered.
    owed: BTreeMap<Seat, u64>,
    /// Whether this worker had calls when it last looked.
    busy: bool,
}

/// Call it once this worker has arrived. Yields the workers that the group lost.
pub(super) async fn conclude(
    hub: &Arc<Hub>,
    notes: &mut mpsc::UnboundedReceiver<(Seat, Note)>,
) -> Vec<Seat> {
    let mut conclusion = Conclusion {
        hub,
        census: Census::default(),
        asked: BTreeMap::new(),
        owed: BTreeMap::new(),
        busy: false,
    };
    let mut pause = *PAUSES.start();
    loop {
        let changed = hub.changed.notified();
        if conclusion.step() {
            let told = hub.verdict.get().map_or(&[][..], Vec::as_slice);
            let ids = (0..hub.seats() as u32).map(Seat);
            return ids
                .filter(|id| told.contains(id) || hub.standing(*id).is_lost())
                .collect();
        }
        tokio::select! {
            biased;
            Some((from, note)) = notes.recv() => conclusion.take(from, note),
            () = changed => {}
            () = tokio::time::sleep(pause), if conclusion.busy => pause = (2 * pause).min(*PAUSES.end()),
        }
    }
}

impl Conclusion<'_> {
    fn take(&mut self, from: Seat, note: Note) {
        match note {
            Note::Ask { round } => drop(self.owed.insert(from, round)),
            Note::Tally { round, calls } => self.census.record(from, round, calls),
        }
    }

    fn tally(&mut self) -> Option<u64> {
        let tally = self.hub.tally();
        self.busy = tally.is_none();
        tally
    }

    /// Does all that can be done now. True once the group is done.
    fn step(&mut self) -> bool {
        let (hub, me) = (self.hub, self.hub.own_seat());
        let ids = (0..hub.seats() as u32).map(Seat);
        let present: Vec<_> = ids
            .filter(|&id| id == me || hub.standing(id) == Standing::Present)
            .collect();
        // After the look at who is present, so that a worker which has finished is never just missing.
        if hub.verdict.get().is_some() {
            return true;
        }
        if let Some(calls) = self.tally() {
            for (leader, round) in std::mem::take(&mut self.owed) {
                hub.send_note(leader, Note::Tally { round, calls });
            }
        }
        if present[0] != me {
            // Only a link tells of the leader's death.
            hub.keep_linked(present[0]);
            return false;
        }
        loop {
            let round = self.census.round();
            for &worker in present[1..]
                .iter()
                .filter(|&&worker| !self.census.has_answered(worker))
            {
                // A note is lost with its link, so a new link means asking again.
                if let Some(link) = hub.keep_linked(worker)
                    && self.asked.insert(worker, (round, link)) != Some((round, link))
                {
                    hub.send_note(worker, Note::Ask { round });
                }
            }
            if let Some(calls) = self.tally() {
                self.census.record(me, round, calls);
            }
            match self.census.close_round(&present) {
                None => return false,
                Some(true) => return true,
                Some(false) => {}
            }
        }
    }
}
