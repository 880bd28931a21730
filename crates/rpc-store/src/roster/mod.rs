//! The roster: who is in a group, with which id, and how to reach them.
//!
//! Workers meet in *rounds*. Each enters the open round and blocks until it ends. The worker
//! that meets a rival, or takes the last place, ends it. There is no leader to lose.
//!
//! 1. A round ends once: in a verdict that all its workers read, or in a new roll call.
//! 2. Only a *witness* gives a verdict: a worker whose attempt the round's own record names. A
//!    round's entries are sealed with its random nonce, so they are younger than that attempt.
//! 3. A worker is a member only of a group that lists its attempt.
//! 4. A worker that times out is in no group.

mod board;
mod elastic;
mod error;
mod join;
mod latecomer;
mod record;
mod rules;
mod survey;

use std::time::Duration;

pub(crate) use self::latecomer::reserve_for_one_group;
use self::{board::Board, join::Join, record::Entry};
pub use self::{
    elastic::{Change, ElasticRoster, MAX_SEATS, Status},
    error::{Attendance, Claimant, RosterError},
    rules::check_name,
    survey::Survey,
};
use crate::{Secret, Store, nonce};

/// The most workers in a group.
pub const MAX_WORLD_SIZE: u32 = 1 << 16;
/// The longest [`Claim::contact`], in bytes.
pub const MAX_CONTACT_BYTES: usize = 256 << 10;

/// What a worker asks of the group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    /// Its name; see [`check_name`].
    pub name: String,
    /// Its id, or `None` to be given a free one.
    pub id: Option<u32>,
    /// The number of workers in the group.
    pub world_size: u32,
    /// Tells this life of the worker from others under the same name.
    pub incarnation: [u8; 16],
    /// How to reach it. The roster does not look inside.
    pub contact: Vec<u8>,
}

/// A worker in a group.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Member {
    /// Its name, unique in the group.
    pub name: String,
    /// Its id, given or assigned.
    pub id: u32,
    /// As in its [`Claim`].
    pub incarnation: [u8; 16],
    /// As in its [`Claim`].
    pub contact: Vec<u8>,
}

/// A group that has formed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Roster {
    /// The nonce of this run: the same for every member, and new for every group.
    pub run: [u8; 16],
    /// The members; the index is the id.
    pub members: Vec<Member>,
    /// This worker's id.
    pub own_id: u32,
}

impl Roster {
    /// Joins the group that is forming on `store`, and waits up to `timeout` for it to fill.
    ///
    /// To the other workers, dropping the future is the same as a crash.
    ///
    /// ```
    /// use std::time::Duration;
    /// use rpc_store::{Claim, MemoryStore, Roster, Secret, nonce};
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let (store, secret) = (MemoryStore::new(), Secret::new("an example")?);
    /// let join = |name: &str| {
    ///     let (name, incarnation) = (name.into(), nonce());
    ///     let claim = Claim { name, id: None, world_size: 2, incarnation, contact: vec![] };
    ///     Roster::join(&store, &secret, claim, Duration::from_secs(10))
    /// };
    /// let (server, trainer) = tokio::try_join!(join("server"), join("trainer"))?;
    /// assert_eq!((server.own_id, trainer.own_id), (0, 1));
    /// # Ok(()) }
    /// ```
    pub async fn join(
        store: &dyn Store,
        secret: &Secret,
        claim: Claim,
        timeout: Duration,
    ) -> Result<Roster, RosterError> {
        rules::check_claim(&claim)?;
        let who = Claimant::of_this_process(&claim);
        let join = Join {
            board: Board::new(store, secret),
            me: Entry {
                who,
                attempt: nonce(),
                incarnation: claim.incarnation,
                contact: claim.contact,
            },
            began: tokio::time::Instant::now(),
            timeout,
        };
        join.run().await
    }
}
