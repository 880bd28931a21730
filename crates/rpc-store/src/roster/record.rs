//! What the roster keeps in the store, and the MAC that ties each record to its key and run.

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::Claimant;
use crate::Secret;

pub(super) type Nonce = [u8; 16];

const PURPOSE: &str = "roster record";

/// One worker's wish to join.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) who: Claimant,
    /// Random for each call of `join`, so whatever mentions it was written after that began.
    pub(super) attempt: Nonce,
    pub(super) incarnation: Nonce,
    pub(super) contact: Vec<u8>,
}

/// One roll call. The record that ends a round is the next round.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Round {
    /// Part of each of the round's keys, and the run's nonce if the group forms in it.
    pub(super) run: Nonce,
    /// Attempts that began before this round did. To them, nothing in it is stale.
    pub(super) witnesses: Vec<Nonce>,
    /// The latest verdict on this store.
    pub(super) verdict: Option<Verdict>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Verdict {
    /// The round that it ended.
    pub(super) run: Nonce,
    pub(super) outcome: Outcome,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Outcome {
    /// The members, in the order of their ids.
    Formed(Vec<Entry>),
    /// A clash, and when it was found, in seconds since 1970.
    Failed(Clash, u64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Clash {
    pub(super) over: Subject,
    pub(super) first: Claimant,
    pub(super) second: Claimant,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Subject {
    Size,
    Name,
    Id,
}

/// Encodes a record for `key`, which contains its run.
pub(super) fn seal(secret: &Secret, key: &str, record: &impl Serialize) -> Vec<u8> {
    let body = rmp_serde::to_vec(record).expect("records are plain data");
    [&secret.prove(PURPOSE, &[key.as_bytes(), &body])[..], &body].concat()
}

/// Decodes a record, but only one that a holder of the secret sealed for `key`.
pub(super) fn unseal<T: DeserializeOwned>(secret: &Secret, key: &str, sealed: &[u8]) -> Option<T> {
    let (proof, body) = sealed.split_at_checked(32)?;
    let genuine = secret.verify(PURPOSE, &[key.as_bytes(), body], proof);
    genuine.then(|| rmp_serde::from_slice(body).ok())?
}
