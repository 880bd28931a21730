//! The roster of an elastic group: a log in the store, to which workers add their comings and goings.
//!
//! A record is written by one `compare_set` on the first empty key, by a worker that has read all before
//! it. So all workers read one history, and there is no lock for a crash to leave behind.
//!
//! 1. Each life of a worker has a *seat*: its place among the arrivals. Seats are never reused.
//! 2. At most one present member has a name, or an id. A rival only *applies* until that one is gone.
//! 3. A seat that is gone stays gone, and its worker can write nothing more.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::board::{Board, UNLIMITED};
use super::record::{Nonce, seal, unseal};
use super::{Claim, Claimant, MAX_WORLD_SIZE, Member, RosterError, rules};
use crate::store::borrow_keys;
use crate::{Secret, Store, StoreError};

/// The most times that workers can join one elastic group.
pub const MAX_SEATS: u32 = 1 << 20;
/// The most records that one request reads.
const LONGEST_READ: u64 = 64;

#[derive(Serialize, Deserialize)]
enum Record {
    Came {
        who: Claimant,
        id: u32,
        incarnation: Nonce,
        contact: Vec<u8>,
        admitted: bool,
    },
    Became(u32, Status),
    /// A member cannot reach this seat, or its worker answers that it lives.
    Suspected(u32, bool),
}

/// Where a seat stands. It only ever moves down this list.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Status {
    /// It waits for a member with its name or id to go.
    Applying,
    /// It is a member.
    Present,
    /// It is a member that takes no new work.
    Leaving,
    /// It has shut down.
    Left,
    /// Some member found it dead, for this reason.
    Dead(String),
}

impl Status {
    /// Whether the worker has left or died.
    pub fn is_gone(&self) -> bool {
        *self >= Self::Left
    }
}

/// Something that has happened to the group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// A worker has taken the next seat, and is applying.
    Seated(Member),
    /// The seat of this number has a new status.
    Became(u32, Status),
}

struct Seat {
    who: Claimant,
    id: u32,
    incarnation: Nonce,
    status: Status,
    is_suspected: bool,
    /// How many records there were once it had last answered.
    answered: u64,
}

/// One worker's view of an elastic group. All its async methods are cancel-safe.
pub struct ElasticRoster {
    store: Arc<dyn Store>,
    secret: Secret,
    run: Nonce,
    /// What the records' keys start with, and how many of them have been read.
    prefix: String,
    read: u64,
    seats: Vec<Seat>,
    /// The seats that are not gone.
    living: BTreeSet<u32>,
    own: Option<u32>,
    changes: VecDeque<Change>,
}

impl ElasticRoster {
    /// Reads the history of the group on `store`, which has one such group for each secret.
    pub async fn open(store: Arc<dyn Store>, secret: &Secret) -> Result<Self, StoreError> {
        let board = Board::new(&*store, secret);
        if board.sign_in().await? {
            tracing::warn!(
                "this store has been used with another secret; workers that have it are not in this group"
            );
        }
        let run = board.elastic_run().await?;
        let prefix = board.run_key(&run, "log");
        let (read, seats, living, own, changes) = Default::default();
        let secret = secret.clone();
        let mut roster = Self {
            store,
            secret,
            run,
            prefix,
            read,
            seats,
            living,
            own,
            changes,
        };
        roster.catch_up().await?;
        Ok(roster)
    }

    /// Goes on over a new connection to the store. False, and nothing changes, if that store does not have
    /// this group's history, as after a restart.
    pub async fn resume(&mut self, store: Arc<dyn Store>) -> Result<bool, StoreError> {
        let is_ours = store
            .check(&[&self.key(self.read.saturating_sub(1))])
            .await?;
        if is_ours {
            self.store = store;
        }
        Ok(is_ours)
    }

    /// The nonce that all members of the group have.
    pub fn run(&self) -> [u8; 16] {
        self.run
    }

    /// The oldest change that has been read, and not yet been given out.
    pub fn next_change(&mut self) -> Option<Change> {
        self.changes.pop_front()
    }

    /// The seats that are not gone, in order.
    pub fn living(&self) -> impl DoubleEndedIterator<Item = (u32, &Status)> {
        (self.living.iter()).map(|&seat| (seat, &self.seats[seat as usize].status))
    }

    /// Whether a seat is taken, and not gone.
    pub fn is_living(&self, seat: u32) -> bool {
        self.living.contains(&seat)
    }

    fn key(&self, number: u64) -> String {
        format!("{}/{number}", self.prefix)
    }

    /// Ends once the store has a record that has not been read.
    pub fn news(&self) -> impl Future<Output = Result<(), StoreError>> + Send + use<> {
        let (store, key) = (self.store.clone(), self.key(self.read));
        async move { store.wait(&[&key], UNLIMITED).await }
    }

    /// Reads the records that are there.
    pub async fn catch_up(&mut self) -> Result<(), StoreError> {
        let mut count = 1;
        while count > 0 {
            // Records have no gaps, so the last shows whether all are there.
            if self
                .store
                .check(&[&self.key(self.read + count - 1)])
                .await?
            {
                let keys: Vec<_> = (self.read..self.read + count)
                    .map(|number| self.key(number))
                    .collect();
                let records = self.store.multi_get(&borrow_keys(&keys)).await?;
                records.iter().for_each(|sealed| self.absorb(sealed));
                count = LONGEST_READ.min(2 * count);
            } else {
                count /= 2;
            }
        }
        Ok(())
    }

    /// Acts on the next record. One that no member wrote is passed over, by all alike.
    fn absorb(&mut self, sealed: &[u8]) {
        let record = unseal(&self.secret, &self.key(self.read), sealed);
        self.read += 1;
        match record {
            Some(Record::Came {
                who,
                id,
                incarnation,
                contact,
                admitted,
            }) => {
                let (seat, name) = (self.seats.len() as u32, who.name.clone());
                self.changes.push_back(Change::Seated(Member {
                    name,
                    id,
                    incarnation,
                    contact,
                }));
                self.seats.push(Seat {
                    who,
                    id,
                    incarnation,
                    status: Status::Applying,
                    is_suspected: false,
                    answered: 0,
                });
                self.living.insert(seat);
                if admitted {
                    self.advance(seat, Status::Present);
                }
            }
            Some(Record::Became(seat, status)) if self.can_become(seat, &status) => {
                self.advance(seat, status)
            }
            Some(Record::Suspected(seat, is_suspected)) if self.living.contains(&seat) => {
                let seat = &mut self.seats[seat as usize];
                seat.is_suspected = is_suspected;
                if !is_suspected {
                    seat.answered = self.read;
                }
            }
            _ => {}
        }
    }

    fn can_become(&self, seat: u32, status: &Status) -> bool {
        self.living.contains(&seat)
            && match (&self.seats[seat as usize].status, status) {
                (Status::Applying, Status::Leaving) => false,
                (now, next) => now < next,
            }
    }

    fn advance(&mut self, seat: u32, status: Status) {
        if status.is_gone() {
            self.living.remove(&seat);
        }
        self.seats[seat as usize].status = status.clone();
        self.changes.push_back(Change::Became(seat, status));
    }

    /// Writes the record that `decide` gives for the history so far, until it gives none.
    async fn append<E: From<StoreError>>(
        &mut self,
        decide: impl Fn(&Self) -> Result<Option<Record>, E>,
    ) -> Result<(), E> {
        while let Some(record) = decide(self)? {
            let key = self.key(self.read);
            let ours = seal(&self.secret, &key, &record);
            let stored = self.store.compare_set(&key, b"", &ours).await?;
            self.absorb(&stored);
            if stored != ours {
                self.catch_up().await?;
            }
        }
        Ok(())
    }

    fn seat_of(&self, incarnation: &Nonce) -> Option<u32> {
        let seat = self
            .seats
            .iter()
            .rposition(|seat| seat.incarnation == *incarnation);
        seat.map(|seat| seat as u32)
    }

    fn holders(&self, name: &str, id: u32) -> impl Iterator<Item = u32> {
        let holds = move |(seat, status): &(u32, &Status)| {
            let seat = &self.seats[*seat as usize];
            **status != Status::Applying && (seat.who.name == name || seat.id == id)
        };
        self.living().filter(holds).map(|(seat, _)| seat)
    }

    /// The id that this name last had, unless another worker has that, or else the lowest free one.
    fn free_id(&self, name: &str) -> u32 {
        let others = self.living.iter().map(|&seat| &self.seats[seat as usize]);
        let taken: BTreeSet<_> = others
            .filter(|seat| seat.who.name != name)
            .map(|seat| seat.id)
            .collect();
        let earlier = self.seats.iter().rfind(|seat| seat.who.name == name);
        let mut candidates = earlier.map(|seat| seat.id).into_iter().chain(0..);
        candidates
            .find(|id| !taken.contains(id))
            .expect("some id is free")
    }

    /// Takes a seat, as a member if no other has the name or the id. The claim's size plays no part.
    pub async fn arrive(&mut self, claim: Claim) -> Result<u32, RosterError> {
        let claim = Claim {
            world_size: MAX_WORLD_SIZE,
            ..claim
        };
        rules::check_claim(&claim)?;
        self.append(|roster| {
            if roster.seat_of(&claim.incarnation).is_some() {
                return Ok(None);
            } else if roster.seats.len() >= MAX_SEATS as usize {
                return Err(RosterError::NoSeatLeft);
            }
            let id = claim.id.unwrap_or_else(|| roster.free_id(&claim.name));
            Ok(Some(Record::Came {
                who: Claimant::of_this_process(&claim),
                id,
                incarnation: claim.incarnation,
                contact: claim.contact.clone(),
                admitted: roster.holders(&claim.name, id).next().is_none(),
            }))
        })
        .await?;
        self.own = self.seat_of(&claim.incarnation);
        Ok(self.own.expect("its record has been read"))
    }

    /// While this worker applies: the members that have its name or its id, and the error for each.
    pub fn rivals(&self) -> Vec<(u32, RosterError)> {
        let own = self.own.map(|own| &self.seats[own as usize]);
        let Some(own) = own.filter(|own| own.status == Status::Applying) else {
            return Vec::new();
        };
        let clash = |rival: u32| {
            let (first, second) = (
                self.seats[rival as usize].who.clone().into(),
                own.who.clone().into(),
            );
            match self.seats[rival as usize].who.name == own.who.name {
                true => (rival, RosterError::NameClash { first, second }),
                false => (rival, RosterError::IdClash { first, second }),
            }
        };
        self.holders(&own.who.name, own.id).map(clash).collect()
    }

    /// Whether a living seat has been suspected of being dead, and has not answered.
    pub fn is_suspected(&self, seat: u32) -> bool {
        self.living.contains(&seat) && self.seats[seat as usize].is_suspected
    }

    /// How many records have been read.
    pub fn position(&self) -> u64 {
        self.read
    }

    /// Whether a seat lives, and has not answered since that [position](Self::position). One answer serves
    /// all who wait for it, even if another worker has asked again.
    pub fn owes_answer(&self, seat: u32, since: u64) -> bool {
        self.living.contains(&seat) && self.seats[seat as usize].answered <= since
    }

    /// Asks a seat to show that it lives, unless it has done so since that position.
    pub async fn ask(&mut self, seat: u32, since: u64) -> Result<(), StoreError> {
        self.append(|roster| {
            let is_due = roster.owes_answer(seat, since) && !roster.is_suspected(seat);
            Ok(is_due.then_some(Record::Suspected(seat, true)))
        })
        .await
    }

    /// Asks a seat to show that it lives or, with `false` and for one's own, answers that it does.
    pub async fn set_suspected(&mut self, seat: u32, is_suspected: bool) -> Result<(), StoreError> {
        self.append(|roster| {
            let is_due = roster.living.contains(&seat) && roster.is_suspected(seat) != is_suspected;
            Ok(is_due.then_some(Record::Suspected(seat, is_suspected)))
        })
        .await
    }

    /// Tells the group of a seat's new status. It does nothing if the seat is past that, if this worker
    /// is gone itself, or if it would be admitted while it has rivals.
    pub async fn announce(&mut self, seat: u32, status: Status) -> Result<(), StoreError> {
        self.append(|roster| {
            let may_write = roster.own.is_some_and(|own| roster.living.contains(&own));
            let is_opposed = status == Status::Present && !roster.rivals().is_empty();
            let is_due = may_write && !is_opposed && roster.can_become(seat, &status);
            Ok(is_due.then(|| Record::Became(seat, status.clone())))
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{MemoryStore, nonce};

    #[tokio::test]
    async fn a_group_whose_seats_are_used_up_refuses_the_next_join() {
        let (store, secret) = (Arc::new(MemoryStore::new()), Secret::new("s").unwrap());
        let mut roster = ElasticRoster::open(store, &secret).await.unwrap();
        let claim = |name: &str| Claim {
            name: name.to_owned(),
            id: None,
            world_size: 1,
            incarnation: nonce(),
            contact: Vec::new(),
        };
        let who = Claimant::of_this_process(&claim("gone"));
        roster.seats.resize_with(MAX_SEATS as usize - 1, || Seat {
            who: who.clone(),
            id: 0,
            incarnation: Nonce::default(),
            status: Status::Left,
            is_suspected: false,
            answered: 0,
        });
        assert_eq!(roster.arrive(claim("last")).await.unwrap(), MAX_SEATS - 1);
        let refused = roster.arrive(claim("next")).await;
        assert!(matches!(refused, Err(RosterError::NoSeatLeft)));
    }
}
