//! The roster's keys in the store, and the requests that read and write them.
//!
//! | key, under `tensor-rpc/roster/SECRET-TAG/` | holds |
//! |---|---|
//! | `head` | a recent round, from which `next` leads to the open one |
//! | `RUN/size`, `RUN/name/NAME`, `RUN/id/ID` | the first entry to claim each |
//! | `RUN/tickets` | counts of the entries and of those withdrawn |
//! | `RUN/entry/TICKET` | each entry |
//! | `RUN/next` | the following round; written once, and that ends this one |
//! | `elastic` | the run of the elastic group |
//! | `RUN/log/NUMBER` | each record of that group |

use std::time::Duration;

use futures::future::{join_all, try_join_all};

use super::record::{Entry, Nonce, Round, seal, unseal};
use crate::{Secret, Store, StoreError, nonce, store::borrow_keys};

const ROOT: &str = "tensor-rpc/roster";
pub(super) const HEAD: &str = "head";
pub(super) const ELASTIC: &str = "elastic";
/// The join has its own deadline.
pub(super) const UNLIMITED: Option<Duration> = Some(Duration::ZERO);
/// Withdrawals share the tickets' counter, so that one atomic step orders the two.
const WITHDRAWAL: i64 = 1 << 32;

#[derive(Clone, Copy)]
pub(super) struct Tickets {
    pub(super) taken: u32,
    pub(super) any_withdrawn: bool,
}

/// How far a worker got with entering a round.
pub(super) enum Standing {
    /// It holds the last of these tickets.
    Entered(Tickets),
    Opposed(Entry),
    /// One of the round's keys holds something that no member wrote.
    Spoiled,
}

pub(super) struct Board<'a> {
    pub(super) store: &'a dyn Store,
    secret: &'a Secret,
    /// Keeps groups with different secrets apart.
    tag: String,
}

impl<'a> Board<'a> {
    pub(super) fn new(store: &'a dyn Store, secret: &'a Secret) -> Self {
        let tag = hex::encode(&secret.prove("roster tag", &[])[..8]);
        Self { store, secret, tag }
    }

    pub(super) fn key(&self, name: &str) -> String {
        format!("{ROOT}/{}/{name}", self.tag)
    }

    pub(super) fn run_key(&self, run: &Nonce, name: &str) -> String {
        self.key(&format!("{}/{name}", hex::encode(run)))
    }

    fn entry_key(&self, round: &Round, ticket: u32) -> String {
        self.run_key(&round.run, &format!("entry/{ticket}"))
    }

    /// The keys that only one worker may hold.
    fn own_keys(&self, round: &Round, me: &Entry) -> Vec<String> {
        let name = format!("name/{}", me.who.name);
        let id = me.who.id.map(|id| format!("id/{id}"));
        let names = [name].into_iter().chain(id);
        names.map(|name| self.run_key(&round.run, &name)).collect()
    }

    /// Leaves a trace of our secret, and says whether the store's first user had another.
    pub(super) async fn sign_in(&self) -> Result<bool, StoreError> {
        let (key, tag) = (first_secret_key(), self.tag.as_bytes());
        let differs = self.store.compare_set(&key, b"", tag).await? != tag;
        if differs {
            self.store.set(&mixed_secrets_key(), b"1").await?;
        }
        Ok(differs)
    }

    /// Whether a worker with any secret has used the store.
    pub(super) async fn is_used(&self) -> Result<bool, StoreError> {
        self.store.check(&[&first_secret_key()]).await
    }

    pub(super) async fn has_mixed_secrets(&self) -> Result<bool, StoreError> {
        self.store.check(&[&mixed_secrets_key()]).await
    }

    /// Writes `round` unless `key` holds a genuine one already, and returns the one that stands.
    async fn settle(&self, key: &str, round: &Round) -> Result<Round, StoreError> {
        let ours = seal(self.secret, key, round);
        let mut expected = Vec::new();
        loop {
            let stored = self.store.compare_set(key, &expected, &ours).await?;
            match unseal(self.secret, key, &stored) {
                Some(round) => return Ok(round),
                None if stored == expected => expected.clear(), // the forgery has gone
                None => expected = stored,
            }
        }
    }

    /// The nonce of this store's elastic group.
    pub(super) async fn elastic_run(&self) -> Result<Nonce, StoreError> {
        let (run, witnesses, verdict) = (nonce(), Vec::new(), None);
        let fresh = Round {
            run,
            witnesses,
            verdict,
        };
        Ok(self.settle(&self.key(ELASTIC), &fresh).await?.run)
    }

    /// The round that is open now. On a new store `witnesses` open the first.
    pub(super) async fn open_round(&self, witnesses: Vec<Nonce>) -> Result<Round, StoreError> {
        let fresh = || Round {
            run: nonce(),
            witnesses: witnesses.clone(),
            verdict: None,
        };
        let mut key = self.key(HEAD);
        loop {
            let round = self.settle(&key, &fresh()).await?;
            key = self.run_key(&round.run, "next");
            if !self.store.check(&[&key]).await? {
                return Ok(round);
            }
        }
    }

    /// Ends `round`, unless another worker has. Returns the round that follows.
    pub(super) async fn end(&self, round: &Round, proposal: &Round) -> Result<Round, StoreError> {
        let key = self.run_key(&round.run, "next");
        let next = self.settle(&key, proposal).await?;
        if next.run == proposal.run {
            // Only a short cut: `open_round` gets here from any older head too.
            let head = self.key(HEAD);
            let sealed = seal(self.secret, &head, &next);
            self.store.set(&head, &sealed).await?;
        }
        Ok(next)
    }

    /// Waits for `round` to end. `None` if what ends it is forged.
    pub(super) async fn next_round(&self, round: &Round) -> Result<Option<Round>, StoreError> {
        let key = self.run_key(&round.run, "next");
        self.store.wait(&[&key], UNLIMITED).await?;
        Ok(unseal(self.secret, &key, &self.store.get(&key).await?))
    }

    pub(super) async fn enter(&self, round: &Round, me: &Entry) -> Result<Standing, StoreError> {
        let size_key = self.run_key(&round.run, "size");
        for key in [&size_key].into_iter().chain(&self.own_keys(round, me)) {
            let ours = seal(self.secret, key, me);
            let stored = self.store.compare_set(key, b"", &ours).await?;
            let Some(holder) = unseal::<Entry>(self.secret, key, &stored) else {
                return Ok(Standing::Spoiled);
            };
            let agrees = match *key == size_key {
                true => holder.who.world_size == me.who.world_size,
                false => holder.attempt == me.attempt,
            };
            if !agrees {
                return Ok(Standing::Opposed(holder));
            }
        }
        let tickets = match self.count(round, 1).await {
            Err(StoreError::NotANumber { .. } | StoreError::Overflow { .. }) => {
                return Ok(Standing::Spoiled);
            }
            counted => counted?,
        };
        let key = self.entry_key(round, tickets.taken);
        self.store.set(&key, &seal(self.secret, &key, me)).await?;
        Ok(Standing::Entered(tickets))
    }

    /// Keeps whoever takes a later ticket from forming the group in this round.
    pub(super) async fn withdraw(&self, round: &Round) -> Result<Tickets, StoreError> {
        self.count(round, WITHDRAWAL).await
    }

    async fn count(&self, round: &Round, amount: i64) -> Result<Tickets, StoreError> {
        let key = self.run_key(&round.run, "tickets");
        let count = self.store.add(&key, amount).await?;
        Ok(Tickets {
            taken: count as u32,
            any_withdrawn: count >= WITHDRAWAL,
        })
    }

    fn entry_keys(&self, round: &Round, count: u32) -> Vec<String> {
        let tickets = 1..=count;
        tickets.map(|t| self.entry_key(round, t)).collect()
    }

    /// Waits for the first `count` entries, and returns the genuine ones.
    pub(super) async fn await_entries(
        &self,
        round: &Round,
        count: u32,
    ) -> Result<Vec<Entry>, StoreError> {
        let keys = self.entry_keys(round, count);
        let keys = borrow_keys(&keys);
        self.store.wait(&keys, UNLIMITED).await?;
        self.read_entries(&keys).await
    }

    /// The genuine entries that are there now, up to `limit`.
    pub(super) async fn entries(
        &self,
        round: &Round,
        limit: u32,
    ) -> Result<Vec<Entry>, StoreError> {
        let keys = self.entry_keys(round, self.count(round, 0).await?.taken.min(limit));
        let mut keys = borrow_keys(&keys);
        if !self.store.check(&keys).await? {
            // Somebody took a ticket and has not written its entry.
            let checks = keys.chunks(1).map(|key| self.store.check(key));
            let mut written = try_join_all(checks).await?.into_iter();
            keys.retain(|_| written.next() == Some(true));
        }
        self.read_entries(&keys).await
    }

    async fn read_entries(&self, keys: &[&str]) -> Result<Vec<Entry>, StoreError> {
        let records = keys.iter().zip(self.store.multi_get(keys).await?);
        let genuine = records.filter_map(|(key, sealed)| unseal(self.secret, key, &sealed));
        Ok(genuine.collect())
    }

    /// Deletes a worker's keys in a round that has ended. A failure leaves only clutter.
    pub(super) async fn tidy(&self, round: &Round, me: &Entry, ticket: u32) {
        let mut keys = self.own_keys(round, me);
        keys.push(self.entry_key(round, ticket));
        join_all(keys.iter().map(|key| self.store.delete_key(key))).await;
    }
}

fn first_secret_key() -> String {
    format!("{ROOT}/first-secret")
}

fn mixed_secrets_key() -> String {
    format!("{ROOT}/mixed-secrets")
}
