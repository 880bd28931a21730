//! What the two ends of a route tell each other.

use std::collections::BTreeMap;

use rpc_core::device::Channel;
use serde::{Deserialize, Serialize};

use super::misbehaved;
use crate::Result;
use crate::driver::{IpcHandle, Uuid};
use crate::memory::{Class, Need};

pub(super) type Nonce = [u8; 16];

/// How many positions fit in one note.
pub(super) const MOST_POSITIONS: usize = 1024;

#[derive(Serialize, Deserialize)]
pub(super) enum Note {
    Hello(Hello),
    ToArena(Request),
    ToOutlet(News),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) route: Nonce,
    pub(super) boot_id: String,
    pub(super) ipc: bool,
    /// The agent's GPUs, by ordinal.
    pub(super) gpus: BTreeMap<u32, Uuid>,
}

/// The sender's GPU and the receiver's, each by its ordinal in its own process.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Pair {
    pub(super) source: u32,
    pub(super) target: u32,
}

/// From the sender of tensors to their receiver.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// Asks for a segment, for which `beacon` is already lit. Each gets one `Answer`.
    Want {
        pair: Pair,
        need: Need,
        beacon: Nonce,
    },
    /// The sender has done with the segment that starts there, and is about to close it.
    Retire { start: usize },
}

/// From the receiver of tensors to their sender.
#[derive(Serialize, Deserialize)]
pub(super) enum News {
    Answer(Pair, Result<Offer, Refusal>),
    /// The blocks that start there are free again.
    Returned(Vec<usize>),
    /// Asks for the unused segments on a GPU to be retired.
    Shrink {
        target: u32,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) struct Offer {
    pub(super) start: usize,
    pub(super) len: usize,
    pub(super) class: Class,
    #[serde(with = "serde_bytes")]
    pub(super) handle: IpcHandle,
}

/// Why there is no segment, in words for the sender's log.
#[derive(Serialize, Deserialize)]
pub(super) enum Refusal {
    ForNow(String),
    /// Unless this pair has worked before, there is no point in asking again.
    ForGood(String),
}

impl Note {
    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        rmp_serde::from_slice(bytes)
            .map_err(|error| misbehaved(&format!("sent a bad note: {error}")))
    }
}

#[derive(Clone)]
pub(super) struct Notes(pub(super) Channel);

impl Notes {
    pub(super) fn send(&self, note: &Note) {
        (self.0).send(&rmp_serde::to_vec(note).expect("a note is plain data"));
    }
}

/// A claim is a list of numbers: the positions of blocks, or a ticket.
pub(super) fn encode_claim(numbers: &[usize]) -> Vec<u8> {
    let bytes = |&number: &usize| (number as u64).to_le_bytes();
    numbers.iter().flat_map(bytes).collect()
}

/// The numbers of a claim that must have `count` of them.
pub(super) fn decode_claim(claim: &[u8], count: usize) -> Result<Vec<usize>> {
    match claim.as_chunks() {
        (numbers, []) if numbers.len() == count => {
            let number = |bytes: &[u8; 8]| u64::from_le_bytes(*bytes) as usize;
            Ok(numbers.iter().map(number).collect())
        }
        _ => Err(misbehaved("sent a claim of the wrong length")),
    }
}
