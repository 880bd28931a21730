//! Handing storages to an agent in this process. The host never waits: readiness goes with them.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use parking_lot::Mutex;
use rpc_core::device::{Extent, Placement, Push};
use rpc_core::{Device, Storage};

use super::job::Job;
use super::misbehaved;
use super::note::{decode_claim, encode_claim};
use crate::gpu::Gpu;
use crate::memory::Block;
use crate::{Result, copy};

/// Where storages wait for their claim. It is the receiver's, so they outlive the sender's end.
#[derive(Default)]
pub(super) struct Mailbox(Mutex<State>);

#[derive(Default)]
struct State {
    closed: bool,
    last_ticket: usize,
    waiting: HashMap<usize, Vec<Storage>>,
}

impl Mailbox {
    pub(super) fn claim(
        &self,
        claim: &[u8],
        device: Device,
        lens: &[usize],
    ) -> Result<Vec<Storage>> {
        let ticket = decode_claim(claim, 1)?[0];
        let storages = self.0.lock().waiting.remove(&ticket);
        let fit = |storages: &Vec<Storage>| {
            let found = storages.iter().map(|it| (it.device(), it.len()));
            found.eq(lens.iter().map(|&len| (device, len)))
        };
        (storages.filter(fit)).ok_or_else(|| misbehaved("claimed what it had not handed over"))
    }

    pub(super) fn close(&self) {
        let mut state = self.0.lock();
        state.closed = true;
        let unclaimed = mem::take(&mut state.waiting);
        drop((state, unclaimed));
    }
}

struct Handover(Arc<Mailbox>, Vec<Storage>);

impl Placement for Handover {
    fn path(&self) -> &'static str {
        "same process"
    }

    fn into_claim(self: Box<Self>) -> Vec<u8> {
        let Self(mailbox, storages) = *self;
        let mut state = mailbox.0.lock();
        state.last_ticket += 1;
        let ticket = state.last_ticket;
        match state.closed {
            true => drop((state, storages)),
            false => _ = state.waiting.insert(ticket, storages),
        }
        encode_claim(&[ticket])
    }
}

pub(super) fn push(job: Job, mailbox: &Arc<Mailbox>) {
    let (source, device) = (job.source, job.target);
    let target = match Gpu::get(device) {
        Ok(target) if source.reaches(target) => target,
        Ok(_) => {
            return job.decline(format!(
                "{} has no peer access to {device}",
                source.device()
            ));
        }
        Err(error) => return (job.done)(Err(error)),
    };
    let (Job { extents, done, .. }, mailbox) = (job, mailbox.clone());
    let copied = extents.iter().filter(|it| !is_shared(it, device));
    let lens: Vec<_> = copied.map(Extent::len).collect();
    copy::with_room(&target.memory, &lens, extents, move |room, extents| {
        let storages = room.and_then(|blocks| share_or_copy(source, device, blocks, extents));
        done(storages.map(|storages| Push::Placed(Box::new(Handover(mailbox, storages)))));
    });
}

/// A part of a storage is not, since it would bring the rest along.
fn is_shared(extent: &Extent, target: Device) -> bool {
    let storage = &extent.storage;
    storage.device() == target && !storage.is_foreign() && extent.len() == storage.len()
}

/// `blocks` are for those of `extents` that are not shared.
fn share_or_copy(
    source: &Gpu,
    target: Device,
    blocks: Vec<Arc<Block>>,
    extents: Vec<Extent>,
) -> Result<Vec<Storage>> {
    let others = extents.iter().filter(|it| !is_shared(it, target));
    let others: Vec<_> = others.cloned().collect();
    let mut copies = Vec::new().into_iter();
    if !others.is_empty() {
        copies = copy::duplicate(source, blocks, &others)?.into_iter();
    }
    let storage = |extent| match is_shared(&extent, target) {
        true => extent.storage,
        false => copies.next().expect("each other extent has a copy"),
    };
    Ok(extents.into_iter().map(storage).collect())
}
