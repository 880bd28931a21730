//! Giving calls their tracks, on both sides, while something watches them.

use std::sync::Arc;

use super::context::Served;
use super::function::{Entry, Outcome};
use super::hub::Hub;
use super::request::Options;
use super::session::Session;
use crate::id::WorkerKey;
use crate::observe::record::Side;
use crate::observe::{Subject, Track};
use crate::wire::{Heading, Lineage};

/// Not the name that was called, since each name costs a few series of metrics.
const UNKNOWN: &str = "(unknown)";

impl Hub {
    /// Begins to watch a call that is about to be made, and tells its callee through its metadata.
    #[cold]
    pub(super) fn track_call(
        &self,
        to: WorkerKey<'_>,
        (function, arguments): (&str, &mut Outcome),
        options: &mut Options,
        parent: Option<&Served>,
    ) -> Option<Arc<Track>> {
        if self.is_inherited() {
            return None;
        }
        let parent = parent.and_then(|parent| parent.metadata.lineage());
        let call = self.observer.number_a_call();
        let root = parent.map_or(call, |parent| parent.root);
        let lineage = Lineage { root, call };
        options.metadata.set_lineage(lineage);
        let subject = Subject {
            side: Side::Caller,
            function: options.label.as_deref().unwrap_or(function),
            peer: self.worker(to).map_or(UNKNOWN, |worker| worker.name()),
            lineage,
            parent: parent.map(|parent| parent.call),
            tensors: arguments.as_mut().map_or(&[], |it| it.tensors_mut()),
        };
        Some(Arc::new(Track::begin(&self.observer, subject)))
    }
}

impl Session {
    /// Begins to watch a call that has come. It is numbered here if its caller does not watch it.
    #[cold]
    pub(super) fn track_request(
        &self,
        function: Option<&Entry>,
        Heading {
            label, metadata, ..
        }: &mut Heading<'_>,
    ) -> Box<Track> {
        let observer = &self.hub.observer;
        let lineage = match metadata.lineage() {
            Some(lineage) if lineage.call != Lineage::UNNUMBERED => lineage,
            inherited => {
                let call = observer.number_a_call();
                let root = inherited.map_or(call, |lineage| lineage.root);
                Lineage { root, call }
            }
        };
        metadata.set_lineage(lineage);
        let subject = Subject {
            side: Side::Callee,
            function: function.map_or(UNKNOWN, |it| label.unwrap_or(it.name)),
            peer: self.peer.info.name(),
            lineage,
            parent: None,
            tensors: &[],
        };
        Box::new(Track::begin(observer, subject))
    }
}
