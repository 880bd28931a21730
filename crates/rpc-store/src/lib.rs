//! How a tensor-rpc group finds itself: key-value stores, the shared secret and the roster.
//!
//! - [`Store`] has the operations of PyTorch's c10d store. [`MemoryStore`], [`PrefixStore`],
//!   [`GrpcStore`] and [`StoreClient`] implement it, and [`StoreServer`] serves one.
//! - [`Rendezvous`] opens the store that a [`StoreUrl`] names.
//! - [`Secret`] is what members prove to each other, in a [`Challenge`], which also starts
//!   [`Encryption`].
//! - [`Roster`] checks names, assigns ids and exchanges addresses, over any store.

mod challenge;
pub mod cipher;
mod client;
mod dial;
mod error;
#[cfg(feature = "etcd")]
mod etcd;
mod file;
mod grpc;
pub mod limits;
mod memory;
pub mod net;
mod prefix;
mod reminder;
mod rendezvous;
mod roster;
mod secret;
mod server;
mod store;
mod tcp;
mod timeout;
mod trust;
mod url;

#[cfg(fuzzing)]
pub use self::tcp::fuzz;
pub use self::{
    challenge::{Challenge, HandshakeError, Role},
    client::StoreClient,
    error::StoreError,
    grpc::GrpcStore,
    memory::MemoryStore,
    net::CloseOnFork,
    prefix::PrefixStore,
    rendezvous::{OpenStore, Rendezvous},
    roster::{
        Attendance, Change, Claim, Claimant, ElasticRoster, MAX_CONTACT_BYTES, MAX_SEATS,
        MAX_WORLD_SIZE, Member, Roster, RosterError, Status, Survey, check_name,
    },
    secret::{Secret, SecretError, nonce},
    server::{Protocol, StoreServer},
    store::{DEFAULT_TIMEOUT, Store},
    trust::{Encryption, Trust},
    url::{StoreUrl, UrlError, means_loopback},
};
